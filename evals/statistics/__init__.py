"""Curves, confidence intervals and hypothesis tests."""
