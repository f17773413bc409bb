"""The functions that take a user's model and a policy."""
