"""Run keys: hashes of the settings, the inputs, the algorithm version and any plug-in code."""

import hashlib
import io
import pickle
import secrets
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from evals.config.registry import Registry, find_referenced_files, is_file_reference
from evals.config.settings import ModelSettings
from evals.facts import FactSet
from evals.models.loading.checkpoint import Checkpoint
from evals.storage.hashing import compute_digest, compute_file_digest
from evals.storage.text_files import DATA_DIRECTORY

ALGORITHM_VERSION = 2
"""Identifies the behaviour of forgetlab's own code, whose source is not hashed.

Increment it when a change alters the results of an existing command for equal settings and inputs:
a formula, a random stream, scoring, or a built-in policy or method. `--resume` then repeats older
runs, and `--pool-seeds` does not pool them with newer runs. Do not increment it for a release,
a rename, a moved module, a new policy or method, or a change to reports.
"""

_PRODUCT_PACKAGES = frozenset({"evals", "eviction", "memory_pool", "unlearning"})
_WRAPPER_NAME = "(wrapper)"
"""The name that is hashed for a registry's wrapper class, which has no registry name."""


def compute_settings_hash(kind: str, settings: ModelSettings, checkpoint: Checkpoint) -> str:
    """Return a hash that is independent of the machine and of the input files' directories.

    `kind` is a constant that distinguishes commands with equal settings.
    """
    values: dict[str, Any] = settings.serialise_values() | {
        "out": None,
        "model": checkpoint.identity_hash,
    }
    path_arguments = settings.find_path_arguments()
    for name, path in settings.get_input_paths().items():
        if name != "model":
            suffix = str(values.get(name, "")).removeprefix(path_arguments.get(name, ""))
            values[name] = _hash_files(path.absolute()), suffix
    if isinstance(fact_set := settings.facts, FactSet):
        passages = {
            group: (passage.text, passage.article) for group, passage in fact_set.passages.items()
        }
        fact_ids = [fact.id for fact in fact_set.facts]
        corpora = dict(fact_set.corpora)
        values["facts"] = fact_set.hash, fact_ids, passages, fact_set.system_prompt, corpora
    return compute_digest(kind, values, _hash_files(DATA_DIRECTORY), ALGORITHM_VERSION)


def compute_choice_hashes(instance: object, registry: Registry[Any]) -> dict[str, str]:
    """Return the record's `choice` hash of a policy or method, `instance`.

    A built-in class of `registry` is identified by its registry name, and a user's class by its
    source file. Attribute values are hashed by content. The result is empty if the instance cannot
    be hashed, as for a class that is defined in a notebook.
    """
    try:
        return {"choice": compute_digest(ALGORITHM_VERSION, _hash_value(instance, registry))}
    except OSError, TypeError, ValueError, RecursionError, pickle.PicklingError:
        return {}


def compute_run_key(
    settings_hash: str, name: str, choice_hashes: dict[str, str], *extra_values: str
) -> str:
    """Return the key by which `--resume` identifies a run of the policy or method `name`.

    If `choice_hashes` is empty, the key is random, so an unhashable choice never matches a run.
    """
    for file in find_referenced_files(name):
        name = name.replace(file, Path(file).name)
    return compute_digest(settings_hash, name, choice_hashes or secrets.token_hex(), extra_values)


def list_visible_files(path: Path) -> list[Path]:
    """Return the non-hidden files under the directory `path`, or `[path]` if it is a file."""
    if path.is_file():
        return [path]
    files = (entry for entry in sorted(path.rglob("[!.]*")) if entry.is_file())
    return [file for file in files if "/." not in f"/{file.relative_to(path).as_posix()}"]


def _hash_files(path: Path) -> list[tuple[str, str]]:
    """Return the relative path and the digest of each visible file under `path`."""
    return [
        (file.relative_to(path.parent).as_posix(), compute_file_digest(file))
        for file in list_visible_files(path)
    ]


def _hash_value(value: object, registry: Registry[Any]) -> str:
    stream = io.BytesIO()
    _HashingPickler(stream, registry).dump(value)
    return hashlib.sha256(stream.getvalue()).hexdigest()


class _HashingPickler(pickle.Pickler):
    """A pickler whose output is hashed and never loaded.

    It replaces each value whose pickle depends on the process or on a module path with a digest.
    """

    def __init__(self, stream: io.BytesIO, registry: Registry[Any]) -> None:
        super().__init__(stream, protocol=4)
        self.fast = True  # Without the memo, equal values give equal bytes even if not identical.
        self._registry = registry
        self._builtin_names = {cls: name for name, cls in registry.builtin_classes.items()}
        if registry.wrapper_class:
            self._builtin_names[registry.wrapper_class] = _WRAPPER_NAME

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, torch.Tensor):
            raw_bytes = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
            return compute_digest(
                value.shape, str(value.dtype), hashlib.sha256(raw_bytes.data).hexdigest()
            )
        if isinstance(value, set | frozenset):
            return compute_digest(sorted(_hash_value(member, self._registry) for member in value))
        if isinstance(value, str | Path) and is_file_reference(str(value)):
            return compute_file_digest(Path(value).expanduser())
        if isinstance(value, type):
            return self._hash_class(value)
        if isinstance(value, FunctionType):
            return self._hash_function(value)
        if type(value) in self._builtin_names:
            attributes = _hash_value(_get_attributes(value), self._registry)
            return compute_digest(self._hash_class(type(value)), attributes)
        return None

    def _hash_class(self, cls: type) -> str:
        if cls in self._builtin_names:
            return compute_digest(self._registry.kind, self._builtin_names[cls])
        sources = [
            _hash_source(base)
            for base in cls.__mro__
            if not _is_product_code(base) and base not in self._registry.base_class.__mro__
        ]
        builtin_bases = [self._builtin_names.get(base) for base in cls.__mro__]
        return compute_digest(cls.__qualname__, sources, next(filter(None, builtin_bases), None))

    def _hash_function(self, function: FunctionType) -> str:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        bound_values = _hash_value((closure, function.__defaults__), self._registry)
        if _is_product_code(function):
            return compute_digest(function.__qualname__, bound_values)
        line_number = function.__code__.co_firstlineno
        return compute_digest(
            function.__qualname__, line_number, _hash_source(function), bound_values
        )


def _get_attributes(instance: object) -> list[tuple[str, Any]]:
    """Return the attributes sorted by name, without dataclass fields that are not parameters."""
    declared_fields = fields(instance) if is_dataclass(instance) else ()
    internal_names = {spec.name for spec in declared_fields if not spec.init}
    return sorted(item for item in vars(instance).items() if item[0] not in internal_names)


def _get_module_name(definition: type | FunctionType) -> str:
    """Return the defining module's name. `functools.wraps` overwrites a function's `__module__`."""
    if isinstance(definition, FunctionType):
        return definition.__globals__.get("__name__", "")
    return definition.__module__


def _is_product_code(definition: type | FunctionType) -> bool:
    return _get_module_name(definition).partition(".")[0] in _PRODUCT_PACKAGES


def _hash_source(definition: type | FunctionType) -> str:
    """Return the digest of the defining module's file, or the name of a compiled module."""
    module_name = _get_module_name(definition)
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    if module_name == "__main__" or file.endswith(".py"):
        return compute_file_digest(Path(file))
    return module_name
