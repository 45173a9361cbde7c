"""The fact table that both mechanisms use, and its readers."""

from evals.facts.readers import load_facts, load_table, read_table, write_table
from evals.facts.table import ROLES, SPLITS, Fact, FactSet, Passage

__all__ = [
    "ROLES",
    "SPLITS",
    "Fact",
    "FactSet",
    "Passage",
    "load_facts",
    "load_table",
    "read_table",
    "write_table",
]
