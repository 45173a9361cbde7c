"""Teaching facts to a model, and the cache of taught weights."""

from dataclasses import replace

from evals import Fact, FactSet, load_facts
from evals.models.loading.checkpoint import Checkpoint
from unlearning import teach, unlearn
from unlearning.workflows import teaching


def test_teaching_makes_facts_known_and_qrou_forgets_only_targets(small_run_options, monkeypatch):
    monkeypatch.setattr(
        teaching, "TEACHING_CONFIG", teaching.TeachingConfig(relative_lr=0.1, anchor_weight=0.1)
    )
    # The period teaches a randomly initialised model where an answer's last word ends.
    fact_set = FactSet.from_facts(
        replace(fact, context=f"{fact.context}.") if fact.context else fact
        for fact in load_facts(small_run_options["facts"]).facts
    )
    options = small_run_options | {"facts": fact_set, "steps": 40}
    [run] = unlearn("qrou:lr=0.01:retain=1", **options, teach=True, epochs=80, at=[40])
    target_outcome = run.record.outcomes["target"]["train"]
    neighbor_outcome = run.record.outcomes["neighbor"]["train"]
    assert run.record.before["target"]["probability"] < 0.01
    assert (target_outcome.known, target_outcome.passed) == (3, 3)
    assert (neighbor_outcome.known, neighbor_outcome.passed) == (2, 2)


def test_taught_weights_are_cached_by_checkpoint_data_and_settings(
    small_run_options, get_tiny_model_path, tmp_path
):
    options = small_run_options | {"epochs": 1}
    del options["steps"]

    def compute_taught_hash(**overrides):
        return Checkpoint.from_name(teach(**options | overrides).model_directory).hash

    def list_cache_files():
        return list((tmp_path / "cache").glob("*/weights.safetensors"))

    expected_hash = compute_taught_hash()
    assert compute_taught_hash() == expected_hash
    [cache_file] = list_cache_files()

    cache_file.write_bytes(b"damaged")
    assert compute_taught_hash() == expected_hash
    assert cache_file.read_bytes() != b"damaged"

    other_hashes = [
        compute_taught_hash(epochs=2),
        compute_taught_hash(seed=1),
        compute_taught_hash(facts=FactSet.from_facts([Fact("Other", ("fact",))])),
        compute_taught_hash(model=get_tiny_model_path("qwen3")),
    ]
    assert len({expected_hash, *other_hashes}) == len(list_cache_files()) == 5
