"""The training loop, the trainable model and loss terms."""
