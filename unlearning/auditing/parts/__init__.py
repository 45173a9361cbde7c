"""The parts of an audit, one per module. Each returns checks and supporting tables."""
