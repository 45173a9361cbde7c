"""Metrics of an edit: per-fact outcomes and model health."""
