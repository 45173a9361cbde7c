"""Measurements that are derived from the items of a run."""
