"""The part of the drawn cases that is written for the backend in use."""

import keras

if keras.backend.backend() == "jax":
    from tests.differential import on_jax as backend
else:
    from tests.differential import on_tensorflow as backend

__all__ = ["backend"]
