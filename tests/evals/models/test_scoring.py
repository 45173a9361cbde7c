"""The packed scorer equals transformers run on one sequence at a time."""

import copy
import math

import pytest
import torch

from evals import Fact, UserError
from evals.models.encoding import Encoder, Probe, Span
from evals.models.hardware import BatchLimits
from evals.models.loading.checkpoint import Checkpoint
from evals.models.network.decoder import Decoder
from evals.models.scoring import Scorer
from tests.conftest import ALL_FAMILY_CONFIGS, compute_reference_log_probs, get_tiny_tokenizer

EOS_TOKEN_ID = 1
FACTS = [
    Fact("The old man sold", ("the green boat", "a boat")),
    Fact("The old man bought", ("bread",)),
    Fact("Who was there?", ("nobody at all, it seems",), is_question=True),
    Fact("It", ("rained",)),
]


def generate_reference_ids(model, prompt_ids, max_new_tokens):
    """Return the greedy continuation by transformers, without the end token."""
    ids = list(prompt_ids)
    for _ in range(max_new_tokens):
        token_id = int(model(torch.tensor([ids])).logits[0, -1].argmax())
        if token_id == EOS_TOKEN_ID:
            break
        ids.append(token_id)
    return ids[len(prompt_ids) :]


def score_reference_span(model, span):
    """Return the log-probability by transformers of each token from `span.start` onwards."""
    log_probs = model(torch.tensor([span.ids])).logits[0].log_softmax(-1)
    return [
        float(log_probs[position - 1, span.ids[position]])
        for position in range(span.start, len(span.ids))
    ]


@pytest.mark.parametrize("family", ALL_FAMILY_CONFIGS)
@pytest.mark.parametrize("token_limit", [1, 1024])
def test_replies_equal_transformers_at_any_batch_size(load_reference_model, family, token_limit):
    model = load_reference_model(family)
    tokenizer = get_tiny_tokenizer()
    decoder = Decoder(model)
    decoder.batch_limits = BatchLimits(token_limit, 1 << 30)
    probes = [Encoder(tokenizer).encode_fact(fact) for fact in FACTS * 4]
    replies = Scorer(decoder, tokenizer).evaluate_probes(probes)
    for probe, reply in list(zip(probes, replies, strict=True))[::3]:
        answer_log_probs = [score_reference_span(model, span) for span in probe.spans]
        key_log_prob = max(
            log_probs[span.key_position - span.start]
            for log_probs, span in zip(answer_log_probs, probe.spans, strict=True)
        )
        mean_log_prob = max(sum(log_probs) / len(log_probs) for log_probs in answer_log_probs)
        total_log_prob = max(map(sum, answer_log_probs))
        assert math.log(reply.probability) == pytest.approx(mean_log_prob, abs=1e-4)
        assert math.log(reply.whole_answer) == pytest.approx(total_log_prob, abs=1e-4)
        assert math.log(reply.first_token) == pytest.approx(key_log_prob, abs=1e-4)
        expected_ids = generate_reference_ids(model, probe.prompt_ids, probe.max_new_tokens)
        assert reply.generation == tokenizer.decode(expected_ids, skip_special_tokens=True)


@pytest.mark.parametrize("matching_token_count", [1, 3, 5])
def test_generation_continues_after_diverging_from_answer(
    load_reference_model, matching_token_count
):
    model = load_reference_model()
    tokenizer = get_tiny_tokenizer()
    prompt_ids = (40, 41, 42)
    expected_ids = generate_reference_ids(model, prompt_ids, 8)
    answer_span = Span((*prompt_ids, *expected_ids[:matching_token_count], 7, 8), 3)
    probe = Probe(prompt_ids, (answer_span,), ("zzz",), max_new_tokens=8)
    [reply] = Scorer(Decoder(model), tokenizer).evaluate_probes([probe])
    assert len(expected_ids) == 8
    assert reply.generation == tokenizer.decode(expected_ids)


def test_generation_stops_at_end_token(load_reference_model):
    model = copy.deepcopy(load_reference_model())
    tokenizer = get_tiny_tokenizer()
    prompt_ids = (40, 41, 42)
    reference_ids = generate_reference_ids(model, prompt_ids, 8)
    end_token_id = reference_ids[4]
    model.generation_config.eos_token_id = [EOS_TOKEN_ID, end_token_id]
    [reply] = Scorer(Decoder(model), tokenizer).evaluate_probes([Probe(prompt_ids)])
    assert reply.generation == tokenizer.decode(reference_ids[: reference_ids.index(end_token_id)])


def test_dropping_finished_lanes_does_not_change_other_lanes(get_tiny_model_path):
    checkpoint = Checkpoint.from_name(get_tiny_model_path())
    scorer = Scorer(Decoder.from_checkpoint(checkpoint, "cpu", "float32"), get_tiny_tokenizer())
    extra_token_counts = [2, 9, 1, 4, 12, 3, 7]
    probes = [
        Probe((5 + index,) * (index + 1), max_new_tokens=150 + extra_token_count)
        for index, extra_token_count in enumerate(extra_token_counts)
    ]
    unbatched_ids = [scorer.generate_tokens([probe])[0] for probe in probes]
    assert scorer.generate_tokens(probes) == unbatched_ids


def test_input_longer_than_sliding_window_is_rejected(load_reference_model):
    scorer = Scorer(Decoder(load_reference_model("mistral")), get_tiny_tokenizer())
    with pytest.raises(UserError, match="context of 700"):
        scorer.compute_logits((5,) * 701)


def test_generated_ids_and_span_log_probs_equal_transformers(load_reference_model):
    model = load_reference_model()
    scorer = Scorer(Decoder(model), get_tiny_tokenizer())
    prompts = [(40, 41, 42), (40, 41), (9, 8, 7, 6), (40, 41, 42)] * 4
    generated_ids = scorer.generate_tokens([Probe(prompt, max_new_tokens=20) for prompt in prompts])
    assert generated_ids[:4] == generated_ids[4:8]
    spans = []
    for prompt, ids in zip(prompts[:3], generated_ids[:3], strict=True):
        assert list(ids) == generate_reference_ids(model, prompt, 20)
        spans.append(Span(prompt + ids, 1))

    full_results = scorer.compute_log_probs(spans)
    subset_results = scorer.compute_log_probs([span.select_positions([2, 5]) for span in spans])
    for span, log_probs, subset_log_probs in zip(spans, full_results, subset_results, strict=True):
        assert log_probs.tolist() == pytest.approx(score_reference_span(model, span), abs=1e-4)
        assert subset_log_probs.tolist() == pytest.approx(log_probs[[1, 4]].tolist(), abs=1e-4)


def test_eos_token_is_scored_when_it_is_also_pad_token(load_reference_model):
    model = load_reference_model()
    tokenizer = copy.deepcopy(get_tiny_tokenizer())
    tokenizer.pad_token = tokenizer.eos_token
    encoder = Encoder(tokenizer)
    spans = [
        encoder.encode_passage(text) for text in ("Rain.</s>Sun.</s>", "A much longer one.</s>")
    ]
    assert spans[0].ids.count(tokenizer.pad_token_id) == 2
    results = Scorer(Decoder(model), tokenizer).compute_log_probs(spans)
    for span, log_probs in zip(spans, results, strict=True):
        scored_ids = torch.tensor(span.scored_ids)
        expected = compute_reference_log_probs(model, span).gather(1, scored_ids[:, None])[:, 0]
        assert log_probs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)
