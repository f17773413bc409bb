"""Traced functions: making them, compiling them with XLA, and saving them for another process."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from zoo.backend.interface import Tensor
from zoo.backend.tf.autodiff import is_tracing

NAME, VERSION = "TensorFlow", tf.__version__
HAVE_PLANS = False  # see `planned_bytes`
# AutoGraph rewrites whatever a traced function calls. That is slow, and it warns of Python that it does not know.
unconverted = tf.autograph.experimental.do_not_convert


def trace(
    fn: Callable[..., Any],
    inputs: Sequence[keras.KerasTensor],
    xla: bool,
    variables: Sequence[keras.Variable] = (),
    card: str | None = None,
) -> Any:
    """Without AutoGraph, as `fit` traces its step. It finds the variables by itself."""
    specs = (tf.TensorSpec(x.shape, x.dtype) for x in inputs)
    return tf.function(fn, jit_compile=xla, autograph=False).get_concrete_function(*specs)


def planned_bytes(program: Any, inputs: Sequence[keras.KerasTensor]) -> int | None:
    """None, since a graph allocates as it runs."""
    return None


def multiplications(program: Any, inputs: Sequence[keras.KerasTensor]) -> float | None:
    return None


def compiled(fn: Callable[..., Any], xla: bool) -> Callable[..., Any]:
    """`fn` as one XLA computation inside the graph that is being traced. Eagerly it would compile on each call."""
    return tf.function(lambda *args: fn(*args), jit_compile=True, autograph=False) if xla and is_tracing() else fn


def on_host(fn: Callable[[np.ndarray], np.ndarray], x: Tensor) -> Tensor:
    """`fn(x)`, which has the shape and type of `x`."""
    return tf.ensure_shape(tf.numpy_function(fn, [x], x.dtype), x.shape)


def held_by(program: Any, also: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """The variables that it uses, with those in `also`; and the other tensors that it has captured."""
    by_handle = {id(v.handle): v for v in (*reversed(program.variables), *also)}  # what `assign` returns shares one
    return list(by_handle.values()), [tensor for tensor in program.captured_inputs if id(tensor) not in by_handle]


def resources(model: keras.Model, captured: Sequence[Any]) -> list[Any]:
    """The model's lookup tables and their like, if a program has captured any."""
    found = tf.train.TrackableView(model).descendants() if any(x.dtype == tf.resource for x in captured) else ()
    return [item for item in found if isinstance(item, tf.saved_model.experimental.TrackableResource)]


def calls_python(program: Any) -> bool:
    graph = program.graph.as_graph_def()
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return any(node.op in ("PyFunc", "PyFuncStateless", "EagerPyFunc") for node in nodes)


def save(folder: Path, program: Any, examples: Sequence[np.ndarray], variables: Any, resources: Any) -> None:
    """Write a SavedModel, which holds operations and values but no Python."""
    root = tf.Module()
    root.program, root.state, root.resources = program, list(variables), list(resources)
    # The gradients are in the graph already. Saving would trace each definition of one again.
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, str(folder), signatures={}, options=options)
    for index, rows in enumerate(examples):
        (folder / f"{index}.tensor").write_bytes(tf.io.serialize_tensor(rows).numpy())


def load(folder: Path) -> tuple[Any, list[np.ndarray], list[Any], list[Any]]:
    """What `save` was given."""
    root = tf.saved_model.load(str(folder))
    inputs = enumerate(root.program.structured_input_signature[0])
    examples = [tf.io.parse_tensor((folder / f"{index}.tensor").read_bytes(), x.dtype).numpy() for index, x in inputs]
    return root.program, examples, list(root.state), [root]


def threads() -> tuple[int, int]:
    """How many run separate operations, and how many share one."""
    threading = tf.config.threading
    return threading.get_inter_op_parallelism_threads(), threading.get_intra_op_parallelism_threads()


def use_cpu(inter_op: int, intra_op: int) -> None:
    """Hide the GPUs, and take these numbers of `threads`. Call it before the first operation."""
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_inter_op_parallelism_threads(inter_op)
    tf.config.threading.set_intra_op_parallelism_threads(intra_op)
