"""Construction of plug-ins from spec strings such as `age:window=4` or `my.py:Mine:rate=0.1`."""

import importlib.util
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any, get_type_hints

from pydantic import TypeAdapter, ValidationError

from evals.errors import UserError, create_unknown_name_error
from evals.storage.hashing import compute_digest

_LIBRARY_PATH_PREFIXES = (
    *(str(Path(__file__).parents[2] / name) for name in ("evals", "eviction", "unlearning")),
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib")),
)
"""Traceback frames under these paths are not user code."""


@dataclass(frozen=True)
class Registry[T]:
    """Resolves specs to instances of `base_class`, either built in or defined in a user's file.

    A spec is `NAME[+SUFFIX...][:KEY=VALUE...]`, where `NAME` may be `file.py:Class`.
    """

    kind: str
    """The noun for an instance in error messages."""
    base_class: type[Any]
    builtin_classes: Mapping[str, type[T]]
    wrapper_class: type[T] | None = None
    """A class whose parameters any spec accepts. Its first parameter is the wrapped instance."""
    presets: Mapping[str, str] = field(default_factory=dict)
    """Maps a name to the spec of a built-in class with some parameters set."""
    suffixes: Mapping[str, str] = field(default_factory=dict)
    """Maps a suffix to the assignments that `+suffix` adds to any spec."""
    combinations: Sequence[str] = ()
    """The suffixed names that `all` includes."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The citations of the combinations and presets whose source differs from their class's."""

    @property
    def names(self) -> list[str]:
        return [*self.builtin_classes, *self.presets, *self.combinations]

    def resolve_instances(self, selection: str | T | Iterable[str | T]) -> dict[str, T]:
        """Return instances by label.

        Args:
            selection: Comma-separated specs, `all`, an instance, or an iterable of those.
        """
        return {
            label: instance for label, (_, instance) in self.resolve_with_specs(selection).items()
        }

    def resolve_with_specs(
        self, selection: str | T | Iterable[str | T]
    ) -> dict[str, tuple[str, T]]:
        """Return `(spec, instance)` by label, where `spec` recreates the instance."""
        entries: dict[str, tuple[str, T]] = {}
        for spec, name, instance in self._iterate_selection(selection):
            # Equal instances share a label. Unequal ones with the same name are numbered.
            candidate_labels = chain([name], (f"{name} #{number}" for number in count(2)))
            label = next(
                candidate
                for candidate in candidate_labels
                if candidate not in entries or entries[candidate][1] == instance
            )
            entries[label] = (spec, instance)
        if not entries:
            raise create_unknown_name_error(self.kind, "", self.names)
        return entries

    def resolve_instance(self, selection: str | T) -> T:
        """Return the single instance that `selection` specifies."""
        instances = self.resolve_instances(selection)
        if len(instances) > 1:
            raise UserError(
                f"'{selection}' selects {len(instances)} values of {self.kind}; specify one"
            )
        return next(iter(instances.values()))

    def list_parameter_names(self, instance: T) -> list[str]:
        """Return the parameters that a spec of `instance` accepts, including the wrapper's."""
        wrapper_parameters = self._list_wrapper_parameters()
        if type(instance) is self.wrapper_class:
            instance = getattr(instance, wrapper_parameters[0])
        return [*_get_parameters(type(instance)), *wrapper_parameters[1:]]

    def format_name(self, instance: T) -> str:
        """Return the name of the class of `instance`, followed by its non-default parameters."""
        instance_class = type(instance)
        builtin_names = (
            name
            for name, builtin_class in self.builtin_classes.items()
            if builtin_class is instance_class
        )
        name = next(builtin_names, instance_class.__name__)
        parameters = _get_parameters(instance_class)
        assignments = ""
        nested_assignments = ""
        for key, value in serialise_parameters(instance).items():
            attribute = getattr(instance, key)
            if isinstance(attribute, self.base_class):
                if instance_class is self.wrapper_class:
                    name = self.format_name(attribute)
                else:
                    nested_assignments += f":{key}={self.format_name(attribute)}"
            elif key in parameters and value != parameters[key].default:
                assignments += f":{key}={value}"
        return name + assignments + nested_assignments

    def _list_wrapper_parameters(self) -> list[str]:
        return list(_get_parameters(self.wrapper_class)) if self.wrapper_class else []

    def _iterate_selection(
        self, selection: str | T | Iterable[str | T]
    ) -> Iterator[tuple[str, str, T]]:
        """Yield `(spec, name, instance)` for each element of `selection`."""
        if isinstance(selection, str):
            for element in filter(None, map(str.strip, selection.split(","))):
                specs = self.names if element == "all" else [element]
                for spec in specs:
                    name, instance = self._parse_spec(spec)
                    yield spec, name, instance
        elif isinstance(selection, Iterable):
            for nested_selection in selection:
                yield from self._iterate_selection(nested_selection)
        elif isinstance(selection, self.base_class):
            name = self.format_name(selection)
            yield name, name, selection
        else:
            raise UserError(
                f"{selection!r} is not a {self.kind}; pass a {self.base_class.__name__} instance"
            )

    def _parse_spec(self, spec: str) -> tuple[str, T]:
        """Return the display name of `spec`, which omits any file path, and its instance."""
        label, _, assignment_text = spec.partition(":")
        name, *suffixes = label.split("+")
        builtin_name, *implied_assignments = self.presets.get(name, name).split(":")
        if builtin_name in self.builtin_classes:
            instance_class = self.builtin_classes[builtin_name]
        elif file_match := re.fullmatch(r"(.+?\.py)(?::([^:=]*)(?::(.*))?)?", spec):
            file_name, label, assignment_text = file_match.groups("")
            name, *suffixes = label.split("+")
            instance_class = self._load_class(Path(file_name).expanduser(), name)
        else:
            raise create_unknown_name_error(
                self.kind, name, self.names, ", or specify file.py:Class"
            )
        for suffix in suffixes:
            require_condition(
                suffix in self.suffixes, f"{label}: no {self.kind} accepts '+{suffix}'; remove it"
            )
            implied_assignments += self.suffixes[suffix].split(":")
        explicit_assignments = list(filter(None, assignment_text.split(":")))

        # A parameter that both the class and the wrapper have belongs to the class.
        wrapper_keys = set(self._list_wrapper_parameters()[1:])
        wrapper_keys -= set(_get_parameters(instance_class))
        class_assignments = []
        wrapper_assignments = []
        for assignment in implied_assignments + explicit_assignments:
            if assignment.partition("=")[0] in wrapper_keys:
                wrapper_assignments.append(assignment)
            else:
                class_assignments.append(assignment)
        instance = self._create_instance(instance_class, name, class_assignments)
        if self.wrapper_class and wrapper_assignments:
            instance = self._create_instance(
                self.wrapper_class, name, wrapper_assignments, instance
            )
        return ":".join([label, *explicit_assignments]), instance

    def _create_instance(
        self, instance_class: type[T], name: str, assignments: list[str], *arguments: T
    ) -> T:
        """Call `instance_class` with positional `arguments` and `KEY=VALUE` `assignments`."""
        parameters = _get_parameters(instance_class)
        annotated_object = (
            instance_class if is_dataclass(instance_class) else instance_class.__init__
        )
        type_hints = get_type_hints(annotated_object) if assignments else {}
        value_texts = self._parse_assignments(name, assignments, parameters, type_hints)
        for key, parameter in list(parameters.items())[len(arguments) :]:
            has_default = parameter.default is not parameter.empty
            if not has_default and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                require_condition(
                    key in value_texts, f"{name} needs a value for '{key}'; add :{key}=VALUE"
                )
        values: dict[str, Any] = {}
        for key, text in value_texts.items():
            default = parameters[key].default
            value_type = type_hints.get(key, type(default))
            try:
                if value_type is self.base_class:
                    values[key] = self.resolve_instance(text)
                else:
                    raw_value = None if text == "auto" and default is None else text
                    values[key] = TypeAdapter(value_type).validate_python(raw_value)
            except ValidationError as error:
                problem = error.errors()[0]["msg"].lower()
                raise UserError(
                    f"{name}:{key}={text}: {problem}; specify {name}:{key}=VALUE"
                ) from None
        try:
            return instance_class(*arguments, **values)
        except TypeError as error:
            raise UserError(
                f"cannot instantiate {name} ({error}); fix the class or its parameters"
            ) from error

    def _parse_assignments(
        self,
        name: str,
        assignments: list[str],
        parameters: Mapping[str, inspect.Parameter],
        type_hints: Mapping[str, Any],
    ) -> dict[str, str]:
        """Return the unparsed value of each assigned parameter.

        A parameter of type `base_class` takes a nested spec. A later assignment whose key is
        unknown or already assigned is appended to the most recent nested spec.
        """
        value_texts: dict[str, str] = {}
        for assignment in assignments:
            key, _, text = assignment.partition("=")
            nested_keys = (
                assigned_key
                for assigned_key in reversed(value_texts)
                if type_hints.get(assigned_key) is self.base_class
            )
            nested_key = next(nested_keys, None)
            if nested_key and (key not in parameters or key in value_texts):
                value_texts[nested_key] += f":{assignment}"
            elif not parameters:
                raise UserError(f"{name} takes no parameters; remove ':{assignment}'")
            elif key not in parameters:
                raise create_unknown_name_error(f"parameter of {name}", key, parameters)
            else:
                value_texts[key] = text
        return value_texts

    def _load_class(self, path: Path, class_name: str) -> type[T]:
        """Execute the Python file `path`, and return its `base_class` subclass `class_name`."""
        if not path.is_file():
            raise UserError(f"{self.kind} file {path} does not exist; check the path")
        module_spec = importlib.util.spec_from_file_location(
            f"_user_{compute_digest(str(path))[:8]}", path
        )
        assert module_spec is not None and module_spec.loader is not None
        module = importlib.util.module_from_spec(module_spec)
        # Dataclasses look their module up by name, and the file may import sibling modules.
        sys.modules[module_spec.name] = module
        sys.path.append(str(path.resolve().parent))
        try:
            module_spec.loader.exec_module(module)
        except Exception as error:
            raise UserError(
                f"cannot import {path} ({type(error).__name__}: {error}); fix the file"
            ) from error
        subclasses: dict[str, Any] = {
            name: value
            for name, value in vars(module).items()
            if inspect.isclass(value)
            and issubclass(value, self.base_class)
            and value is not self.base_class
        }
        if class_name not in subclasses:
            raise UserError(
                f"{path} has no {self.base_class.__name__} subclass named '{class_name}'; "
                f"specify {path}:{next(reversed(subclasses), 'YourClass')}"
            )
        return subclasses[class_name]


