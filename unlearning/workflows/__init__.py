"""Entry points of `unlearn` and `teach`."""
