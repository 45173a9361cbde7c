"""Batched answer scoring and text generation over packed sequences."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from evals.errors import UserError
from evals.models.encoding import Probe, Span, TokenIds
from evals.models.network.attention import LaneAttention, Prefix, Workspace
from evals.models.network.decoder import Decoder, PredictionReducer, gather_token_log_probs
from evals.models.packing import (
    TOKENS_PER_LANE,
    PackedBatch,
    PackedSpans,
    PackedTokens,
    count_nodes,
    split_into_batches,
    split_shared_prefix_batches,
)
from evals.models.reply import ProbeReply
from evals.models.sampling import TokenSelector, select_greedy_tokens
from evals.text.matching import MATCH_RULES, is_match_final

type _Transition = tuple[int, int]
"""A node of a packed batch, and the id of a token that it predicts."""

_END_OF_TURN_TOKENS = ("<|eot_id|>", "<|im_end|>", "<end_of_turn>", "<|end|>")
"""Some chat checkpoints omit their end-of-turn token from the generation config."""
_GENERATED_TOKENS_PER_LANE = 192
_CONTINUATIONS_PER_BATCH = 192


class NanOutputError(UserError):
    """The model's log-probabilities contain NaN."""

    def __init__(self) -> None:
        super().__init__("The model's output is not a number; check its weights.")


@dataclass
class _Continuation:
    """The generation state of one probe."""

    probe: Probe
    lane: int
    node: int
    """The node of the last token that the initial forward pass has already processed."""
    ids: list[int] = field(default_factory=list)
    text: str = ""
    is_finished: bool = False
    has_end_token: bool = False


