"""Run keys hash settings, inputs, plug-in code and `ALGORITHM_VERSION`, but no built-in code."""

import sys
from dataclasses import dataclass, fields
from functools import partial, wraps
from types import ModuleType

import pytest

import memory_pool
import unlearning
from evals.config.registry import Registry
from evals.models.encoding import Span
from evals.runs import identity
from evals.storage.hashing import compute_digest
from eviction import POLICIES, Policy
from unlearning import METHODS
from unlearning.training import tensor_cache
from unlearning.workflows.teaching import TEACHING_CONFIG

PLUGIN_SOURCE = """
from eviction import Age
from unlearning import Objective

class CustomPolicy(Age):
    pass

class CustomObjective(Objective):
    def loss(self, outputs):
        return outputs.log_prob
"""


@pytest.fixture
def plugin_path(tmp_path):
    path = tmp_path / "plugin.py"
    path.write_text(PLUGIN_SOURCE)
    return path


@pytest.fixture
def get_run_keys(small_run_options, plugin_path):
    """Return a function that computes the run keys of three built-ins, then of two plug-ins."""

    def compute_keys():
        strategy = f"age,hybrid:noise=0.1,{plugin_path}:CustomPolicy"
        policy_keys = memory_pool.compute_run_keys(strategy, **small_run_options)
        method_keys = unlearning.compute_run_keys(
            f"npo,{plugin_path}:CustomObjective", **small_run_options
        )
        return [*policy_keys[:2], method_keys[0], policy_keys[2], method_keys[1]]

    return compute_keys


def test_keys_ignore_product_source_and_package_version(get_run_keys, tmp_path, monkeypatch):
    expected_keys = get_run_keys()
    edited_path = tmp_path / "edited.py"
    edited_path.write_text("# An edit.\n")
    for name, module in list(sys.modules.items()):
        if name.startswith(("eviction.", "unlearning.")):
            monkeypatch.setattr(module, "__file__", str(edited_path))
    monkeypatch.setattr("evals.runs.records.VERSION", "99.0.0")
    assert get_run_keys() == expected_keys


def test_keys_ignore_the_module_and_name_of_a_builtin_class(get_run_keys, monkeypatch, request):
    expected_keys = get_run_keys()
    for cls in (
        *POLICIES.builtin_classes.values(),
        POLICIES.wrapper_class,
        METHODS.builtin_classes["npo"],
    ):
        moved_module = ModuleType("eviction.moved")
        vars(moved_module).update(vars(sys.modules[cls.__module__]))
        monkeypatch.setitem(sys.modules, f"eviction.moved_{cls.__name__}", moved_module)
        monkeypatch.setattr(cls, "__module__", f"eviction.moved_{cls.__name__}")
        # monkeypatch cannot restore `__qualname__`, which is not in the class dictionary.
        request.addfinalizer(partial(setattr, cls, "__qualname__", cls.__qualname__))
        cls.__qualname__ = f"Renamed{cls.__name__}"
    assert get_run_keys() == expected_keys


def test_only_plugin_keys_change_with_the_plugin_source(get_run_keys, plugin_path):
    previous_keys = get_run_keys()
    plugin_path.write_text(PLUGIN_SOURCE + "# An edit.\n")
    keys = get_run_keys()
    assert keys[:3] == previous_keys[:3]
    assert not set(keys[3:]) & set(previous_keys)


def test_keys_and_choice_hash_change_with_the_algorithm_version(get_run_keys, monkeypatch):
    previous_keys = get_run_keys()
    previous_hash = identity.compute_choice_hashes(POLICIES.resolve_instance("age"), POLICIES)
    monkeypatch.setattr(identity, "ALGORITHM_VERSION", identity.ALGORITHM_VERSION + 1)
    assert not set(get_run_keys()) & set(previous_keys)
    current_hash = identity.compute_choice_hashes(POLICIES.resolve_instance("age"), POLICIES)
    assert current_hash != previous_hash


@pytest.mark.parametrize(
    ("registry", "other_specs"),
    [
        (POLICIES, "age:window=4,age:noise=0.1,fifo:noise=0.1,age:noise=0.2"),
        (METHODS, "npo:lr=0.5"),
    ],
)
def test_choice_hash_differs_for_each_class_and_field_value(registry, other_specs):
    instances = registry.resolve_instances([*registry.builtin_classes, other_specs]).values()
    hashes = {
        identity.compute_choice_hashes(instance, registry)["choice"] for instance in instances
    }
    assert len(hashes) == len(instances)


def test_choice_hash_distinguishes_user_functions_that_wrap_product_code():
    @wraps(compute_digest)
    def compute_first():
        return 1

    @wraps(compute_digest)
    def compute_second():
        return 2

    hashes = set()
    for function in (compute_first, compute_second, eval("lambda: 3", {})):
        policy = POLICIES.resolve_instance("age")
        policy.callback = function
        hashes.add(identity.compute_choice_hashes(policy, POLICIES)["choice"])
    assert len(hashes) == 3


def test_choice_hash_ignores_the_field_order_of_a_builtin_class():
    @dataclass
    class Original:
        rate: float = 0.5
        window: int = 4

    @dataclass
    class Reordered:
        window: int = 4
        rate: float = 0.5

    original_hash = identity.compute_choice_hashes(
        Original(), Registry("policy", Policy, {"age": Original})
    )
    registry = Registry("policy", Policy, {"age": Reordered})
    assert original_hash and identity.compute_choice_hashes(Reordered(), registry) == original_hash


def test_teaching_cache_key_has_the_stored_names_and_covers_every_field():
    cache_key = TEACHING_CONFIG.get_cache_key()
    assert list(cache_key) == ["relative_lr", "batch", "anchor_batch", "anchor_weight", "longest"]
    assert list(cache_key.values()) == [
        getattr(TEACHING_CONFIG, field.name) for field in fields(TEACHING_CONFIG)
    ]


def test_snapshot_tensor_name_has_the_stored_format_and_covers_every_span_field():
    stored_text = "(('top', 8), Span(ids=(5, 6), start=1, carriers=(1,), only=(), heads=()))"
    cache_key = (("top", 8), Span((5, 6), 1, (1,)))
    assert tensor_cache._compute_key_digest(cache_key) == compute_digest(stored_text)[:24]
    assert stored_text.count("=") == len(fields(Span))
