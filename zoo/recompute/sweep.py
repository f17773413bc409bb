"""The one place where recomputation defines a gradient (Chen et al. 2016, arXiv:1604.06174).

Forward, a sweep runs its steps out of the tape's sight and keeps only what passes between them. Backward, it walks
them in reverse: replay a step under a tape of its own, pull the gradient through it, and let its activations go.

The replay is made of ordinary operations on tensors that outer tapes know, so gradients of gradients work, and a
step may contain sweeps of its own.
"""

import contextlib
import contextvars
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import keras

from zoo.backend import autodiff, order, stragglers, structure
from zoo.backend.autodiff import Gradients, Tensor
from zoo.recompute import adapters
from zoo.recompute.pure import Record, Step, Tensors, in_first_run

# For one step: the inputs that need not be kept, and how to rebuild each from the step's outputs.
Restore = Mapping[Any, Callable[[Tensors], Tensor]]

_enabled = contextvars.ContextVar("recomputation", default=True)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Run everything plainly, whatever its policy."""
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


def is_enabled() -> bool:
    return _enabled.get() and not adapters.in_symbolic_scope()


def is_wanted() -> bool:
    """Whether a gradient may be taken of what runs now. If not, as in `predict`, a sweep is a plain loop."""
    if not is_enabled() or in_first_run():
        return False
    # A traced function can be differentiated later, from outside.
    training = adapters.Ambience.current().arguments.get("training")
    return autodiff.tape_is_open() or (autodiff.is_tracing() and training is True)


def sweep(steps: Sequence[Step], x: Tensors, restore: Sequence[Restore] | None = None) -> Tensors:
    """Run `steps` one after the other on `x`, and recompute each of them in the backward pass."""
    if not is_wanted():
        for step in steps:
            x = step.fn(x)
        return x

    restore = restore or [{}] * len(steps)
    input_keys = _differentiable(x)
    sources = [x[key] for key in input_keys]
    stages: list[_Stage] = []
    for step, rebuild in zip(steps, restore, strict=True):
        outputs, record = step.run(x)
        stages.append(_Stage(record, x, rebuild))
        x = outputs

    output_keys = _differentiable(x)
    losses = [(owner or stage.record.step.layers[0], loss) for stage in stages for owner, loss in stage.record.losses]
    if not output_keys and not losses:
        return x
    last: Tensors = {}  # the outputs, if the last step's inputs are rebuilt from them

    def backward(upstream: Gradients) -> Gradients:
        gradients = dict(zip(output_keys, upstream, strict=False))
        of_losses = upstream[len(output_keys) :]
        after = last
        of_parameters: Gradients = []
        for stage in reversed(stages):
            own = [of_losses.pop() for _ in stage.record.losses][::-1]
            after, gradients, new = stage.pull_back(after, gradients, own)
            of_parameters[:0] = new
        return [*(gradients.get(key) for key in input_keys), *of_parameters]

    parameters = [parameter for stage in stages for parameter in stage.parameters]
    results = [*(x[key] for key in output_keys), *(loss for _, loss in losses)]
    results = autodiff.attach(results, [*sources, *parameters], backward)
    x = {**x, **dict(zip(output_keys, results, strict=False))}
    for (owner, _), loss in zip(losses, results[len(output_keys) :], strict=True):
        owner.add_loss(loss)
    if restore[-1]:
        last.update(x)
    return x


def _differentiable(tensors: Tensors) -> list[Hashable]:
    return [key for key, x in tensors.items() if autodiff.is_differentiable(x)]


class _Stage:
    """One step of a sweep, between its two passes."""

    def __init__(self, record: Record, inputs: Tensors, rebuild: Restore) -> None:
        self.record, self.rebuild = record, rebuild
        self.keys = list(inputs)
        self.kept = {key: x for key, x in inputs.items() if key not in rebuild}
        self.parameters = [*(record.reads[i][1] for i in record.trainable), *record.captured]

    def pull_back(
        self, outputs: Tensors, upstream: Tensors, of_losses: Gradients
    ) -> tuple[Tensors, Tensors, Gradients]:
        """The step's inputs, their gradients, and the gradients of its parameters."""
        given = [*(upstream.get(key) for key in self.record.output_keys), *of_losses]
        outputs = outputs if self.rebuild else {}
        # Nothing of the replay may start before its gradient arrives, so all that it starts from waits for that.
        firm, sources = self.record.step.firm, [*self.kept.values(), *outputs.values()]
        after = [*given, *stragglers.take()]
        held = iter(order.barrier([*sources, *(x for _, x in self.record.reads)], after, firm))
        kept, outputs = ({key: next(held) for key in group} for group in (self.kept, outputs))
        reads = list(held)
        inputs = {key: self.rebuild[key](outputs) if key in self.rebuild else kept[key] for key in self.keys}
        del kept, outputs, held, sources

        def replay() -> list[Tensor]:
            values = [stragglers.followed(x) if i in self.record.trainable else x for i, x in enumerate(reads)]
            return self.record.replay(inputs, values)

        keys = _differentiable(inputs)
        sources = [*(inputs[key] for key in keys), *(reads[i] for i in self.record.trainable), *self.record.captured]
        with stragglers.collected():
            gradients = autodiff.vjp(replay, sources, given)
        of_inputs = {key: g for key, g in zip(keys, gradients, strict=False) if g is not None}
        of_parameters = gradients[len(keys) :]
        # The next replay waits for these weight gradients, which hold this one's activations. Only the inputs'
        # gradients go through the barrier, so that they are still pruned if nobody needs them.
        of_inputs = dict(zip(of_inputs, order.barrier(list(of_inputs.values()), of_parameters, firm), strict=True))
        return inputs, of_inputs, of_parameters


def recomputed(
    fn: Callable[[Any], Any], value: Any, layers: Sequence[keras.Layer], name: str, firm: bool = False
) -> Any:
    """`fn(value)` as a sweep of one step. Both may be nested, hold more than tensors, and carry Keras masks."""
    if not is_wanted():
        return fn(value)
    skeleton, inputs = _flatten(value)
    result_skeletons = []

    def flat_fn(tensors: Tensors) -> Tensors:
        result_skeleton, outputs = _flatten(fn(_unflatten(skeleton, tensors)))
        result_skeletons.append(result_skeleton)
        return outputs

    outputs = sweep([Step(flat_fn, layers, name, firm)], inputs)
    return _unflatten(result_skeletons[0], outputs)


def _flatten(value: Any) -> tuple[Any, Tensors]:
    """Masks ride on tensors as attributes, which no copy has, so they travel as tensors of their own."""
    skeleton, tensors = structure.split(value)
    flat: Tensors = dict(enumerate(tensors))
    for i, x in enumerate(tensors):
        if (mask := adapters.get_keras_mask(x)) is not None:
            flat["mask", i] = mask
    return skeleton, flat


def _unflatten(skeleton: Any, flat: Tensors) -> Any:
    tensors = [x for key, x in flat.items() if isinstance(key, int)]
    for i, x in enumerate(tensors):
        if ("mask", i) in flat:
            adapters.set_keras_mask(x, flat["mask", i])
    return structure.join(skeleton, tensors)
