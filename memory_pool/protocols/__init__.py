"""Input planning: the passages and probes of each pool."""
