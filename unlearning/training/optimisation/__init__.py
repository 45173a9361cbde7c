"""Gradient computation, accumulation and combination."""
