"""Image files and data sets, and batches of them."""
