"""Eviction policies and the row metadata of a memory pool. Requires no language model."""

import lazy_loader

# The public names are declared in __init__.pyi and imported on first access.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
