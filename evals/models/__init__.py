"""Language models: encoding, packing, scoring and generation."""
