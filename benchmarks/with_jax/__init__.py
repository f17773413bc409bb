"""What runs where JAX is, and never imports TensorFlow. A bundle carries a copy of this folder."""
