"""Made-up inputs and targets for a model. Memory and time depend on their shapes and types, not their values."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from zoo.backend import keras_private, keras_training, tensors, tracing
from zoo.engine.multi_pass import MultiPassModel


def inputs_for(model: keras.Model, rows: int, input_shape: Any = None, sample: Any = None) -> Any:
    """Arrays in the structure of the model's inputs: `sample`, or else `rows` random examples."""
    if sample is not None:
        if input_shape is not None:
            raise ValueError("Give input_shape= or sample=, not both.")
        return as_arrays(sample, "sample", declared_inputs(model))
    declared = declared_inputs(model)
    if declared is None:
        if input_shape is None:
            raise ValueError(
                f"{model.name!r} does not declare its inputs. Give input_shape= (without the batch axis) or sample=."
            )
        declared = keras.tree.map_shape_structure(lambda shape: keras.KerasTensor((None, *shape)), input_shape)
    random = np.random.default_rng(0)
    flat = keras.tree.flatten(declared)
    shapes = [_resolved(x, shape) for x, shape in zip(flat, _shapes(declared, input_shape), strict=True)]
    arrays = [_filled(x, (rows, *shape), random) for x, shape in zip(flat, shapes, strict=True)]
    return keras.tree.pack_sequence_as(declared, arrays)


def is_whole(inputs: Any, batch_size: int | None) -> bool:
    """Whether these arrays differ in length, as a graph's nodes and edges do, and so are one batch as they stand."""
    lengths = sorted({len(x) for x in keras.tree.flatten(inputs)})
    if len(lengths) > 1 and batch_size not in lengths:
        way_out = "Profile samples of several sizes" if batch_size is None else "Give one of those as the batch size"
        raise ValueError(
            f"The arrays of sample= have different lengths ({', '.join(map(str, lengths))}), so it is one whole batch "
            f"that cannot be cut or repeated to another size. {way_out}."
        )
    return len(lengths) > 1


def symbols_for(inputs: Any, batch_size: int | None) -> Any:
    """KerasTensors for a batch of this size that is made from the arrays of `inputs_for`."""
    whole = is_whole(inputs, batch_size)

    def symbol(x: np.ndarray) -> keras.KerasTensor:
        dtype = "string" if x.dtype.kind in "OSU" else tensors.dtype_of(x)
        return keras.KerasTensor((len(x) if whole else batch_size, *x.shape[1:]), dtype)

    return keras.tree.map_structure(symbol, inputs)


def declared_inputs(model: keras.Model) -> Any:
    """The model's `keras.Input`s, nested as it takes them; None for a subclassed model."""
    if isinstance(model, MultiPassModel):
        return model.declared_inputs()
    functional = keras_private.functional_of(model)
    return None if functional is None else functional.input


def known_inputs(model: keras.Model) -> Any:
    """KerasTensors that its `call` takes, as far as that is known: the declared ones, or floats as it was built for."""
    if (declared := declared_inputs(model)) is not None:
        return declared
    return keras_private.built_for(model) if keras_private.has_call(model) else None


def as_arrays(batch: Any, name: str, declared: Any = None) -> Any:
    """A user's batch as arrays, in the declared types where those are known."""

    def converted(x: Any, like: Any = None) -> np.ndarray:
        if isinstance(x, str):
            raise ValueError(
                f"{name}= takes what the model itself is called with, not the text {x!r}. Tokenize it first, as "
                "KerasHub's model.preprocessor(texts) does. If the model takes strings, give an array of them."
            )
        if tensors.is_composite(x) or not np.shape(x) or not len(x):
            raise ValueError(f"{name}= takes dense arrays whose first axis is the batch, not {x!r}.")
        x = np.asarray(x)
        if like is not None and like.dtype != "string":
            return x.astype(like.dtype, copy=False)
        return x.astype(keras.config.floatx()) if x.dtype == np.float64 else x

    try:
        keras.tree.assert_same_structure(batch, declared)
    except ValueError:  # Keras takes other structures too, and explains those that it does not
        return keras.tree.map_structure(converted, batch)
    return keras.tree.map_structure(converted, batch, declared)


