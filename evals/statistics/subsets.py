"""Deterministic subsets."""

from collections.abc import Sequence


def select_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`, starting with the first."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]
