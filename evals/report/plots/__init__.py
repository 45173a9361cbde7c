"""The Matplotlib figures of a report, and their encoding as images."""
