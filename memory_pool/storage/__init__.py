"""Storage of row tensors."""