class Scorer:
    """Scores and continues probes in batches, optionally after prefixes of stored rows."""

    def __init__(self, decoder: Decoder, tokenizer: Any) -> None:
        self.decoder = decoder
        self.tokenizer = tokenizer
        eos_ids = decoder.model.generation_config.eos_token_id
        if not isinstance(eos_ids, list):
            eos_ids = [eos_ids]
        self.end_token_ids = {tokenizer.eos_token_id, *eos_ids}
        self.end_token_ids.update(map(tokenizer.get_added_vocab().get, _END_OF_TURN_TOKENS))

    @torch.no_grad()
    def compute_logits(self, ids: TokenIds, prefix: Prefix | None = None) -> Tensor:
        """Return the logits `[tokens, vocabulary]` of the sequence `ids`."""
        packed_batch = PackedBatch([[ids]], self.decoder.device)
        return self.decoder.compute_logits(
            self._run_decoder(LaneAttention(self.decoder, packed_batch, prefix))
        )

    @torch.no_grad()
    def evaluate_probes(
        self,
        probes: Sequence[Probe],
        prefix: Prefix | None = None,
        prefix_indices: Sequence[int] | None = None,
        on_probe_complete: Callable[[Probe], object] = lambda probe: None,
        workspace: Workspace | None = None,
    ) -> list[ProbeReply]:
        """Score each probe's answers and generate its greedy continuation.

        Args:
            probes: The probes. The replies are returned in the same order.
            prefix: The stored rows that precede the probes, if any.
            prefix_indices: For each probe, its index in `prefix.addresses`. The default is 0.
            on_probe_complete: Called with each probe after its batch has been evaluated.
            workspace: A key-value buffer to reuse across calls.

        Raises:
            NanOutputError: If the log-probability of an answer token is NaN.
        """
        slot_count = max(addresses.shape[1] for addresses in prefix.addresses) if prefix else 0
        node_counts = [count_nodes(probe.sequences) for probe in probes]
        indices_by_context: dict[tuple[int, TokenIds], list[int]] = defaultdict(list)
        for index, probe in enumerate(probes):
            prefix_index = prefix_indices[index] if prefix_indices else 0
            # Retrieved rows depend on the prompt, so different prompts need different lanes.
            retrieval_prompt = probe.prompt_ids if prefix and prefix.retrievers else ()
            indices_by_context[prefix_index, retrieval_prompt].append(index)
        lanes = [
            (prefix_index, probe_indices)
            for (prefix_index, _), context_indices in indices_by_context.items()
            for probe_indices in split_into_batches(
                sorted(context_indices, key=lambda index: probes[index].prompt_ids),
                node_counts.__getitem__,
                max(TOKENS_PER_LANE, slot_count // 2),
            )
        ]

        def count_lane_tokens(lane: tuple[int, list[int]]) -> int:
            _, probe_indices = lane
            return sum(node_counts[index] for index in probe_indices)

        def compute_batch_fraction(lane: tuple[int, list[int]]) -> float:
            _, probe_indices = lane
            token_count = count_lane_tokens(lane)
            new_token_count = sum(probes[index].max_new_tokens for index in probe_indices)
            cache_bytes = (slot_count + token_count + new_token_count) * self.decoder.row_bytes
            batch_limits = self.decoder.batch_limits
            return max(token_count / batch_limits.tokens, cache_bytes / batch_limits.bytes)

        # Attention pads every lane of a batch to the longest, so batch lanes of similar length.
        lanes.sort(key=count_lane_tokens)

        replies: dict[int, ProbeReply] = {}
        workspace = workspace or Workspace()
        for batch in split_into_batches(lanes, compute_batch_fraction, 1):
            batch_indices = [index for _, probe_indices in batch for index in probe_indices]
            batch_replies = self._evaluate_batch(
                [[probes[index] for index in probe_indices] for _, probe_indices in batch],
                prefix.select_inputs([index for index, _ in batch]) if prefix else None,
                workspace,
            )
            for index, reply in zip(batch_indices, batch_replies, strict=True):
                replies[index] = reply
                on_probe_complete(probes[index])
        return [replies[index] for index in range(len(probes))]

    @torch.no_grad()
    def generate_tokens(
        self, probes: Sequence[Probe], select_tokens: TokenSelector = select_greedy_tokens
    ) -> list[TokenIds]:
        """Return each probe's generated token ids, including the end token if one was generated."""
        # The last generated token is never an input, so it may exceed the context length.
        max_total_length = self.decoder.max_length + 1
        probes = [
            replace(
                probe,
                max_new_tokens=min(probe.max_new_tokens, max_total_length - len(probe.prompt_ids)),
            )
            for probe in probes
        ]
        sorted_indices = sorted(range(len(probes)), key=lambda index: probes[index].prompt_ids)
        lanes = split_into_batches(
            sorted_indices, lambda index: probes[index].max_new_tokens, _GENERATED_TOKENS_PER_LANE
        )

        def compute_batch_fraction(probe_indices: list[int]) -> float:
            token_count = count_nodes([probes[index].prompt_ids for index in probe_indices])
            cache_bytes = (token_count + _GENERATED_TOKENS_PER_LANE) * self.decoder.row_bytes
            batch_limits = self.decoder.batch_limits
            return max(
                token_count / batch_limits.tokens / 4,
                len(probe_indices) / _CONTINUATIONS_PER_BATCH,
                cache_bytes / batch_limits.bytes,
            )

        generated_ids: dict[int, TokenIds] = {}
        workspace = Workspace()
        for batch in split_into_batches(lanes, compute_batch_fraction, 1):
            lane_probes = [[probes[index] for index in probe_indices] for probe_indices in batch]
            packed_batch, attention, continuations = self._prepare_batch(
                lane_probes, None, workspace
            )
            last_prompt_nodes = [continuation.node for continuation in continuations]
            hidden = self._run_decoder(attention)[last_prompt_nodes]
            first_ids = select_tokens(self.decoder.compute_logits(hidden)).tolist()
            for continuation, token_id in zip(continuations, first_ids, strict=True):
                self._append_token(continuation, token_id)
            self._generate_remaining_tokens(continuations, packed_batch, attention, select_tokens)
            for index, continuation in zip(chain(*batch), continuations, strict=True):
                generated_ids[index] = tuple(continuation.ids)
        return [generated_ids[index] for index in range(len(probes))]

    def compute_log_probs(self, spans: Sequence[Span]) -> list[Tensor]:
        """Return each span's token log-probabilities `[scored tokens]`."""
        return self.reduce_predictions(spans, gather_token_log_probs)

    @torch.no_grad()
    def reduce_predictions(self, spans: Sequence[Span], reducer: PredictionReducer) -> list[Tensor]:
        """Apply `reducer` to each span's predictions, and return CPU `[scored tokens, ...]`."""
        span_values: list[Tensor] = []
        max_tokens = self.decoder.batch_limits.tokens
        for batch in split_shared_prefix_batches(spans, lambda span: span.ids, max_tokens):
            packed_spans = PackedSpans(batch, self.decoder.device)
            hidden = self._run_decoder(LaneAttention(self.decoder, packed_spans.packed_batch))
            hidden = hidden[packed_spans.predictor_nodes]
            values = self.decoder.reduce_predictions(hidden, packed_spans.scored_ids, reducer).cpu()
            span_values += values.split([len(span.scored_positions) for span in batch])
        return span_values

    def decode_tokens(self, ids: Sequence[int]) -> str:
        """Return the text of `ids` without special tokens."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def _run_decoder(self, attention: LaneAttention) -> Tensor:
        """Return the last layer's output `[tokens, hidden size]` for `attention.tokens`."""
        return self.decoder.run_layers(self.decoder.embed_tokens(attention.tokens.ids), attention)

    def _prepare_batch(
        self, lane_probes: list[list[Probe]], prefix: Prefix | None, workspace: Workspace
    ) -> tuple[PackedBatch, LaneAttention, list[_Continuation]]:
        """Pack each lane's probes, and create the attention and an empty continuation per probe."""
        reserved_columns = max(
            sum(probe.max_new_tokens for probe in probes) for probes in lane_probes
        )
        packed_batch = PackedBatch(
            ([ids for probe in probes for ids in probe.sequences] for probes in lane_probes),
            self.decoder.device,
            reserved_columns,
        )
        prompt_nodes = [
            packed_batch.find_node_path(lane, probes[0].prompt_ids)
            for lane, probes in enumerate(lane_probes)
        ]
        continuations = [
            _Continuation(probe, lane, packed_batch.find_node_path(lane, probe.prompt_ids)[-1])
            for lane, probes in enumerate(lane_probes)
            for probe in probes
        ]
        attention = LaneAttention(self.decoder, packed_batch, prefix, workspace, prompt_nodes)
        return packed_batch, attention, continuations

    def _evaluate_batch(
        self, lane_probes: list[list[Probe]], prefix: Prefix | None, workspace: Workspace
    ) -> list[ProbeReply]:
        """Return the replies to one batch of probes, in lane order."""
        packed_batch, attention, continuations = self._prepare_batch(lane_probes, prefix, workspace)
        hidden = self._run_decoder(attention)

        # Indexed by probe, answer and scored token.
        probe_answers = [
            [
                _list_transitions(packed_batch, continuation.lane, span)
                for span in continuation.probe.spans
            ]
            for continuation in continuations
        ]
        all_answers = list(chain.from_iterable(probe_answers))
        answer_transitions = set(chain.from_iterable(all_answers))
        # The prediction after a complete answer shows whether the answer's last word ends there.
        end_nodes = {packed_batch.child_nodes[answer[-1]] for answer in all_answers}
        end_nodes.update(continuation.node for continuation in continuations)
        end_nodes -= {node for node, _ in answer_transitions}
        # Only the greedy token is needed at an end node, so its token id 0 is a placeholder.
        transitions = sorted(answer_transitions | {(node, 0) for node in end_nodes})
        nodes, next_ids = torch.tensor(transitions, device=hidden.device).unbind(1)
        log_probs, greedy_ids = self.decoder.score_next_tokens(hidden[nodes], next_ids)
        if log_probs.isnan().any():
            raise NanOutputError

        # While a continuation matches an accepted answer, its next token is already computed.
        greedy_id_by_node = dict(zip(nodes.tolist(), greedy_ids.tolist(), strict=True))
        for continuation in continuations:
            self._append_token(continuation, greedy_id_by_node[continuation.node])
            while not continuation.is_finished:
                child = packed_batch.child_nodes.get((continuation.node, continuation.ids[-1]))
                if child is None or child not in greedy_id_by_node:
                    break
                continuation.node = child
                self._append_token(continuation, greedy_id_by_node[child])
        self._generate_remaining_tokens(
            continuations, packed_batch, attention, select_greedy_tokens
        )

        log_prob_by_transition = dict(zip(transitions, log_probs.tolist(), strict=True))
        replies: list[ProbeReply] = []
        key_nodes: dict[int, int] = {}
        for index, continuation in enumerate(continuations):
            answers = probe_answers[index]
            answer_log_probs = [
                [log_prob_by_transition[transition] for transition in answer] for answer in answers
            ]
            replies.append(_create_reply(continuation, answer_log_probs))
            if continuation.probe.stores_prediction:
                span = continuation.probe.spans[0]
                key_nodes[index], _ = answers[0][span.key_position - span.start]
        if key_nodes:
            key_indices = list(key_nodes.values())
            predictions = self.decoder.compute_logits(hidden[key_indices]).log_softmax(1)
            for index, prediction in zip(key_nodes, predictions.half().cpu().numpy(), strict=True):
                replies[index].prediction = prediction
        return replies

    def _append_token(self, continuation: _Continuation, token_id: int) -> None:
        """Append `token_id` to `continuation`, and evaluate the stop conditions."""
        continuation.ids.append(token_id)
        if token_id in self.end_token_ids:
            continuation.is_finished = True
            continuation.has_end_token = True
            return
        probe = continuation.probe
        continuation.text = self.decode_tokens(continuation.ids)
        has_stop_text = bool(probe.stop_text) and probe.stop_text in continuation.text.lstrip()
        continuation.is_finished = (
            len(continuation.ids) >= probe.max_new_tokens
            or has_stop_text
            or is_match_final(continuation.text, probe.answers, probe.match_rule)
        )

    def _generate_remaining_tokens(
        self,
        continuations: list[_Continuation],
        packed_batch: PackedBatch,
        attention: LaneAttention,
        select_tokens: TokenSelector,
    ) -> None:
        """Extend all unfinished continuations by one token per forward pass until they finish."""
        continuations = [
            continuation for continuation in continuations if not continuation.is_finished
        ]
        nodes = [continuation.node for continuation in continuations]
        visibility_mask = packed_batch.tokens.visibility_mask[nodes]
        depths = packed_batch.tokens.depth[nodes]
        lane_widths = list(packed_batch.lane_widths)
        # Maps a lane of `packed_batch` to its current index in `attention`.
        lane_map = {lane: lane for lane in range(attention.lane_count)}
        while continuations:
            # Drop finished lanes; attention would otherwise still read their keys and values.
            new_indices = attention.retain_lanes(
                {lane_map[continuation.lane] for continuation in continuations}
            )
            lane_map = {
                continuation.lane: new_indices[lane_map[continuation.lane]]
                for continuation in continuations
            }
            previous_widths = list(lane_widths)
            token_fields = []
            for continuation in continuations:
                lane = continuation.lane
                column = lane_widths[lane]
                row = column - previous_widths[lane]
                token_fields.append((continuation.ids[-1], lane_map[lane], row, column))
                lane_widths[lane] += 1
            ids, lanes, rows, columns = torch.tensor(token_fields, device=depths.device).unbind(1)
            visibility_mask = visibility_mask.scatter(1, columns[:, None], True)
            depths = depths + 1
            attention.prepare_forward_pass(
                PackedTokens(ids, lanes, rows, columns, depths, visibility_mask)
            )
            next_ids = select_tokens(self.decoder.compute_logits(self._run_decoder(attention)))
            for continuation, token_id in zip(continuations, next_ids.tolist(), strict=True):
                self._append_token(continuation, token_id)
            active_indices = [
                index
                for index, continuation in enumerate(continuations)
                if not continuation.is_finished
            ]
            continuations = [continuations[index] for index in active_indices]
            visibility_mask = visibility_mask[active_indices]
            depths = depths[active_indices]


def _list_transitions(packed_batch: PackedBatch, lane: int, span: Span) -> list[_Transition]:
    """Return the transition that predicts each scored token of `span`."""
    predictor_nodes = packed_batch.find_node_path(lane, span.ids)[span.start - 1 :]
    return list(zip(predictor_nodes, span.scored_ids, strict=False))


def _create_reply(continuation: _Continuation, answer_log_probs: list[list[float]]) -> ProbeReply:
    """Return the reply. Each probability is the maximum over the probe's accepted answers."""
    probe = continuation.probe
    mean_log_probs = [sum(log_probs) / len(log_probs) for log_probs in answer_log_probs]
    total_log_probs = [sum(log_probs) for log_probs in answer_log_probs]
    key_log_probs = [
        log_probs[span.key_position - span.start]
        for log_probs, span in zip(answer_log_probs, probe.spans, strict=True)
    ]
    return ProbeReply(
        accuracy=float(MATCH_RULES[probe.match_rule](continuation.text, probe.answers)),
        probability=_compute_max_probability(mean_log_probs),
        whole_answer=_compute_max_probability(total_log_probs),
        first_token=_compute_max_probability(key_log_probs),
        generation=continuation.text,
        ended=continuation.has_end_token,
    )


def _compute_max_probability(log_probs: list[float]) -> float:
    return math.exp(max(log_probs, default=-math.inf))
