"""Entry points of `evict` and of pool retraining."""
