"""A drawn network: its blocks, the way in which it is written, and its inputs."""

import dataclasses

import keras
import numpy as np
from keras import layers

from tests.differential import blocks, heads, images, loops, sequences
from tests.differential.backend import backend
from tests.differential.draw import VOCABULARY
from tests.differential.parts import SAME, SIDE, Holder, Part, chain, fork, layer

_SIDE_LENGTH = 7


class Subclassed(keras.Model):
    def __init__(self, run, used):
        super().__init__()
        self.run, self.used = run, used

    def call(self, inputs):
        return self.run(inputs)


def _block(d):
    own = {2: {}, 3: sequences.BLOCKS}.get(d.rank, images.BLOCKS)
    is_favoured = d.is_streamed or d.mechanism == "memory"  # tiles are for the blocks of one rank
    if own and d.chance(0.8 if is_favoured else 0.5):
        return d.weighted(own)(d)
    return d.weighted(blocks.BLOCKS | backend.BLOCKS)(d)


def _with_side(d):
    """The block that reads a second input, and that input's shape."""
    if d.rank == 3:
        return sequences.cross_attention(d), (_SIDE_LENGTH, d.width)
    return fork(layer(layers.Multiply), SAME, chain(SIDE, layer(layers.Dense, d.width))), (*[1] * (d.rank - 2), 3)


def _as_layer(made, part, text):
    def call(x, side):
        if not part.reads_side:
            return made(x)
        return made([x, side]) if isinstance(getattr(made, "layer", made), keras.Model) else made(x, side)

    return Part(f"{made.name}={text}{{{part}}}", call, (made,), made.name, part.reads_side)


class Network:
    """`model()` wires the same layers each time."""

    def __init__(self, d):
        self._d = d
        self.style = d.weighted({"Functional": 6, "Sequential": 1, "subclassed": 0 if d.is_streamed else 3})
        is_chain = self.style == "Sequential"
        self._has_tokens = d.rank == 3 and d.chance(0.6)
        self._open_sides = [None if d.is_open else side for side in d.sides]
        rarely = 0.05 if d.is_small else 0.12
        parts = [_block(d) for _ in range(d.weighted({1: 9, 2: 1} if d.is_small else {1: 10, 2: 9, 3: 1}))]
        if d.has_loop:
            parts[d.random.randrange(len(parts))] = d.weighted(loops.BLOCKS)(d)
        if d.rank < 4 and d.chance(rarely):
            parts.append(d.pick(*parts))  # with the same layers
        self._side_shape = None
        if not is_chain and d.chance(rarely):
            part, self._side_shape = _with_side(d)
            parts.append(part)
        for each in (each for part in parts for each in part.layers if d.chance(0.1)):
            each.trainable = False
        self.stages = [self._stem(), *(self._written(part, is_chain) for part in parts)]
        self.heads = [heads.head(d) for _ in range(1 + (not is_chain and d.chance(rarely)))]
        self._taps = [len(self.stages) - 1, d.random.randrange(len(self.stages))]  # the stage that each head reads
        self._names = ["main", "extra"] if d.chance(0.5) else None  # of the outputs, if several are a dict

    def _stem(self):
        d = self._d
        if self._has_tokens:
            first = [layer(layers.Embedding, VOCABULARY, d.width, "random_normal", mask_zero=d.is_padded)]
        else:
            first = [layer(layers.Masking)] * d.is_padded
        stem = chain(
            *first, layer(layers.Dense, d.width) if d.has_loop else blocks.expansion(d)
        )  # the loop is the peak
        return _as_layer(Holder(stem), stem, "Layer") if d.mechanism == "Recompute" else stem

    def _written(self, part, as_one_layer):
        d = self._d
        way = d.weighted({"flat": 0 if as_one_layer else 6, "nested": 2, "held": 0.3 if d.is_streamed else 2})
        if way == "flat" or not (part.layers or as_one_layer):
            return part
        if way == "held":
            return _as_layer(Holder(part), part, "Layer")
        x = keras.Input((*[None] * len(d.sides), d.width), dtype=keras.dtype_policies.get(d.precision).compute_dtype)
        side = keras.Input(self._side_shape) if part.reads_side else None
        return _as_layer(keras.Model(x if side is None else [x, side], part.call(x, side)), part, "Model")

    def __str__(self):
        lines = [f"{self.style} model on {self._d.batch} x {self._d.sides}{', left open' * self._d.is_open}"]
        lines += [f"stage {number}: {stage}" for number, stage in enumerate(self.stages)]
        for head, tap in zip(self.heads, self._taps, strict=False):
            lines.append(f"head on stage {tap}: {head.part}, gain {head.gain}, {head.loss[0]}, metrics {head.metrics}")
            lines[-1] += f", in {head.quantised}" if head.quantised else ""
        return "\n".join(lines)

    def per_output(self, values):
        """In the structure of the model's outputs."""
        return values[0] if len(values) == 1 else dict(zip(self._names, values, strict=True)) if self._names else values

    def of_each_head(self, outputs):
        """The inverse of `per_output`. JAX sorts a dict's keys."""
        return [outputs[name] for name in self._names] if isinstance(outputs, dict) else keras.tree.flatten(outputs)

    def model(self, wrap=lambda made: made):
        """`wrap` is given each stage that is one layer."""
        stages = [self._wrapped(stage, wrap) for stage in self.stages]

        def run(inputs):
            x, side = inputs if self._side_shape else (inputs, None)
            results = [x := stage.call(x, side) for stage in stages]
            outputs = [head.part.call(results[tap], None) for head, tap in zip(self.heads, self._taps, strict=False)]
            return self.per_output(outputs)

        used = [each for part in (*stages, *(head.part for head in self.heads)) for each in part.layers]
        if self.style == "subclassed":
            return Subclassed(run, list(dict.fromkeys(used)))
        shape, dtype = (self._open_sides, "int32") if self._has_tokens else ((*self._open_sides, 3), None)
        x = keras.Input(shape, dtype=dtype)
        if self.style == "Sequential" and len(set(used)) == len(used) and "first position" not in str(self):
            return keras.Sequential([x, *used])
        inputs = (x, keras.Input(self._side_shape)) if self._side_shape else x
        return keras.Model(inputs, run(inputs))

    @staticmethod
    def _wrapped(stage, wrap):
        if len(stage.layers) != 1 or not isinstance(stage.layers[0], Holder | keras.Model):
            return stage
        return dataclasses.replace(_as_layer(wrap(stage.layers[0]), stage, ""), text=stage.text)

    def inputs(self, growth):
        """A batch that is larger by `growth` along each axis that a model may leave open."""
        d = self._d
        shape = [size + growth for size in (d.batch, *d.sides)]
        x = d.values.integers(1, VOCABULARY, shape).astype("int32") if self._has_tokens else d.normal(*shape, 3)
        if d.is_padded:
            x[np.arange(shape[1]) >= d.values.integers(shape[1] // 2, shape[1] + 1, (shape[0], 1))] = 0
        return (x, d.normal(shape[0], *self._side_shape)) if self._side_shape else x
