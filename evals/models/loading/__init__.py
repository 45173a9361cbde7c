"""Checkpoint loading, quantisation and device placement."""
