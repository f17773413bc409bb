"""The memory of a training step besides the model's activations, which is what a budget leaves for those."""

from collections.abc import Iterable
from typing import Any

import keras

from zoo.backend import bytes_of, devices, keras_private, keras_training, row_sizes, segments, tracing
from zoo.engine import dry_run, row_tiles
from zoo.engine.multi_pass import MultiPassModel
from zoo.plan.policies import Memory
from zoo.plan.trace import nominal
from zoo.plan.usage import usage
from zoo.step import samples
from zoo.step.budget import Budget, Workload

_METRIC_COPIES = 3  # of the outputs: a metric keeps them alive beside the loss's gradient, and makes its own
_UPDATE_COPIES = 3  # of a weight, while an optimizer with state updates it; one without makes a single copy


def resolved(budget: Budget, model: keras.Model) -> Budget:
    """The budget with its workload, and without the objects from which that was read."""
    if budget.workload is not None:
        return budget
    inputs = samples.symbols_for(samples.inputs_for(model, 1, budget.input_shape, budget.sample), budget.batch_size)
    loss, outputs = None, []
    if keras_private.has_call(model):  # otherwise the trace of its train_step has the loss in it
        loss = None if isinstance(model, MultiPassModel) else keras_training.compiled_loss(model, budget.loss)
        with keras_private.keeping_losses(model):
            outputs = keras_private.symbolic_result(model, (inputs,), {})
    optimizer = keras.optimizers.get(budget.optimizer or getattr(model, "optimizer", None) or "adam")
    xla = devices.compiles(bool(model.jit_compile if budget.xla is None else budget.xla))
    copies = _copies(optimizer, model.trainable_weights) + (budget.accumulate > 1)
    target_bytes, loss_bytes = _loss_memory(loss, outputs, budget.batch_size)
    if budget.metrics or keras_training.compiled_metrics(model) is not None:
        loss_bytes = max(loss_bytes, _METRIC_COPIES * _bytes(keras.tree.flatten(outputs)))
    if budget.sample_weight is not None:
        weights = keras.tree.flatten(samples.as_arrays(budget.sample_weight, "sample_weight"))
        target_bytes += budget.batch_size * sum(rows[0].nbytes for rows in weights)
    rowwise = not budget.metrics and _is_rowwise(loss, keras_training.compiled_metrics(model), outputs)
    workload = Workload(inputs, copies, target_bytes, loss_bytes, xla, loss_is_rowwise=rowwise)
    return Budget(budget.memory, budget.batch_size, workload=workload)


def memory_of(budget: Budget, model: keras.Model) -> Memory:
    """A resolved budget as the planner takes it."""
    workload = budget.workload
    assert workload is not None
    trainable = [_bytes([weight]) for weight in model.trainable_weights]
    copies, fixed = _UPDATE_COPIES if workload.optimizer_copies else 1, sum(fixed_parts(budget, model).values())
    return Memory(budget.memory, fixed, sum(trainable) + copies * max(trainable, default=0), workload.loss_bytes)


def fixed_parts(budget: Budget, model: keras.Model) -> dict[str, float]:
    """The bytes that a step holds under any plan, by what they are for."""
    workload = budget.workload
    assert workload is not None
    return {
        "the weights": _bytes(model.variables),
        "the optimizer's state": workload.optimizer_copies * _bytes(model.trainable_weights),
        "the batch itself": _bytes(keras.tree.flatten(workload.inputs)) + workload.target_bytes,
    }


def _copies(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> float:
    """How many copies of the weights the optimizer's state amounts to. It may treat each of them differently."""
    weights = weights or [keras.Variable(keras.ops.zeros((64, 64)), name="kernel")]  # the model is not built yet
    return _bytes(keras_training.state_for(optimizer, weights)) / _bytes(weights)


def _loss_memory(loss: Any, outputs: Any, batch_size: int) -> tuple[float, float]:
    """The bytes of the targets, and those that the loss keeps or makes for its gradient."""
    size = _bytes(keras.tree.flatten(outputs))
    if loss is None:  # as for a mean squared error
        return size, 2 * size
    try:
        examples = samples.targets_for(outputs, loss, 1)
        targets = keras.tree.map_structure(
            lambda y, output: keras.KerasTensor((output.shape[0] or batch_size, *y.shape[1:]), y.dtype.name),
            examples,
            outputs,
        )
        parts, operations = keras_training.parts_of_loss(loss, outputs), []
        for (path, output), target in zip(
            keras.tree.flatten_with_path(outputs), keras.tree.flatten(targets), strict=True
        ):
            if tuple(path) in parts:
                operations += dry_run.operations_of(parts[tuple(path)], target, output)
    except ValueError:  # its targets are of a kind that cannot be made up
        return size, 2 * size
    found = usage(operations)
    return _bytes(keras.tree.flatten(targets)), found.kept() + max(found.made.values(), default=0)


def _is_rowwise(loss: Any, metrics: Any, outputs: Any) -> bool:
    """Traces the loss and the metrics on logits that a projection makes, to see whether they need those whole."""
    if loss is None or not isinstance(outputs, keras.KerasTensor):
        return False
    if (outputs.shape[-1] or 0) < row_sizes.LEAST_VOCABULARY:
        return False
    try:
        example = samples.targets_for(outputs, loss, 1)
    except ValueError:
        return False
    *rows, columns = nominal(outputs.shape)
    targets = keras.KerasTensor((rows[0], *example.shape[1:]), example.dtype.name)
    if metrics is not None:
        metrics.build(targets, outputs)

    def use(y: Any, logits: Any) -> list[Any]:
        if metrics is not None:
            metrics.update_state(y, logits)
        return [part(y, logits) for part in keras_training.parts_of_loss(loss, outputs).values()]

    def stays_in_tiles(tensors: list[Any]) -> bool:
        with row_tiles.finding(is_dry=True) as found:
            if found is None:
                return False
            logits = segments.record(lambda _: keras.ops.matmul(*tensors[1:]), lambda *_: ())
            found.on_logits([logits], lambda: use(tensors[0], logits))
            return found.is_in_tiles(logits)

    factors = [keras.KerasTensor(shape, outputs.dtype) for shape in ((*rows, 1), (1, columns))]
    return tracing.dry_run(stays_in_tiles, [targets, *factors])


def _bytes(tensors: Iterable[Any]) -> float:
    return sum(bytes_of(tensor) for tensor in tensors if tensor is not None)
