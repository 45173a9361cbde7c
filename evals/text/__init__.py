"""Answer matching in generated text."""
