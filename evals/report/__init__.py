"""Rendering of runs as terminal text, tables, plots and a self-contained HTML page."""
