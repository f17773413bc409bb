"""From a model to the training step that is measured."""

import dataclasses
import time
from typing import Any

import keras

from zoo.backend import (
    Tensor,
    bytes_of,
    devices,
    keras_private,
    keras_training,
    programs,
    replicas,
    state,
    steps,
    tensors,
)
from zoo.engine.multi_pass import MultiPassModel
from zoo.memory.step import TracedStep
from zoo.step import samples
from zoo.step.spec import StepSpec
from zoo.training_step import TrainingStep
from zoo.units import check_count
from zoo.views.model import plain_class

_EXAMPLES = 8  # distinct ones that are made up; larger batches repeat them


def trace_step(
    model: keras.Model,
    batch_size: int | None,
    spec: StepSpec | None = None,
    *,
    update: bool = True,
    together: bool = False,
    any_length: bool = False,
    **fields: Any,
) -> TracedStep:
    """One forward and backward pass, traced, with an update if an optimizer is compiled or given.

    The step is described by `spec`, or by the keywords of `profile`. For a compiled model it is the model's own
    `train_step`, which `fit` takes, with an optimizer that stands in for the model's.

    Args:
        batch_size: With None, the one trace serves every size.
        update: Without it, the step returns its gradients, whatever the model is compiled with.
        together: Average the gradients over Horovod's ranks, all of which must then take the step.
        any_length: Leave the axis after the batch's open too.

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> step = trace_step(model, None)
    >>> [tuple(gradient.shape) for gradient in step.run(step.batch(32))]
    [(8, 2), (2,)]
    """
    _check(model, batch_size)
    spec, rows = dataclasses.replace(spec or StepSpec(), **fields), min(batch_size or _EXAMPLES, _EXAMPLES)
    x = samples.inputs_for(model, rows, spec.input_shape, spec.sample)
    is_whole, multi_pass = samples.is_whole(x, batch_size), isinstance(model, MultiPassModel)
    as_fit = update and model.compiled and spec.is_like_fit and not (multi_pass or together)
    if spec.sample_weight is not None and not as_fit:
        raise ValueError(f"sample_weight= goes to the step of `fit`, so compile {model.name!r} first.")
    xla = devices.compiles(bool(model.jit_compile if spec.xla is None else spec.xla))
    card = None if spec.card is None else devices.card_named(spec.card)
    loss = None if multi_pass else keras_training.compiled_loss(model, spec.loss)
    keras_private.global_seed()

    def symbol(rows: Any) -> keras.KerasTensor:
        opened = [len(rows) if is_whole else batch_size, *[None] * any_length]
        return keras.KerasTensor([*opened[: rows.ndim], *rows.shape[len(opened) :]], tensors.dtype_of(rows))

    with keras_private.keeping_losses(model):
        y = None if spec.targets is None else samples.as_arrays(spec.targets, "targets")
        weight = None if spec.sample_weight is None else samples.as_arrays(spec.sample_weight, "sample_weight")
        if keras_private.has_call(model) and (loss is not None or not model.built):
            outputs = keras_private.symbolic_result(model, (samples.symbols_for(x, batch_size),), {})
            if loss is not None and y is None:
                y = samples.targets_for(outputs, loss, None if is_whole else rows)
        optimizer = _optimizer_for(model, spec.optimizer) if update else None
        as_fit = as_fit and (_has_own_step(model) or not (loss is None or optimizer is None))
        compiled_metrics = keras_training.compiled_metrics(model)
        if as_fit and optimizer is not None and not _has_own_step(model):  # or the step would be traced twice
            optimizer.build(model.trainable_weights)
        if not as_fit:  # work on the host is left out, since it takes none of the device's memory
            spec = dataclasses.replace(spec, optimizer=optimizer, loss=loss, xla=xla)
            step = TrainingStep(model, spec, distributed=together, use_host=False)
        data = (x if spec.raw_batch is None else spec.raw_batch(rows), y, weight)
        examples = [rows for rows in keras.tree.flatten(data) if rows is not None]

        def flat_step(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            x, y, weight = keras.tree.map_structure(lambda rows: None if rows is None else next(remaining), data)
            if as_fit:
                with keras_training.compiled_with(model, optimizer, loss, compiled_metrics):
                    return steps.take(model, keras.utils.pack_x_y_sample_weight(x, y, weight))
            if optimizer is None:
                return step.gradients(x, y)[0]
            metrics = step.on_batch(x, y)
            step.on_totals()
            return metrics

        variables = [*model.variables]
        if as_fit:
            with keras_training.compiled_with(model, optimizer, loss, compiled_metrics):
                symbols = keras.tree.map_structure(lambda rows: None if rows is None else symbol(rows), data)
                steps.build(model, keras.utils.pack_x_y_sample_weight(*symbols))
                variables += model.metrics_variables
        variables += keras_training.state_of(optimizer) if optimizer else []
        start, whole = time.perf_counter(), xla if as_fit else step.compiles_whole
        function = programs.trace(flat_step, list(map(symbol, examples)), whole, variables, card)
        seconds = time.perf_counter() - start

    # Weights that the step does not use take memory too.
    variables, captured = programs.held_by(function, [*map(state.variable_of, model.variables)])
    return TracedStep(
        function,
        examples,
        variables,
        programs.resources(model, captured),
        held_bytes=sum(map(bytes_of, [*variables, *captured])),
        batch_size=batch_size,
        xla=xla,
        optimizer=None if optimizer is None else type(getattr(optimizer, "inner_optimizer", optimizer)).__name__,
        trace_seconds=seconds,
        card=card,
        is_whole=is_whole,
    )


def _optimizer_for(model: keras.Model, given: Any) -> keras.Optimizer | None:
    optimizer = getattr(model, "optimizer", None) if given is None else keras.optimizers.get(given)
    if optimizer is None:
        return None
    scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if given is not None and model.dtype_policy.name == "mixed_float16" and not scaled:  # as `compile` would
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
    return keras_training.similar_optimizer(optimizer)


def _has_own_step(model: keras.Model) -> bool:
    names = ("train_step", "compute_loss")
    return any(getattr(plain_class(model), name) is not getattr(keras.Model, name) for name in names)


def _check(model: Any, batch_size: int | None) -> None:
    if not isinstance(model, keras.Model):
        raise TypeError(f"Expected a keras.Model, not {type(model).__name__}.")
    if batch_size is not None:
        check_count("batch_size", batch_size)
    if replicas.is_spread(model):
        raise ValueError(
            f"{model.name!r} is spread over several replicas, and the meter reads one device. "
            "Measure a copy built outside the strategy or the distribution, at the batch size of one replica."
        )
    for x in keras.tree.flatten(samples.declared_inputs(model)):
        if x is not None and x.shape[0] not in (None, batch_size):
            raise ValueError(
                f"The input {x.name!r} fixes the batch size at {x.shape[0]}. Build it without a batch size."
            )
