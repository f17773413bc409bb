"""`zoo tables`: what fits in a given memory, and at what cost in time."""
