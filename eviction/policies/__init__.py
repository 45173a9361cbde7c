"""The built-in eviction policies. `registry` maps their names to classes."""
