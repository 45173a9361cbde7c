"""The forgetting verdict: which tokens state a fact, and whether a model still states it."""
