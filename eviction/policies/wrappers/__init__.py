"""Policies that combine or perturb the scores of other policies."""
