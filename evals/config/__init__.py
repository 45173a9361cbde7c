"""Settings and the plug-in registry."""
