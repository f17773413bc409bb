"""Finding the early layers that can run in tiles, and making one node of them."""
