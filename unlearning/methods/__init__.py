"""Unlearning methods and their interfaces. `registry` maps their names to classes."""
