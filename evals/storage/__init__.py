"""File access: atomic writes, digests, journals and text files."""
