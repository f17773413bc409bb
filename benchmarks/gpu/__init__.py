"""The TensorFlow side of the GPU benchmarks: the steps, and their export for `benchmarks.with_jax`."""
