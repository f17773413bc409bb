"""Scripts that run the references in PyTorch, and `with_torch`, which starts them."""
