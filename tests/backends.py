"""The tests of behaviour run on both backends. Those marked `tensorflow` use its own API, and are left out on JAX."""

import keras

ON_JAX = keras.backend.backend() == "jax"

if ON_JAX:
    tf = None
else:
    import tensorflow as tf  # noqa: F401
