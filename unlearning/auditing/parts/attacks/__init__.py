"""The attacks of the extraction axis."""
