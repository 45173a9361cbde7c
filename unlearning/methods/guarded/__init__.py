"""`qrou-guarded`: its generated dataset, losses, validation and training schedule."""
