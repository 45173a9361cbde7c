"""Selection of the weights that an edit may change."""
