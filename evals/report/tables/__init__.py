"""The table model, its exports and the tables of a report."""
