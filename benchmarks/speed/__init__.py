"""Speed benchmark workloads, each with an optimised and a baseline implementation."""
