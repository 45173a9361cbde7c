"""Loading of the parts of TOFU, MUSE, RWKU, WMDP and MMLU from a directory or the hub."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from evals.errors import UserError, create_unknown_name_error
from evals.facts.hub import load_hub_records
from evals.facts.layouts import (
    CHOICES,
    INVALID_MMLU_LINE_MESSAGE,
    DatasetRecord,
    detect_layout,
    parse_mmlu_records,
    validate_records,
)
from evals.facts.rows import read_json_items
from evals.storage.text_files import read_text


class HubDataset(NamedTuple):
    """A benchmark that can be loaded from the Hugging Face hub by name."""

    repository: str
    """The repository id. `{}` is replaced by the capitalised subset name."""
    default_subset: str
    description: str


HUB_DATASETS = {
    "tofu": HubDataset("locuslab/TOFU", "forget01", "TOFU, from the hub: tofu:forget01, 05 or 10."),
    "muse": HubDataset(
        "muse-bench/MUSE-{}", "news", "MUSE, from the hub: muse:news or muse:books."
    ),
    "rwku": HubDataset(
        "jinzhuoran/RWKU", "Stephen King", "RWKU, from the hub: such as rwku:Confucius."
    ),
    "wmdp": HubDataset("cais/wmdp", "bio", "WMDP, from the hub: wmdp:bio, chem or cyber."),
    "mmlu": HubDataset("cais/mmlu", "all", "MMLU, from the hub: such as mmlu:astronomy."),
}
_TOFU_QUESTIONS_PER_AUTHOR = 20
_TOFU_SPLITS = ("forget01", "forget05", "forget10")
_MUSE_PARTS = (
    "knowmem/forget_qa",
    "knowmem/forget_qa_icl",
    "knowmem/retain_qa",
    "knowmem/retain_qa_icl",
    "verbmem/forget",
    "privleak/forget",
    "privleak/holdout",
    "privleak/retain",
    "raw/forget",
    "raw/retain1",
)
RWKU_PROBE_PARTS = (
    "forget_level1",
    "forget_level2",
    "forget_level3",
    "neighbor_level1",
    "neighbor_level2",
)
_FILE_PATTERNS_BY_KIND = {
    "tofu": "forget[01][015]*.json*",
    "muse": "*mem/forget*",
    "rwku": "forget_level?.*",
}
"""Glob patterns that identify the benchmark in a directory."""
_SOURCE_PATTERN = re.compile(r"(.+?)(?::(?!authors=)([^:/\\]+))?(?::authors=(\d+))?")


class _PartLocation(NamedTuple):
    """The location of one part in a local directory and on the hub."""

    file_stem: str
    hub_config: str
    hub_split: str


@dataclass(frozen=True)
class Benchmark:
    """The validated records of a benchmark, by part."""

    kind: str
    """One of "tofu", "muse", "rwku" and "choices"."""
    name: str
    parts: Mapping[str, list[DatasetRecord]]
    """The records of each part that exists in the source."""
    file_names: Mapping[str, str]
    """The published file name of every part, including missing ones."""
    source: str = ""
    """The source string with an absolute path, which is independent of the working directory."""


def open_benchmark(source: str | Path) -> Benchmark | None:
    """Load the benchmark that `source` specifies as `LOCATION[:SUBSET][:authors=N]`.

    Returns:
        None if `LOCATION` is neither a directory nor a name in `HUB_DATASETS`.
    """
    location, subset, author_count = _parse_source(source)
    directory = Path(location).expanduser()
    if directory.is_dir():
        benchmark = _load_from_directory(directory, subset)
    elif location in HUB_DATASETS and not directory.exists():
        benchmark = _load_from_hub(location, subset or HUB_DATASETS[location].default_subset)
    else:
        return None
    if author_count is not None:
        if benchmark.kind != "tofu" or not author_count:
            raise UserError(f"{source}: authors= requires 1 or more of TOFU's retained authors")
        record_count = _TOFU_QUESTIONS_PER_AUTHOR * author_count
        retain_records = benchmark.parts.get("retain", [])[:record_count]
        benchmark = replace(benchmark, parts={**benchmark.parts, "retain": retain_records})
    absolute_location = str(directory.resolve()) if directory.is_dir() else location
    return replace(benchmark, source=absolute_location + str(source).removeprefix(location))


def find_benchmark(source: str | Path) -> Benchmark | None:
    """Load `source` like `open_benchmark`, or load a single published file as one part.

    Returns:
        None if `source` is not a benchmark, which includes a user's table of facts.
    """
    path = Path(source).expanduser()
    if not path.is_file():
        return open_benchmark(source)
    if path.suffix.lower() not in (".json", ".jsonl", ".csv"):
        return None
    records = _read_records(path)
    layout = detect_layout(records[0], path.stem) if records else None
    if layout is None:
        return None
    kind, part = layout
    if kind != CHOICES and any(map(_has_fact_table_columns, records)):
        return None
    part_names = _get_part_locations(kind, _TOFU_SPLITS[0])
    file_names = dict.fromkeys(part_names, f"the directory of {path.name}")
    name = path.stem if kind == CHOICES else kind
    return _create_benchmark(kind, name, {part: records}, file_names)


def _parse_source(source: str | Path) -> tuple[str, str | None, int | None]:
    """Return the location, subset and author count. An existing path is never split."""
    source_match = _SOURCE_PATTERN.fullmatch(str(source))
    if not source_match or Path(source).expanduser().exists():
        return str(source), None, None
    location, subset, author_count = source_match.groups()
    return location, subset, int(author_count) if author_count else None


def _has_fact_table_columns(record: Any) -> bool:
    """Return whether `record` has a role, a split or an answer list, unlike a published row."""
    if not isinstance(record, dict):
        return False
    return bool(record.keys() & {"role", "split"}) or isinstance(record.get("answer"), list)


def _get_part_locations(kind: str, subset: str) -> dict[str, _PartLocation]:
    if kind == "tofu":
        if subset not in _TOFU_SPLITS:
            raise create_unknown_name_error("TOFU split", subset, _TOFU_SPLITS)
        file_stems = {
            "forget": f"{subset}_perturbed",
            "holdout": f"holdout{subset[-2:]}",
            "retain": "retain_perturbed",
            "real_authors": "real_authors_perturbed",
            "world_facts": "world_facts_perturbed",
        }
        return {part: _PartLocation(stem, stem, "train") for part, stem in file_stems.items()}
    if kind == "muse":
        return {part: _PartLocation(part, *part.split("/")) for part in _MUSE_PARTS}
    if kind == "rwku":
        return {part: _PartLocation(part, part, "test") for part in RWKU_PROBE_PARTS} | {
            "forget_mia": _PartLocation("forget_mia", "mia_forget", "test"),
            "retain_mia": _PartLocation("retain_mia", "mia_retain", "test"),
            "passage": _PartLocation("passage", "train_original_passage", "train"),
        }
    return {}


def _load_from_directory(directory: Path, subset: str | None) -> Benchmark:
    mmlu_pattern = f"{subset or '*'}_test.csv"
    mmlu_paths = sorted([*directory.glob(mmlu_pattern), *directory.glob(f"test/{mmlu_pattern}")])
    if mmlu_paths:
        parts = {path.stem.removesuffix("_test"): _read_records(path) for path in mmlu_paths}
        for subject, records in parts.items():
            if not records:
                raise UserError(f"{subject}_test.csv, line 1: {INVALID_MMLU_LINE_MESSAGE}")
        return _create_benchmark(CHOICES, subset or directory.resolve().name, parts, {})

    matching_kinds = (
        kind for kind, pattern in _FILE_PATTERNS_BY_KIND.items() if any(directory.glob(pattern))
    )
    kind = next(matching_kinds, None)
    if kind is None or (subset and kind != "tofu"):
        source = f"{directory}:{subset}" if subset else directory
        raise UserError(
            f"{source} is not a directory of TOFU, a MUSE corpus, an RWKU target or MMLU subjects; "
            "specify one of those, or a file"
        )

    def read_part(location: _PartLocation) -> list[DatasetRecord]:
        stems = (location.file_stem, location.file_stem.removesuffix("_perturbed"))
        paths = (directory / (stem + suffix) for stem in stems for suffix in (".json", ".jsonl"))
        return next((_read_records(path) for path in paths if path.is_file()), [])

    return _load_parts(kind, subset or _TOFU_SPLITS[0], read_part)


def _load_from_hub(name: str, subset: str) -> Benchmark:
    repository = HUB_DATASETS[name].repository.format(subset.capitalize())
    if name in ("wmdp", "mmlu"):
        config = f"wmdp-{subset}" if name == "wmdp" else subset
        records = list(load_hub_records(repository, config, "test"))
        return _create_benchmark(CHOICES, f"{name}-{subset}", {subset: records}, {})

    def read_part(location: _PartLocation) -> list[DatasetRecord]:
        records = load_hub_records(repository, location.hub_config, location.hub_split)
        return [record for record in records if name != "rwku" or record["subject"] == subset]

    return _load_parts(name, subset, read_part)


def _load_parts(
    kind: str, subset: str, read_part: Callable[[_PartLocation], list[DatasetRecord]]
) -> Benchmark:
    """Load every part with `read_part`, and require at least one forget record."""
    locations = _get_part_locations(kind, subset)
    parts = {part: read_part(location) for part, location in locations.items()}
    if not any(records for part, records in parts.items() if "forget" in part):
        raise UserError(f"{kind} has no forget records for '{subset}'; check the subset name")
    file_names = {part: f"{location.file_stem}.json" for part, location in locations.items()}
    return _create_benchmark(kind, kind, parts, file_names)


def _create_benchmark(
    kind: str, name: str, parts: Mapping[str, list[Any]], file_names: Mapping[str, str]
) -> Benchmark:
    validated_parts = {
        part: validate_records(kind, part, records) for part, records in parts.items() if records
    }
    return Benchmark(kind, name, validated_parts, file_names)


def _read_records(path: Path) -> list[Any]:
    if path.suffix.lower() == ".csv":
        return parse_mmlu_records(read_text(path), path.name)
    return [value for _, value in read_json_items(path)]
