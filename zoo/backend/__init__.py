"""Everything that needs TensorFlow itself rather than `keras.ops`, private names included."""

import keras

if keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"zoo needs Keras's TensorFlow backend, but Keras is using {keras.backend.backend()!r}. "
        "Set KERAS_BACKEND=tensorflow before importing keras."
    )
