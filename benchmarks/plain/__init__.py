"""Unoptimised reimplementations of the peer projects: speed baselines and test oracles.

Each omits the overhead that is not inherent in the peer's approach.
"""
