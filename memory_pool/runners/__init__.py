"""Execution of the retention, stream and purge protocols."""
