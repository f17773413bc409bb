"""`zoo train images`."""