def find_referenced_files(spec: str) -> set[str]:
    """Return the existing files that `spec` names as its class file or as a parameter value."""
    name, *assignments = spec.split(":")
    values = [assignment.partition("=")[2] for assignment in assignments]
    return set(filter(is_file_reference, [name, *values]))


def is_file_reference(text: str) -> bool:
    """Return whether `text` is the path of an existing file and contains "." or "/".

    A bare word is never a reference, even if a file has that name.
    """
    with suppress(OSError, RuntimeError):  # `text` may not be a valid path.
        return bool(re.search(r"[./]", text)) and Path(text).expanduser().is_file()
    return False


def serialise_parameters(instance: object) -> dict[str, Any]:
    """Return the init fields of a policy or method for a run record, non-scalars as `repr`."""
    if not is_dataclass(instance):
        return {}
    names = [parameter.name for parameter in fields(instance) if parameter.init]
    values = {name: getattr(instance, name) for name in names}
    return {
        name: value if isinstance(value, int | float | str | None) else repr(value)
        for name, value in values.items()
    }


@contextmanager
def wrap_plugin_errors(description: str) -> Iterator[None]:
    """Convert an exception from plug-in code to a `UserError` with its file and line number."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        # The first two frames belong to this function and its caller.
        user_frames = (
            frame for frame in frames[2:] if not frame.filename.startswith(_LIBRARY_PATH_PREFIXES)
        )
        error_frame = next(user_frames, frames[-1])
        raise UserError(
            f"{description} failed at {Path(error_frame.filename).name} line {error_frame.lineno} "
            f"({type(error).__name__}: {error}); set FORGETLAB_TRACEBACK=1 for the traceback"
        ) from error


def require_condition(condition: bool, message: str) -> None:
    """Raise `UserError(message)` unless `condition` is true."""
    if not condition:
        raise UserError(message)


def _get_parameters(instance_class: type[Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(instance_class).parameters
