"""`zoo train cyclegan`."""
