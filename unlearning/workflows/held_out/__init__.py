"""Held-out paraphrases and neighbours, which the original model generates for a run without any."""
