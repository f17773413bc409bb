"""The tests of behaviour run on both backends. Those marked `tensorflow` use its own API, and are left out on JAX."""

import keras

ON_JAX = keras.backend.backend() == "jax"
CARD = "T4" if ON_JAX else None  # for a budget, which on JAX is estimated for a GPU

if ON_JAX:
    tf = None
else:
    import tensorflow as tf  # noqa: F401
