"""A language model with a fixed-size memory pool, and the retention study on it."""

import lazy_loader

# The public names stand in __init__.pyi, and are imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
