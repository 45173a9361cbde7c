"""Statistical comparison of several runs."""
