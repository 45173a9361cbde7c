"""The deployment audit: forgetting, compression, extraction and persistence of an edit."""
