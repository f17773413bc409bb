"""Layers that recompute themselves, and how they tell the planner what each policy costs them."""

import contextvars
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import keras

# False keeps everything, "speed" keeps convolution and matmul outputs, True keeps as little as the layer can.
# "memory" keeps as little, and also works piece by piece. A layer that cannot do that treats it as True.
LayerPolicy = bool | str

# While a subclassed model runs, this gives the policy for a call of a composite layer on an input.
policy_source = contextvars.ContextVar[Callable[["Composite", Any], LayerPolicy] | None]("policy_source", default=None)


@dataclasses.dataclass(frozen=True)
class Cost:
    """One way to run a part of a model."""

    held: float  # bytes that it keeps from its forward pass until its backward pass
    working: float  # bytes at the peak of its backward pass, the held ones included
    extra: float  # the work that it repeats, in the unit of `work`

    @classmethod
    def consecutive(cls, parts: Iterable["Cost"]) -> "Cost":
        """The cost of parts that run in this order. During one's backward pass, the earlier ones still hold theirs."""
        held = working = extra = 0.0
        for part in parts:
            held, working, extra = held + part.held, max(working, held + part.working), extra + part.extra
        return cls(held, working, extra)


def work(multiplications: float, bytes_written: float) -> float:
    """An estimate of time: arithmetic, plus memory traffic at the rate that CPUs and GPUs roughly trade them."""
    return 2 * multiplications + 16 * bytes_written


class Composite(keras.Layer):
    """A layer that knows a better way to recompute itself than being replayed whole. Its costs follow its first input.

    The policy is an argument of the call and is stored nowhere, so that models with different policies can share the
    layer.
    """

    radius: int | None = None  # if each output depends only on the positions of an image this near, it can be streamed

    @property
    def value_bytes(self) -> int:
        return 2 if self.compute_dtype.endswith("16") else 4

    def call(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        """It takes `training` and `policy` by name."""
        raise NotImplementedError

    def resolve(self, policy: LayerPolicy | None, x: Any) -> LayerPolicy:
        """The policy for this call: the one given, or else the one that a subclassed model's plan has for it."""
        source = policy_source.get()
        planned = source(self, x) if source else False
        return planned if policy is None else policy

    def costs(self, shape: tuple[int, ...]) -> tuple[float, dict[LayerPolicy, Cost]]:
        """For an input of this shape: the work of a forward pass, and the cost of each policy."""
        raise NotImplementedError
