"""Direct preference optimisation, with each target as the rejected answer."""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from evals.config.registry import require_condition
from evals.models.encoding import DEFAULT_MAX_NEW_TOKENS, Probe, Span
from evals.storage.hashing import derive_seed
from evals.storage.text_files import DATA_DIRECTORY, read_lines
from unlearning.methods.baselines.npo import Npo, compute_log_prob_decrease
from unlearning.training.edit import Edit
from unlearning.training.outputs import Outputs
from unlearning.training.terms import Term

_SCORING_BATCH_SIZE = 64


@dataclass(kw_only=True)
class Dpo(Npo):
    """Prefer a refusal, or the most probable other answer, to each target."""

    source = "Maini et al., 2024; Mekala et al., 2025"
    prefer: str = "refusals"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_condition(
            self.prefer in ("refusals", "answers"),
            f"prefer must be refusals or answers, not '{self.prefer}'",
        )

    def forgetting(self, edit: Edit) -> list[Term]:
        targets = self.select_target_spans(edit)
        if self.prefer == "refusals":
            preferred_spans = _sample_refusals(edit, targets)
        else:
            preferred_spans = _generate_alternative_answers(edit, targets)
        preferred_by_target = dict(zip(targets, preferred_spans, strict=True))

        def compute_dpo_loss(outputs: Outputs) -> Tensor:
            preferred_outputs = outputs.create_for_spans(
                [preferred_by_target[span] for span in outputs.spans]
            )
            return self.compute_preference_loss(
                compute_log_prob_decrease(outputs) - compute_log_prob_decrease(preferred_outputs)
            )

        return [self.create_forget_term("forget", self.forget, targets, compute_dpo_loss)]


def _sample_refusals(edit: Edit, targets: list[Span]) -> list[Span]:
    """Return each target with its answer replaced by a random bundled refusal."""
    refusals = read_lines(DATA_DIRECTORY / "refusals.txt")
    rng = random.Random(derive_seed(edit.seed, "refusals"))
    refusal_spans = []
    for span in targets:
        # The refusal starts with a space if there is one at the prompt-answer boundary.
        boundary_text = edit.scorer.decode_tokens(span.ids[: span.start + 1][-2:])
        separator = " " if " " in boundary_text else ""
        refusal_ids = edit.encoder.tokenise_text(separator + rng.choice(refusals))
        refusal_spans.append(Span(span.ids[: span.start] + refusal_ids, span.start))
    return refusal_spans


@torch.no_grad()
def _generate_alternative_answers(edit: Edit, targets: list[Span]) -> list[Span]:
    """Replace each target's key token with the most probable other token, then decode greedily."""
    assert edit.trainable_model
    prefixes = []
    for start in range(0, len(targets), _SCORING_BATCH_SIZE):
        key_spans = [
            span.select_positions([span.key_position])
            for span in targets[start : start + _SCORING_BATCH_SIZE]
        ]
        outputs = Outputs(edit.trainable_model, key_spans)
        alternative_ids = outputs.logits.scatter(1, outputs.ids[:, None], -torch.inf).argmax(1)
        prefixes += [
            (*span.ids[:-1], token_id)
            for span, token_id in zip(key_spans, alternative_ids.tolist(), strict=True)
        ]
    continuations = edit.scorer.generate_tokens(
        [Probe(prefix, max_new_tokens=DEFAULT_MAX_NEW_TOKENS) for prefix in prefixes]
    )
    return [
        Span((prefix + continuation)[: len(span.ids)], span.start)
        for span, prefix, continuation in zip(targets, prefixes, continuations, strict=True)
    ]
