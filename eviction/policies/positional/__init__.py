"""Policies that score a row by its position or write index, not by its content."""
