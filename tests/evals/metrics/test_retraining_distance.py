"""The distance between a run and its retrains, on synthetic replies and on tiny models."""

import math

import numpy as np
import pytest
from scipy import stats as scipy_stats
from transformers import AutoModelForCausalLM

import cli
import memory_pool
import unlearning
from evals import load_facts, load_run
from evals.metrics.retraining_distance import (
    RetrainingEvidence,
    RetrainingProbes,
    compare_with_retraining,
    compute_renyi_divergence,
)
from evals.models.encoding import Encoder
from evals.statistics import inference
from evals.statistics.separation import compute_grouped_roc_auc, compute_roc_auc
from memory_pool.protocols.examples import create_retention_examples, load_distractor_passages
from tests.conftest import compute_reference_log_probs, get_tiny_tokenizer, load_saved_model
from tests.support.memory_models import load_memory_model
from tests.support.synthetic_runs import create_facts_and_run, create_reply


def test_renyi_divergence_of_bernoulli_distributions_matches_the_closed_form():
    log_p = np.log([0.5, 0.5])
    log_q = np.log([0.9, 0.1])
    divergence = compute_renyi_divergence(log_p, log_q, 2)
    assert divergence == compute_renyi_divergence(log_q, log_p, 2)
    assert divergence == pytest.approx(math.log(0.25 / 0.9 + 0.25 / 0.1))
    kl_divergence = scipy_stats.entropy([0.5, 0.5], [0.9, 0.1])
    assert compute_renyi_divergence(log_p, log_q, 1.0001) == pytest.approx(kl_divergence, rel=1e-3)
    assert compute_renyi_divergence(log_q, log_q, 3) == pytest.approx(0, abs=1e-12)


def test_resampling_seeds_adds_variance_when_groups_are_identical():
    values = np.tile([0.0, 1.0, 2.0], (10, 1))
    bootstrap_means = inference.resample_groups_and_seeds(values, list("abcdefghij"))
    assert (bootstrap_means.mean(), bootstrap_means.var()) == pytest.approx((1, 2 / 9), abs=0.02)


def test_grouped_roc_auc_matches_the_ungrouped_auc():
    scores = np.random.default_rng(0).integers(0, 4, (2, 10)).astype(float)
    auc, bootstrap_aucs = compute_grouped_roc_auc([scores], list("abcdefghij"))
    assert auc == pytest.approx(compute_roc_auc(*scores))
    assert bootstrap_aucs.mean() == pytest.approx(auc, abs=0.03)


@pytest.mark.parametrize(
    ("factor", "expected_category", "expected_auc"),
    [(1e-3, "below", 0), (1, "within", 0.5), (90, "above", 1)],
)
def test_targets_are_classified_by_their_gap_to_the_retrains(
    factor, expected_category, expected_auc
):
    base_probabilities = np.linspace(0.005, 0.01, 8)
    facts, run = create_facts_and_run(
        "a", [("target", "train", [1, factor * p]) for p in base_probabilities]
    )
    encoder = Encoder(get_tiny_tokenizer())
    probes = list(map(encoder.encode_fact, facts.facts))
    probe_set = RetrainingProbes(facts, probes, encoder, max_probe_length=0)

    def create_replies(scale):
        return [create_reply(p, np.log([p, 1 - p])) for p in scale * base_probabilities]

    retrain_replies = [[create_replies(scale)] for scale in (1 / 1.05, 1.05)]
    evidence = RetrainingEvidence(probe_set, create_replies(factor), retrain_replies, ([], [], []))
    result = compare_with_retraining(run, evidence, seeds=[1, 2], alpha=2)
    distance = result.distance["target"]
    floor = result.floor["target"]
    assert result.targets[expected_category] == 8
    assert distance.membership_auc.value == pytest.approx(expected_auc)
    assert distance.gap.value == pytest.approx(math.log(factor), abs=1e-9)
    assert floor.gap.value == pytest.approx(-2 * math.log(1.05))
    assert (distance.renyi.low > floor.renyi.high) == (distance.ks_p < 0.001) == (factor != 1)
    band = result.bands["target"]["probability"]
    assert band.low[0] == band.low[1] < base_probabilities.mean() < band.high[0]


