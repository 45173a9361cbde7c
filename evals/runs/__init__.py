"""Run records, their identity and their storage."""
