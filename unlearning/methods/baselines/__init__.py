"""Published baseline methods."""
