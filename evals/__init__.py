"""Evaluation code shared by both mechanisms: facts, scoring, statistics, records and reports."""

import lazy_loader

# __init__.pyi declares the public names. Each is imported on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
