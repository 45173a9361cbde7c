"""Compare two recordings.

A hard difference is one in a file list, JSON key, JSON type, number, boolean or content hash,
including the numbers inside strings and text files. All other differences are text differences.
Absolute paths, timestamps and directory names were normalised during recording.
"""

import difflib
import html
import json
import re
from collections import defaultdict
from dataclasses import dataclass, field

# Durations, memory readings, and digests of source code or of settings' names.
IGNORED_KEYS = {"seconds", "free_bytes"}
IDENTITY_HASH_KEYS = {"key", "choice", "teaching"}
DIGEST = re.compile(r"[0-9a-f]{12,64}")
EMBEDDED_SHA256 = re.compile(r"\b[0-9a-f]{64}\b")
NUMBER = re.compile(r"(?:(?<![\w-])[-+\u2212])?\d+(?:\.\d+)?(?:e[-+]?\d+)?|\b(?:nan|inf)\b")
CONTEXT_WORD_COUNT = 3
MAX_EXCERPT_LENGTH = 240


def truncate_text(text):
    if len(text) <= MAX_EXCERPT_LENGTH:
        return text
    return text[:MAX_EXCERPT_LENGTH] + "..."


def is_ignored(key, parent):
    if key in IDENTITY_HASH_KEYS:
        return isinstance(parent[key], str) and bool(DIGEST.fullmatch(parent[key]))
    # The `seconds` of a forecast is computed from the pinned clock, so it is compared.
    is_forecast = key == "seconds" and "peak_bytes" in parent
    return key in IGNORED_KEYS and not is_forecast


def diff_words(expected, actual):
    """Yield each changed range of words as `context [-removed-]{+added+} context`."""
    line_matcher = difflib.SequenceMatcher(None, expected.splitlines(), actual.splitlines())
    for tag, old_start, old_end, new_start, new_end in line_matcher.get_opcodes():
        if tag == "equal":
            continue
        old_words = " ".join(line_matcher.a[old_start:old_end]).split()
        new_words = " ".join(line_matcher.b[new_start:new_end]).split()
        if old_words == new_words:
            yield "whitespace only"
            continue
        word_matcher = difflib.SequenceMatcher(None, old_words, new_words)
        for group in word_matcher.get_grouped_opcodes(CONTEXT_WORD_COUNT):
            parts = []
            for word_tag, *bounds in group:
                removed = truncate_text(" ".join(old_words[bounds[0] : bounds[1]]))
                added = truncate_text(" ".join(new_words[bounds[2] : bounds[3]]))
                parts.append(removed if word_tag == "equal" else f"[-{removed}-]{{+{added}+}}")
            yield " ".join(parts)


@dataclass
class Comparison:
    """The differences map each description to the locations at which it occurs."""

    renames: dict[str, str]
    hard_differences: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    text_differences: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    file_count: int = 0
    number_count: int = 0

    def compare_files(self, expected_path, actual_path, location):
        self.file_count += 1
        expected = expected_path.read_text(encoding="utf-8")
        actual = actual_path.read_text(encoding="utf-8")
        try:
            if expected_path.suffix == ".json":
                self.compare_values(json.loads(expected), json.loads(actual), f"{location}:")
            elif expected_path.suffix == ".jsonl":
                self.compare_values(parse_jsonl(expected), parse_jsonl(actual), f"{location}:")
            else:
                self.compare_texts(expected, actual, location)
        except json.JSONDecodeError as error:
            self.hard_differences[f"invalid JSON: {error}"].append(location)

    def compare_values(self, expected, actual, location):
        if type(expected) is not type(actual):
            self.add_mismatch(expected, actual, location)
        elif isinstance(expected, dict):
            self.compare_objects(expected, actual, location)
        elif isinstance(expected, list):
            if len(expected) != len(actual):
                self.hard_differences[f"length {len(expected)} != {len(actual)}"].append(location)
                return
            for index, pair in enumerate(zip(expected, actual, strict=True)):
                self.compare_values(*pair, f"{location}[{index}]")
        elif isinstance(expected, str) and not DIGEST.fullmatch(expected):
            self.compare_texts(expected, actual, location)
        else:
            self.number_count += type(expected) in (int, float)
            # Comparing the repr makes NaN equal to itself.
            if repr(expected) != repr(actual):
                self.add_mismatch(expected, actual, location)

    def compare_objects(self, expected, actual, location):
        # A rename applies only where the old key is gone: other objects may still use it.
        expected = {
            key if key in actual else self.renames.get(key, key): value
            for key, value in expected.items()
        }
        for key in expected | actual:
            if key not in actual:
                self.hard_differences[f"missing key {key!r}"].append(location)
            elif key not in expected:
                self.hard_differences[f"unexpected key {key!r}"].append(location)
            elif not (is_ignored(key, expected) and is_ignored(key, actual)):
                self.compare_values(expected[key], actual[key], f"{location}.{key}")

    def compare_texts(self, expected, actual, location):
        # A report lists the hashes of its records, whose JSON files are compared by key.
        expected = EMBEDDED_SHA256.sub("SHA256", html.unescape(expected))
        actual = EMBEDDED_SHA256.sub("SHA256", html.unescape(actual))
        if expected == actual:
            return
        expected_numbers = NUMBER.findall(expected)
        actual_numbers = NUMBER.findall(actual)
        if expected_numbers != actual_numbers:
            change = next(diff_words("\n".join(expected_numbers), "\n".join(actual_numbers)))
            self.hard_differences[f"numbers in text: {change}"].append(location)
        for change in diff_words(expected, actual):
            self.text_differences[change].append(location)

    def add_mismatch(self, expected, actual, location):
        description = f"{truncate_text(repr(expected))} != {truncate_text(repr(actual))}"
        self.hard_differences[description].append(location)

    def format_report(self, limit):
        lines = []
        for title, differences in (
            ("Hard differences", self.hard_differences),
            ("Text differences", self.text_differences),
        ):
            lines.append(f"{title}: {len(differences)} distinct")
            for description, locations in list(differences.items())[:limit]:
                lines += [f"  {description}", f"    {len(locations)}x, first in {locations[0]}"]
            if len(differences) > limit:
                lines.append(f"  {len(differences) - limit} more; raise --limit to print them")
            counts = defaultdict(int)
            for locations in differences.values():
                for location in locations:
                    counts[location.partition("/")[0]] += 1
            if counts:
                lines.append(f"  By scenario: {dict(counts)}")
        lines.append(f"Compared {self.file_count:,} files and {self.number_count:,} JSON numbers.")
        return "\n".join(lines)


def parse_jsonl(text):
    return [json.loads(line) for line in text.split("\n") if line]


def list_files(recording_directory, scenario_name):
    paths = (recording_directory / scenario_name).rglob("*")
    return {path.relative_to(recording_directory).as_posix() for path in paths if path.is_file()}


def compare_recordings(expected_directory, actual_directory, scenario_names, renames):
    comparison = Comparison(renames)
    for name in scenario_names:
        expected_files = list_files(expected_directory, name)
        actual_files = list_files(actual_directory, name)
        if not expected_files or not actual_files:
            comparison.hard_differences["scenario is missing from a recording"].append(name)
            continue
        for file_name in sorted(expected_files | actual_files):
            base_name = file_name.rpartition("/")[2]
            if file_name not in actual_files:
                comparison.hard_differences[f"missing file {base_name}"].append(file_name)
            elif file_name not in expected_files:
                comparison.hard_differences[f"unexpected file {base_name}"].append(file_name)
            else:
                comparison.compare_files(
                    expected_directory / file_name, actual_directory / file_name, file_name
                )
    return comparison
