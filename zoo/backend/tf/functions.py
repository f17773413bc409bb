"""Parts of a traced step that run elsewhere: in XLA, or in Python on the host."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from zoo.backend.tf.autodiff import Tensor, is_tracing

# AutoGraph rewrites whatever a traced function calls. That is slow, and it warns of Python that it does not know.
unconverted = tf.autograph.experimental.do_not_convert


def compiled(fn: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """`fn` as one XLA computation inside the graph that is being traced. Eagerly it would compile on each call."""
    return tf.function(lambda *args: fn(*args), jit_compile=True, autograph=False) if xla and is_tracing() else fn


def on_host(fn: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
    """`fn(x)`, which has the shape and type of `x`."""
    return tf.ensure_shape(tf.numpy_function(fn, [x], x.dtype), x.shape)
