"""Structural rules that import-linter does not check."""

import ast
from collections import Counter
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[1]
PACKAGES = ("evals", "eviction", "memory_pool", "unlearning")
MAX_MODULES_PER_DIRECTORY = 12


def list_modules(*directories):
    return [path for name in directories for path in (PROJECT_ROOT / name).rglob("*.py")]


def test_directories_are_within_the_module_limit():
    module_counts = Counter(path.parent for path in list_modules(*PACKAGES, "benchmarks", "tests"))
    directory, module_count = module_counts.most_common(1)[0]
    assert module_count <= MAX_MODULES_PER_DIRECTORY, directory


def test_public_type_names_are_unique():
    name_counts = Counter()
    for path in list_modules(*PACKAGES):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef):
                name_counts[node.name] += 1
            elif isinstance(node, ast.TypeAlias):
                name_counts[node.name.id] += 1
    duplicates = [name for name, count in name_counts.items() if count > 1 and name[0] != "_"]
    assert name_counts and not duplicates
