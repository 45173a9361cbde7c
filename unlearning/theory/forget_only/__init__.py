"""Learners, deletion gaps and memorisation bounds of forget-only unlearning."""
