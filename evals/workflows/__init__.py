"""The `compare` and `list` commands, and the mechanism interface."""
