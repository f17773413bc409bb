"""From a model to the training step that is measured."""

import time
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from zoo import distribute
from zoo.backend import autodiff, functions, state, structure
from zoo.backend.autodiff import Tensor
from zoo.backend.costs import bytes_of
from zoo.memory.step import TrainingStep
from zoo.recompute import adapters, samples
from zoo.recompute.turns import InTurns
from zoo.units import check_count

_EXAMPLES = 8  # distinct ones that are made up; larger batches repeat them


def trace_step(
    model: keras.Model,
    batch_size: int | None,
    *,
    input_shape: Any = None,
    sample: Any = None,
    targets: Any = None,
    optimizer: Any = None,
    loss: Any = None,
    xla: bool | None = None,
    update: bool = True,
    together: bool = False,
    any_length: bool = False,
) -> TrainingStep:
    """One forward and backward pass as a `tf.function`, with an update if an optimizer is compiled or given.

    The arguments are those of `profile`. With `batch_size=None`, the one trace serves every size. Without `update`,
    the step returns its gradients whatever the model is compiled with. A step that is taken `together` averages its
    gradients over Horovod's ranks, so all of them must take it. With `any_length`, the axis after the batch's is open.

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> step = trace_step(model, None)
    >>> [gradient.shape for gradient in step.run(step.batch(32))]
    [TensorShape([8, 2]), TensorShape([2])]
    """
    _check(model, batch_size)
    rows = min(batch_size or _EXAMPLES, _EXAMPLES)
    x = samples.inputs_for(model, rows, input_shape, sample)
    in_turns = isinstance(model, InTurns)
    own_step = update and not in_turns and optimizer is None and loss is None and _has_own_step(model)
    xla = bool(model.jit_compile if xla is None else xla)
    loss = None if in_turns else state.compiled_loss(model, loss)
    state.global_seed()

    with state.keeping_losses(model):
        y = None if targets is None else samples.as_arrays(targets, "targets")
        if loss is not None or not (model.built or own_step):
            symbols = keras.tree.map_structure(lambda a: keras.KerasTensor((batch_size, *a.shape[1:]), _dtype(a)), x)
            outputs = adapters.symbolic_result(model, (symbols,), {})
            if loss is not None and y is None:
                y = samples.targets_for(outputs, loss, rows)
        if own_step:
            optimizer, train = model.optimizer, model.train_step
        else:
            optimizer = _optimizer_for(model, optimizer) if update else None
            optimizer = distribute.DistributedOptimizer(optimizer) if together else optimizer
            train = _standard_step(model, optimizer, loss, xla)

        data = (x, y) if y is not None or not own_step else x
        examples = [rows for rows in keras.tree.flatten(data) if rows is not None]

        def flat_step(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            return train(keras.tree.map_structure(lambda rows: None if rows is None else next(remaining), data))

        start = time.perf_counter()
        opened = [batch_size, None] if any_length else [batch_size]
        specs = [tf.TensorSpec([*opened[: rows.ndim], *rows.shape[len(opened) :]], _dtype(rows)) for rows in examples]
        function = tf.function(flat_step, jit_compile=xla and not (in_turns or together)).get_concrete_function(*specs)
        seconds = time.perf_counter() - start

    # Weights that the step does not use take memory too. What `assign` returns shares its variable's handle.
    owned = [adapters.stored_value(variable) for variable in model.variables]
    variables = list({id(v.handle): v for v in (*reversed(function.variables), *owned)}.values())
    handles = {id(variable.handle) for variable in variables}
    others = [tensor for tensor in function.captured_inputs if id(tensor) not in handles]
    return TrainingStep(
        function,
        examples,
        variables,
        held_bytes=sum(map(bytes_of, [*variables, *others])),
        batch_size=batch_size,
        xla=xla,
        optimizer=None if optimizer is None else type(getattr(optimizer, "inner_optimizer", optimizer)).__name__,
        trace_seconds=seconds,
        resources=_resources(model) if any(tensor.dtype == tf.resource for tensor in others) else (),
    )


def arbitrary_loss(outputs: Any, added_losses: list[Tensor]) -> Tensor:
    """A fixed random projection of all outputs and added losses. A plain sum would not do: a softmax's is constant."""
    total = tf.zeros(())
    for index, y in enumerate(structure.split([outputs, added_losses])[1]):
        if autodiff.is_differentiable(y):
            y = y if y.dtype == tf.float64 else tf.cast(y, tf.float32)
            direction = tf.random.stateless_normal(tf.shape(y), (index, 1), dtype=y.dtype)
            # About unit length, at which gradients neither overflow nor vanish in float16.
            scale = tf.math.rsqrt(tf.cast(tf.maximum(tf.size(y, tf.int64), 1), y.dtype))
            total += tf.cast(tf.reduce_sum(y * direction) * scale, tf.float32)
    return total


def _standard_step(model: keras.Model, optimizer: keras.Optimizer | None, loss: Any, xla: bool) -> Callable[[Any], Any]:
    weights = model.trainable_weights
    if not weights:
        raise ValueError(f"{model.name!r} has no trainable weights, so it has no training step to measure.")
    if optimizer is not None:
        optimizer.build(weights)

    scale = tf.identity if optimizer is None else optimizer.scale_loss

    def in_one_pass(x: Any, y: Any) -> tuple[list[Tensor], Tensor]:
        with tf.GradientTape() as tape:
            outputs = model(x, training=True)
            if loss is None:
                total = arbitrary_loss(outputs, model.losses)
            else:
                terms = [loss(y, outputs), *model.losses]
                total = tf.add_n([tf.reduce_sum(tf.cast(term, tf.float32)) for term in terms])
            total = scale(total)
        return tape.gradient(total, weights), total

    def train(data: Any) -> Any:
        if isinstance(model, InTurns):  # what it does on the host takes none of the device's memory
            gradients, total = model.gradients(data[0], scale, xla, use_host=False)[0], None
        else:
            gradients, total = functions.compiled(in_one_pass, xla and distribute.is_distributed(optimizer))(*data)
        if optimizer is None:
            return gradients
        optimizer.apply(gradients, weights)
        return total

    return train


def _optimizer_for(model: keras.Model, given: Any) -> keras.Optimizer | None:
    optimizer = getattr(model, "optimizer", None) if given is None else keras.optimizers.get(given)
    if optimizer is None:
        return None
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if given is not None and model.dtype_policy.name == "mixed_float16" and not scaled:  # as `compile` would
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    return state.similar_optimizer(optimizer)


def _has_own_step(model: keras.Model) -> bool:
    names = ("train_step", "compute_loss")
    return model.compiled and any(getattr(type(model), name) is not getattr(keras.Model, name) for name in names)


def _check(model: Any, batch_size: int | None) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a keras.Model, not {type(model).__name__}.")
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if model.distribute_strategy.num_replicas_in_sync > 1:
        raise ValueError(
            f"{model.name!r} is spread over several replicas, and the meter reads one device. "
            "Measure a copy built outside the strategy, at the batch size of one replica."
        )
    for x in keras.tree.flatten(samples.declared_inputs(model)):
        if x is not None and x.shape[0] not in (None, batch_size):
            raise ValueError(
                f"The input {x.name!r} fixes the batch size at {x.shape[0]}. Build it without a batch size."
            )


def _dtype(array: Any) -> str:
    return tf.as_dtype(array.dtype).name


def _resources(model: keras.Model) -> list[Any]:
    found = tf.train.TrackableView(model).descendants()
    return [item for item in found if isinstance(item, tf.saved_model.experimental.TrackableResource)]
