"""Statistics of eviction decisions."""
