"""One file for each architecture, and the registry."""
