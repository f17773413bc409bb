"""Where a measured peak goes, and what to try when it is too high."""

import dataclasses
import math
import re
from collections.abc import Sequence

import keras

from zoo.backend import bytes_of, inventory, keras_private, keras_training
from zoo.backend.interface import Activation
from zoo.memory.step import TracedStep
from zoo.step.budget import Budget
from zoo.units import format_bytes
from zoo.views.model import is_streamed, policy_of

_NAMED = 3  # of the largest tensors
_LORA_RANK = 8
_LEANER = (keras.optimizers.Lion, keras.optimizers.Adafactor, keras.optimizers.SGD)
_ADVICE = {
    "optimizer": "Most of it is the optimizer's state and the weights that it trains, which no policy changes. "
    "That state would be:",
    "weights": "Most of it grows with the weights, which no policy changes. Freeze some layers, or take an optimizer "
    "with less state.",
    "batch": "Most of it is the batch itself. Feed it in a smaller type, such as uint8, or take a smaller one.",
    "activations": "Most of it is activations. A stronger policy, or a zoo.Budget, keeps fewer of them.",
    "loss": 'Most of it is the model\'s outputs and their loss. For a large vocabulary, the policy "memory" computes '
    "them a few rows at a time. Metrics add copies of them, so compute those in `evaluate` instead.",
    "working": 'Most of it is what a few layers need while they work. Try the policy "memory" or mixed precision.',
}
_ADVICE_UNDER_MEMORY = {
    "activations": "Most of it is activations that no policy can drop. Try mixed precision or a smaller batch.",
    "loss": "Most of it is the model's outputs and their loss. Compute metrics in `evaluate`, or take a smaller batch.",
    "working": "Most of it is what a few layers need while they work. Try mixed precision or a smaller batch.",
}


@dataclasses.dataclass(frozen=True)
class LargeTensor:
    layer: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int

    def __str__(self) -> str:
        return f"{format_bytes(self.bytes)} in {self.layer} ({'×'.join(map(str, self.shape))}, {self.dtype})"


@dataclasses.dataclass(frozen=True, repr=False)
class Breakdown:
    """The parts of a peak, in bytes. They add up to it.

    The first three are exact. The next two are counted in the step's graph, so they are too high where XLA fuses
    tensors away. The last is what remains.
    """

    weights: int
    optimizer: int  # its state
    batch: int
    activations: int  # that are kept from the forward pass for the backward pass
    loss: int  # the outputs, and what the loss and the metrics make of them
    working: int  # gradients, replays and the kernels' scratch space
    largest: tuple[LargeTensor, ...]  # of the forward pass, one for each layer
    advice: str
    remedies: dict[str, int]  # if the optimizer's state is the cause: its bytes with LoRA, and with leaner optimizers

    def __repr__(self) -> str:
        parts = {
            "weights": self.weights,
            "the optimizer's state": self.optimizer,
            "the batch": self.batch,
            "activations that are kept for the backward pass": self.activations,
            "the outputs, the loss and the metrics": self.loss,
            "gradients, replays and scratch space": self.working,
        }
        lines = [f"{format_bytes(size):>10}  {name}" for name, size in parts.items() if size]
        lines += [*["The largest tensors:"] * bool(self.largest), *(f"  {each}" for each in self.largest), self.advice]
        return "\n".join([*lines, *(f"{format_bytes(size):>10}  with {name}" for name, size in self.remedies.items())])


def break_down(model: keras.Model, step: TracedStep, batch_size: int, peak_bytes: int) -> Breakdown:
    found = inventory.activations(step.function, step.symbols(batch_size))
    names = {layer.name for layer in keras_private.sublayers(model)}

    def is_outside(scope: str) -> bool:
        """A graph numbers a scope when its name is taken."""
        return names.isdisjoint({scope, re.sub(r"_\d+$", "", scope)})

    def of_loss(x: Activation) -> bool:
        return all(map(is_outside, x.readers or x.scopes[:1])) and bool(x.readers or x.scopes)

    weights = min(sum(map(bytes_of, model.variables)), step.held_bytes)
    batch = sum(map(bytes_of, step.symbols(batch_size)))
    rest = max(peak_bytes - step.held_bytes - batch, 0)
    # The loss makes many tensors of the outputs' size, of which about three are alive at once.
    loss = min(sum(sorted((x.bytes for x in found if of_loss(x)), reverse=True)[:3]), rest)
    kept = min(sum(x.bytes for x in found if x.is_kept and not of_loss(x)), rest - loss)
    gradients = min(sum(map(bytes_of, model.trainable_weights)), rest - loss - kept)
    causes = {
        "weights": step.held_bytes + gradients,
        "batch": batch,
        "activations": kept,
        "loss": loss,
        "working": rest - loss - kept - gradients,
    }
    cause, state = max(causes, key=causes.__getitem__), step.held_bytes - weights
    remedies = _remedies(model, state) if cause == "weights" and 2 * state > weights else {}
    largest = _largest(found, [name for x in found for name in x.scopes if not is_outside(name)], names)
    advice = _advice(model, step, "optimizer" if remedies else cause, peak_bytes)
    return Breakdown(weights, state, batch, kept, loss, rest - loss - kept, largest, advice, remedies)


def _remedies(model: keras.Model, state: int) -> dict[str, int]:
    """Those that Keras has, and that would leave at most two thirds of this state."""
    trained, found = model.trainable_weights, dict[str, int]()
    adaptable = (layer for layer in keras_private.sublayers(model) if getattr(layer, "lora_enabled", True) is False)
    kernels = {id(w): w for layer in adaptable for w in layer.trainable_weights if len(w.shape) > 1}.values()
    if factors := sum(bytes_of(w) * _LORA_RANK * (1 / w.shape[-1] + 1 / math.prod(w.shape[:-1])) for w in kernels):
        name = f"`enable_lora({_LORA_RANK})` on every layer that has it, and all else frozen"
        found[name] = round(state * factors / sum(map(bytes_of, trained)))
    for kind in _LEANER if trained else ():
        found[kind.__name__] = sum(map(bytes_of, keras_training.state_for(kind(), trained)))
    return {name: size for name, size in found.items() if 3 * size <= 2 * state}


def _advice(model: keras.Model, step: TracedStep, cause: str, peak_bytes: int) -> str:
    """It suggests nothing that is on already."""
    if isinstance(policy := policy_of(model), Budget) and cause in _ADVICE_UNDER_MEMORY:
        budget = f"its budget, {format_bytes(policy.memory)} for a batch of {policy.batch_size}"
        excess = peak_bytes - policy.memory
        return (
            f"It is {format_bytes(excess)} above {budget}. A smaller one keeps less."
            if excess > 0
            else f"It is within {budget}."
        )
    advice = (_ADVICE | _ADVICE_UNDER_MEMORY if policy == "memory" else _ADVICE)[cause]
    if cause in ("activations", "working") and any(x.ndim > 3 for x in step.examples):
        advice += " Smaller tiles need less." if is_streamed(model) else " For a large image or volume, try zoo.stream."
    return advice


def _largest(found: Sequence[Activation], layers: Sequence[str], names: set[str]) -> tuple[LargeTensor, ...]:
    known, largest = set(layers), dict[str, LargeTensor]()
    for x in sorted(found, key=lambda x: -x.bytes):
        scope = next((name for name in reversed(x.scopes) if name in known), "the loss or a metric")
        layer = scope if scope in names else re.sub(r"_\d+$", "", scope)
        largest.setdefault(layer, LargeTensor(layer, x.shape, x.dtype, x.bytes))
    return tuple(largest.values())[:_NAMED]
