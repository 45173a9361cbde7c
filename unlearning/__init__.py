"""Unlearning by weight editing: teaching, the training loop, the methods and the audit."""

import lazy_loader

# The public names are declared in __init__.pyi and imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
