"""A finished graph, as the engine needs it to run some of it in slices of the batch."""
