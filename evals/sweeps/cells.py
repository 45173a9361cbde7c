"""One cell of a sweep grid: its key, its input files and its execution."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evals.config.registry import find_referenced_files
from evals.config.settings import RunSettings
from evals.errors import UserError
from evals.runs import identity
from evals.runs.records import Run
from evals.storage.hashing import compute_digest
from evals.workflows.mechanism import MechanismSpec

type CellOutcomes = Iterator[tuple[str, list[Run] | str]]
"""Each cell's key, with its saved runs or an error message."""


@dataclass(frozen=True)
class SweepCell:
    """One policy or method, with one value of each setting."""

    mechanism: MechanismSpec
    spec: str
    """The policy or method in command-line syntax."""
    options: Mapping[str, Any]
    run_name: str
    label: str
    """`run_name`, followed by the settings that vary in the grid."""

    @property
    def settings(self) -> RunSettings:
        return self.mechanism.settings_class(**self.options)

    def compute_key(self) -> str:
        """Validate the cell, and return a key that is independent of its files' directories."""
        return compute_digest(self.mechanism.compute_run_keys(**self._run_arguments))[:16]

    @property
    def _run_arguments(self) -> dict[str, Any]:
        return {self.mechanism.choice_argument: self.spec, **self.options}

    def list_input_files(self) -> list[Path]:
        """Return the files that the cell reads, and the sibling modules of any plug-in file."""
        input_paths = self.settings.get_input_paths().values()
        input_files = [file for path in input_paths for file in identity.list_visible_files(path)]
        spec_files = list(map(Path, find_referenced_files(self.spec)))
        sibling_modules = [
            module
            for file in spec_files
            if file.suffix == ".py"
            for module in file.parent.glob("*.py")
        ]
        return input_files + spec_files + sibling_modules

    def make_paths_absolute(self) -> SweepCell:
        """Return a copy with absolute paths.

        Symbolic links are not resolved, because a file's name determines its format.
        """
        return self.map_paths(lambda path: os.path.normpath(Path(path).expanduser().absolute()))

    def map_paths(self, transform_path: Callable[[str], str]) -> SweepCell:
        """Return a copy with `transform_path` applied to each path in `spec` and `options`."""
        path_options = {
            name: transform_path(path) + str(self.options[name]).removeprefix(path)
            for name, path in self.settings.find_path_arguments().items()
            if name in self.options
        }
        spec = self.spec
        for file in find_referenced_files(spec):
            spec = re.sub(
                rf"(?<![^=]){re.escape(file)}(?![^:])",
                transform_path(file).replace("\\", "/"),
                spec,
            )
        return replace(self, spec=spec, options={**self.options, **path_options})

    def execute_runs(self, output_directory: Path) -> list[Run] | str:
        """Return the cell's saved runs, or an error message so that other cells can continue."""
        try:
            return self.mechanism.create_runs(
                **self._run_arguments, out=output_directory, resume=True
            )
        except Exception as error:
            if os.environ.get("FORGETLAB_TRACEBACK"):
                raise
            prefix = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            return " ".join(f"{prefix}{error}".split())
