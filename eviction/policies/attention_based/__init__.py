"""Policies that score a row by the attention that it receives."""
