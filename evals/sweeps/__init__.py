"""Sweeps: grids of runs, executed locally or on a Ray cluster and pooled over seeds."""
