"""Inputs of an edit: documents and the targets of previous edits."""
