"""`zoo.checkpoint`: a model that runs a plan, on another model's layers."""

import functools
from typing import Any

import keras

from zoo.recompute import adapters, plan, planner, sweep
from zoo.recompute.graph import graph_of
from zoo.recompute.policy import Policy, check_policy


def checkpoint(model: keras.Model, policy: Policy = True) -> keras.Model:
    """A model with the layers, weights and compile settings of `model` that trains in less memory.

    `model` is left as it was. The policy changes memory and time, and nothing else:

    - False keeps everything.
    - "speed" keeps convolution and matmul outputs, and recomputes the cheap operations between them.
    - True recomputes block by block, for at most one extra forward pass.
    - "memory" nests recomputation, for the lowest peak.
    - A list of layer names keeps those layers' outputs, and recomputes between them.

    >>> plain = keras.Sequential([keras.Input((8,)), keras.layers.Dense(64), keras.layers.ReLU(), keras.layers.Dense(1)])
    >>> checkpoint(plain).layers == plain.layers
    True
    """
    policy = check_policy(policy)
    if not isinstance(model, keras.Model):
        raise TypeError(f"checkpoint takes a keras.Model, not {type(model).__name__}. For a layer, use zoo.Recompute.")
    if adapters.functional_of(model) is None:
        raise ValueError(
            f"{model.name!r} has no graph of layers to plan on. Start a Sequential model with keras.Input, or build it; "
            "in a subclassed model, wrap the sublayers in zoo.Recompute."
        )
    plain = _plain(model)
    if policy is False:
        return plain
    chosen = planner.plan(graph_of(plain), policy)
    outputs = adapters.functional_of(plain).output

    def run(inputs: list[Any]) -> Any:
        if not sweep.is_wanted():
            return None
        graph = chosen.graph
        values = plan.run(graph, chosen.segments, dict(zip(graph.inputs, inputs, strict=True)))
        return keras.tree.pack_sequence_as(outputs, [values[tensor] for tensor in graph.outputs])

    result = adapters.with_graph_runner(plain, run, _checkpointed_class(type(plain)))
    vars(result).update(policy=policy, plan=chosen)
    return result


@keras.saving.register_keras_serializable("zoo")
class Checkpointed:
    """What a model's class gains from `checkpoint`. It is saved as the plain model and the policy."""

    policy: Policy
    plan: planner.Plan

    def get_config(self) -> dict[str, Any]:
        plain = keras.saving.serialize_keras_object(_plain(self))
        plain.pop("compile_config", None)  # Keras stores it beside this config
        return {"model": plain, "policy": self.policy}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        return checkpoint(keras.saving.deserialize_keras_object(config["model"], custom_objects), config["policy"])


@functools.cache
def _checkpointed_class(base: type) -> type:
    def refuse(*_: Any, **__: Any) -> None:
        raise TypeError("A checkpointed model's layers are fixed. Change the plain model, then checkpoint it again.")

    # The name stays, because a weights file keys a nested model by the name of its class.
    fixed = {"add": refuse, "pop": refuse} if issubclass(base, keras.Sequential) else {}
    cls = type(base.__name__, (Checkpointed, base), {"__module__": __name__, "__doc__": base.__doc__, **fixed})
    return keras.saving.register_keras_serializable("zoo", Checkpointed.__name__)(cls)


def _plain(model: Any) -> keras.Model:
    """A twin of `model` without a policy."""
    base = type(model).__bases__[1] if isinstance(model, Checkpointed) else type(model)
    plain = adapters.with_graph_runner(model, None, base)
    for name in Checkpointed.__annotations__ if isinstance(model, Checkpointed) else ():
        del vars(plain)[name]
    return plain
