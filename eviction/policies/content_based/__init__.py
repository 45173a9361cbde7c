"""Policies that score a row by its token, key, value or gradient."""
