"""The decoder forward pass and its layers."""
