"""Scripts that measure the figures in docs/results.md. They are not installed."""
