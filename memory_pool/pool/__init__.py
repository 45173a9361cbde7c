"""`MemoryModel`, pool state, policy signals and serialisation."""