def targets_for(outputs: Any, loss: Any, rows: int | None = None) -> Any:
    """Arrays that `loss` accepts for these symbolic outputs. Without `rows`, each is as long as its output."""
    parts = keras_training.parts_of_loss(loss, outputs)
    targets = []
    for path, output in keras.tree.flatten_with_path(outputs):
        shape = (rows or output.shape[0], *output.shape[1:]) if output.shape else ()
        if not shape or None in shape:
            raise ValueError(f"Cannot make up targets for an output of shape {output.shape}. Give targets=.")
        targets.append(_target(shape, output.dtype, parts.get(tuple(path))))
    return keras.tree.pack_sequence_as(outputs, targets)


def _target(shape: tuple[int, ...], dtype: str, loss: Callable[[Any, Any], Any] | None) -> np.ndarray:
    """Values in the output's shape, or class indices if the loss refuses those."""
    random = np.random.default_rng(1)
    values = random.random(shape, np.float32)
    if loss is None:
        return values
    rows = min({*range(2, len(shape) + 2)} - {*shape[1:]})  # unlike any other size, so wrong targets cannot broadcast
    failure = None
    for target in (values, random.integers(shape[-1], size=shape[:-1], dtype=np.int32)):
        try:
            given = keras.KerasTensor((rows, *target.shape[1:]), target.dtype.name)
            tracing.dry_run(lambda pair: loss(*pair), [given, keras.KerasTensor((rows, *shape[1:]), dtype)])
            return target
        except Exception as error:  # a user's loss may fail in any way
            failure = error
    raise ValueError(
        f"The loss takes neither values nor class indices for an output of shape {shape}. Give targets=."
    ) from failure


@dataclasses.dataclass(frozen=True)
class _Shape:
    """A shape as one leaf of a structure."""

    sizes: Sequence[int | None]


def _shapes(declared: Any, input_shape: Any) -> list[Sequence[int | None] | None]:
    """The given shape of each input. One shape for several inputs is that of each whose size is unknown."""
    flat = keras.tree.flatten(declared)
    if input_shape is None:
        return [None] * len(flat)
    if isinstance(input_shape, list | tuple) and not any(map(keras.tree.is_nested, input_shape)):
        unknown = [None in x.shape[1:] for x in flat]
        return [input_shape if is_unknown or not any(unknown) else None for is_unknown in unknown]
    try:
        shapes = keras.tree.map_shape_structure(_Shape, keras.tree.lists_to_tuples(input_shape))
        keras.tree.assert_same_structure(keras.tree.lists_to_tuples(declared), shapes)
        return [shape.sizes for shape in keras.tree.flatten(shapes)]
    except (ValueError, TypeError) as error:
        expected = keras.tree.map_structure(lambda x: x.name, declared)
        raise ValueError(f"input_shape={input_shape!r} is neither a shape nor one for each of {expected}.") from error


def _resolved(declared: keras.KerasTensor, given: Sequence[int | None] | None) -> tuple[int, ...]:
    shape = tuple(declared.shape[1:])
    if given is not None:
        if not all(size is None or (isinstance(size, int | np.integer) and size > 0) for size in given):
            raise ValueError(f"input_shape takes whole numbers above 0, not {given!r}.")
        pairs = list(zip(shape, given, strict=False))
        if len(given) != len(shape) or any(own and size and own != size for own, size in pairs):
            raise ValueError(
                f"input_shape={tuple(given)} does not fit the input {declared.name!r}, whose shape is {shape}. "
                "Leave out the batch axis."
            )
        shape = tuple(own or size for own, size in pairs)
    if None in shape:
        raise ValueError(
            f"The input {declared.name!r} has the shape {shape}, and memory depends on the sizes that are None. "
            "Give input_shape= (without the batch axis) or sample=."
        )
    return shape


def _filled(declared: keras.KerasTensor, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if declared.dtype == "string" or declared.sparse or declared.ragged:
        raise ValueError(f"Cannot make up values for {declared.name!r}, which is text, sparse or ragged. Give sample=.")
    if keras.backend.is_float_dtype(declared.dtype):
        return random.random(shape, np.float32).astype(declared.dtype, copy=False)
    return np.ones(shape, declared.dtype)  # a valid token in any vocabulary, and a mask that hides nothing
