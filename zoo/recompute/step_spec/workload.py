"""The memory of a training step besides the model's activations, which is what a budget leaves for those."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import keras

from zoo.backend import costs, keras_private, keras_training, tiler, tracing
from zoo.recompute.engine import row_tiles
from zoo.recompute.engine.multi_pass import MultiPassModel
from zoo.recompute.step_spec import samples
from zoo.recompute.step_spec.budget import Budget, BudgetError, Workload

# A budget must be this much above the predicted peak. Identical runs of a graph differ by about 6%.
MARGIN = 1.1
_LEAST_MARGIN = 4 * 2**20  # in a small step, the allocator's rounding and a tensor or two are more than a tenth
_METRIC_COPIES = 3  # of the outputs: a metric keeps them alive beside the loss's gradient, and makes its own
_UPDATE_COPIES = 3  # of a weight, while an optimizer with state updates it; one without makes a single copy


def resolved(budget: Budget, model: keras.Model) -> Budget:
    """The budget with its workload, and without the objects from which that was read."""
    if budget.workload is not None:
        return budget
    inputs = keras.tree.map_structure(
        lambda x: keras.KerasTensor(
            (budget.batch_size, *x.shape[1:]), "string" if x.dtype.kind in "OSU" else x.dtype.name
        ),
        samples.inputs_for(model, 1, budget.input_shape, budget.sample),
    )
    loss, outputs = None, []
    if keras_private.has_call(model):  # otherwise the trace of its train_step has the loss in it
        loss = None if isinstance(model, MultiPassModel) else keras_training.compiled_loss(model, budget.loss)
        with keras_private.keeping_losses(model):
            outputs = keras_private.symbolic_result(model, (inputs,), {})
    optimizer = keras.optimizers.get(budget.optimizer or getattr(model, "optimizer", None) or "adam")
    xla = bool(model.jit_compile if budget.xla is None else budget.xla)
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


@dataclasses.dataclass(frozen=True)
class StepMemory:
    """Converts between the peak of a backward pass and that of the whole step."""

    budget: Budget
    workload: Workload
    fixed: float  # weights, optimizer state and the batch
    update: float  # all gradients, and the optimizer's temporaries

    @classmethod
    def of(cls, budget: Budget, model: keras.Model) -> "StepMemory":
        workload = budget.workload
        assert workload is not None
        trainable = [_bytes([weight]) for weight in model.trainable_weights]
        batch = _bytes(keras.tree.flatten(workload.inputs)) + workload.target_bytes
        fixed = _bytes(model.variables) + workload.optimizer_copies * sum(trainable) + batch
        copies = _UPDATE_COPIES if workload.optimizer_copies else 1
        return cls(budget, workload, fixed, sum(trainable) + copies * max(trainable, default=0))

    def peak(self, working: float) -> int:
        return math.ceil(self.fixed + max(working, self.update))

    def fits(self, working: float) -> bool:
        return _with_margin(self.peak(working)) <= self.budget.memory

    def refusal(self, least_working: float) -> BudgetError:
        return BudgetError(self.budget, _with_margin(self.peak(least_working)), self.fixed)


def _with_margin(peak: float) -> float:
    return peak + max((MARGIN - 1) * peak, min(_LEAST_MARGIN, peak / 3))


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
            lambda y: keras.KerasTensor((batch_size, *y.shape[1:]), y.dtype.name), examples
        )
        ops: list[tracing.Op] = []
        with tracing.scratch_graph(), tracing.watch(ops.append):
            parts = keras_training.parts_of_loss(loss, outputs)
            pairs = zip(keras.tree.flatten_with_path(outputs), keras.tree.flatten(targets), strict=True)
            for (path, output), target in pairs:
                if tuple(path) in parts:
                    parts[tuple(path)](*(tracing.placeholder(y.shape, y.dtype) for y in (target, output)))
    except ValueError:  # its targets are of a kind that cannot be made up
        return size, 2 * size
    usage = costs.usage(ops)
    return _bytes(keras.tree.flatten(targets)), usage.kept() + max(usage.made.values(), default=0)


def _is_rowwise(loss: Any, metrics: Any, outputs: Any) -> bool:
    """Traces the loss and the metrics on logits that a projection makes, to see whether they need those whole."""
    if loss is None or not isinstance(outputs, keras.KerasTensor) or (outputs.shape[-1] or 0) < tiler.LEAST_VOCABULARY:
        return False
    try:
        example = samples.targets_for(outputs, loss, 1)
    except ValueError:
        return False
    *rows, columns = costs.nominal(outputs.shape)
    targets = keras.KerasTensor((rows[0], *example.shape[1:]), example.dtype.name)
    if metrics is not None:
        metrics.build(targets, outputs)
    with tracing.scratch_graph(), row_tiles.attention() as found:
        y, hidden, kernel = map(
            tracing.placeholder, (targets.shape, (*rows, 1), (1, columns)), (targets.dtype, *[outputs.dtype] * 2)
        )
        logits = keras.ops.matmul(hidden, kernel)
        if found is None or not found.add_logits(logits):
            return False
        for part in keras_training.parts_of_loss(loss, outputs).values():
            part(y, logits)
        if metrics is not None:
            metrics.update_state(y, logits)
        return tracing.Symbol.of(logits).number in found.tile_bytes()


def _bytes(tensors: Iterable[Any]) -> float:
    return sum(costs.bytes_of(tensor) for tensor in tensors if tensor is not None)