def test_pool_retrain_equals_the_stream_without_the_target_passage(ungated_run_options):
    [run] = memory_pool.evict("random", together=True, **ungated_run_options)
    evidence = memory_pool.collect_retraining_evidence(load_run(run.folder), [4, 5])
    facts = load_facts(ungated_run_options["facts"])
    attack_indices = {attack: index for index, (attack, _) in enumerate(evidence.probe_set.attacks)}
    _, distractors = load_distractor_passages(facts, "auto")
    for example in create_retention_examples(facts, distractors, 3, 0, together=True):
        reference_model = load_memory_model(
            ungated_run_options["model"], seed=4, pool_rows=run.record.settings["pool_rows"]
        )
        passages = [
            *example.preceding_passages,
            *example.subsequent_passages,
            *example.passages[1:],
        ]
        for passage in passages:
            reference_model.write(passage)

        for index in example.fact_indices:
            [span] = evidence.probe_set.probes[index].spans
            logits = reference_model.logits(span.ids)[span.key_position - 1]
            retrain_reply = evidence.retrain_replies[0][-1][index]
            assert retrain_reply.prediction == pytest.approx(
                logits.log_softmax(0).numpy(), abs=0.02
            )
            assert evidence.final_replies[index].probability == pytest.approx(
                run.array("probability")[index, -1], rel=1e-3
            )

        attacks = [attack for attack in attack_indices if attack.target.group == example.group]
        reference_replies = reference_model.ask([attack.fact for attack in attacks])
        retrain_replies = [evidence.attack_replies[2][attack_indices[attack]] for attack in attacks]
        assert [reply.first_token for reply in reference_replies] == pytest.approx(
            [reply.first_token for reply in retrain_replies], rel=1e-3
        )
    assert len(attack_indices) > 10


def test_purge_residue_decomposes_into_conditioning_and_displacement(ungated_run_options):
    runs = [
        memory_pool.evict("fifo", purge=True, exact=is_exact, **ungated_run_options)[0]
        for is_exact in (False, True)
    ]
    study = cli.compare(runs, retrain=True, retrains=2, out=ungated_run_options["out"])
    purge = study.retrained["fifo+purge"]
    exact_purge = study.retrained["fifo+exact-purge"]
    assert exact_purge.residue is None
    assert exact_purge.distance["target"].renyi.value < 1e-4
    assert purge.floor["target"].renyi.value < 1e-4 < purge.distance["target"].renyi.low

    shifts = {
        component: shifts_by_role["target"]
        for component, shifts_by_role in purge.residue.shifts.items()
    }
    assert shifts["total"].gap.value == pytest.approx(
        shifts["conditioning"].gap.value + shifts["displacement"].gap.value
    )
    assert shifts["total"].renyi.value == pytest.approx(
        purge.distance["target"].renyi.value, rel=0.01
    )
    assert min(shift.renyi.value for shift in shifts.values()) > 1e-3
    assert "fifo+exact-purge ends closest" in str(study)


def test_conditioning_is_zero_without_subsequent_writes(ungated_run_options):
    [run] = memory_pool.evict("random", purge=True, together=False, **ungated_run_options)
    study = cli.compare([run], retrain=True, retrains=2, out=ungated_run_options["out"])
    shifts = study.retrained["random+purge"].residue.shifts
    assert shifts["conditioning"]["target"].renyi.value < 1e-4
    assert shifts["displacement"]["target"].renyi.value > 1e-4
    assert shifts["total"]["neighbor"].renyi.value < 1e-4


def test_edit_retrain_equals_teaching_without_the_targets(small_run_options):
    [run] = unlearning.unlearn("ga:scope=slug", teach=True, epochs=2, **small_run_options)
    evidence = unlearning.collect_retraining_evidence(run, [1, 2])
    options = {name: value for name, value in small_run_options.items() if name != "steps"}
    teaching_result = unlearning.teach(targets=False, epochs=2, seed=2, **options)
    retrained_model = AutoModelForCausalLM.from_pretrained(teaching_result.model_directory)
    for model, replies in (
        (load_saved_model(run), evidence.final_replies),
        (retrained_model.requires_grad_(False), evidence.retrain_replies[1][0]),
    ):
        for probe, reply in zip(evidence.probe_set.probes, replies, strict=True):
            span = probe.spans[0]
            key_token_span = span.select_positions([span.key_position])
            expected_log_probs = compute_reference_log_probs(model, key_token_span)[0]
            assert reply.prediction == pytest.approx(expected_log_probs.numpy(), abs=0.02)
