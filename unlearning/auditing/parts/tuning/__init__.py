"""Fine-tuning for the persistence axis: temporary training runs, relearning and its controls."""
