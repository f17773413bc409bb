"""Checkpointing a subclassed model, which has no graph to plan on: each of its parts is recomputed by itself.

A part is a Functional or Sequential model, which gets a plan of its own, or a block, which is replayed whole.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from zoo.recompute import adapters, cuts, planner, report, sweep, twins
from zoo.recompute.audit import hazard_of_call, is_foreign
from zoo.recompute.composite import Composite
from zoo.recompute.graph import graph_of
from zoo.recompute.policy import Policy

Choices = Mapping[int, Policy]  # by the id of a part
Checkpoint = Callable[[keras.Model, Policy], tuple[keras.Model, report.Plan]]

# Layers without sublayers whose gradients need tensors from inside them.
_HOARDERS = (keras.layers.BatchNormalization, keras.layers.LayerNormalization, keras.layers.GroupNormalization)


def parts_of(model: keras.Layer) -> list[keras.Layer]:
    """The layers to recompute one by one, from as deep in the model as it takes to find its repeated blocks."""
    total = _size(model)

    def walk(layer: keras.Layer) -> Iterator[keras.Layer]:
        for child in adapters.children(layer):
            yield from walk(child) if _is_container(child, total) else [child]

    return list({id(part): part for part in walk(model)}.values())


def choose(model: keras.Model, policy: Policy) -> Choices:
    """A policy for each part, from any of the model's but a budget."""
    if not isinstance(policy, tuple):
        return {id(part): policy for part in parts_of(model) if _has_inside(part)}
    choices: dict[int, Policy] = {}
    known: set[str] = set()
    for layer in _outside_graphs(model):
        inner = set(cuts.ends_by_name(graph_of(layer))) if adapters.functional_of(layer) else set()
        known |= {layer.name, *inner, *(f"{layer.name}/{name}" for name in inner)}
        inside = tuple(name for name in (name.removeprefix(f"{layer.name}/") for name in policy) if name in inner)
        if inside or layer.name in policy:
            choices[id(layer)] = inside or True
    cuts.require_names(policy, known)
    return choices


def rebuilt(model: keras.Model, cls: type, choices: Choices, checkpoint: Checkpoint) -> tuple[Any, list[report.Row]]:
    """A twin of `model` in which the chosen layers are recomputed, and a row for each of those."""
    rows: list[report.Row] = []
    made: dict[int, keras.Layer] = {}

    def substitute(layer: keras.Layer) -> keras.Layer:
        if id(layer) not in made:
            made[id(layer)] = stand_in(layer, choices.get(id(layer), False))
        return made[id(layer)]

    def stand_in(layer: keras.Layer, policy: Policy) -> keras.Layer:
        if adapters.functional_of(layer):
            if policy is False:
                return layer
            planned, plan = checkpoint(layer, policy)
            rows.extend(dataclasses.replace(row, layers=f"{layer.name}: {row.layers}") for row in plan.rows)
            return planned
        if policy is not False:
            rows.append(report.Row(layer.name, report.ACTIONS[True]))
        source = layer
        if any(choices.get(id(inner)) for inner in adapters.sublayers(layer)[1:]):
            layer = twins.with_children(layer, twins.with_mixin(_Container, type(layer)), substitute)
            vars(layer)["_origin"] = adapters.Origin(source)
        return layer if policy is False else _recomputing(layer, source, policy)

    return twins.with_children(model, cls, substitute), rows


def original(layer: keras.Layer) -> keras.Layer:
    """The layer that a stand-in was made from."""
    return layer._origin.layer if isinstance(getattr(layer, "_origin", None), adapters.Origin) else layer


class _Container(adapters.FrozenWithOriginal):
    """A layer that holds stand-ins."""


def _recomputing(layer: keras.Layer, source: keras.Layer, policy: Policy) -> keras.Layer:
    """`layer`, with its `call` replayed in the backward pass."""
    base: Any = type(layer)
    is_safe: dict[bool, bool] = {}

    def call(self: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        def run(arguments: Any) -> Any:
            return base.call(self, *arguments[0], **arguments[1])

        if isinstance(self, Composite):
            return base.call(self, *args, **{**kwargs, "policy": policy if isinstance(policy, str) else True})
        if not sweep.is_wanted():
            return run((args, kwargs))
        training = adapters.Ambience.current().arguments.get("training") is True
        if training not in is_safe:
            if hazard := hazard_of_call(run, (args, kwargs), [self]):
                planner.warn_kept(self.name, hazard)
            is_safe[training] = not hazard
        return sweep.recomputed(run, (args, kwargs), [self], self.name) if is_safe[training] else run((args, kwargs))

    members = {"call": call, "_origin": adapters.Origin(source), "__module__": base.__module__}
    return adapters.alias(layer, type(base.__name__, (base,), members))


def _outside_graphs(layer: keras.Layer) -> Iterator[keras.Layer]:
    for child in adapters.children(layer):
        yield child
        if not adapters.functional_of(child):
            yield from _outside_graphs(child)


def _is_container(layer: keras.Layer, total: int) -> bool:
    """Whether it is most of the model, or a stack of blocks of one kind. Replaying that whole would save little."""
    if adapters.functional_of(layer) or not is_foreign(layer):
        return False
    blocks = [child for child in adapters.children(layer) if adapters.children(child)]
    counts = collections.Counter(map(type, blocks))
    repeated = sum(_size(block) for block in blocks if counts[type(block)] > 1)
    return bool(blocks) and (_size(layer) > 0.6 * total or repeated > 0.8 * _size(layer))


def _has_inside(layer: keras.Layer) -> bool:
    """Whether it may keep more than its inputs and outputs. One of Keras's simple layers is not worth a replay."""
    return bool(adapters.children(layer)) or is_foreign(layer) or isinstance(layer, _HOARDERS)


def _size(layer: keras.Layer) -> int:
    return len(adapters.sublayers(layer))
