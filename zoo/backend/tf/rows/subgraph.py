"""The operations that make a large matrix, as a function that makes only some of its rows."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from zoo.backend.interface import Size, Tensor
from zoo.backend.tf import autodiff, windows
from zoo.backend.tf.replay.choices import Choices
from zoo.backend.tf.rows import axes, philox, quantised
from zoo.backend.tf.rows.shapes import Shapes


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """The axes along which a tensor holds the rows and the columns of the matrix. It may lack either."""

    rows: int | None
    columns: int | None
    period: Size | None = None  # if examples or heads were flattened into the rows' axis, the number of rows of each
    offset: Size = 0  # where the first row is, if the matrix was sliced later
    last: Size | None = None  # where the last one is then. A slice may turn out to have one row, which is broadcast

    @property
    def is_matrix(self) -> bool:
        return self.rows is not None and self.columns is not None


class Tile(NamedTuple):
    first: Size
    count: Size
    leaves: Mapping[int, Tensor]  # what stands for each of the subgraph's leaves, by position
    cut: int | None = None  # the position of a leaf that comes with only the tile's rows
    is_flat: bool = False  # its rows are tokens of any examples, which stand as one example

    def shape(self, sizes: Sequence[Size], layout: Layout) -> list[Size]:
        """Of its part of a tensor."""
        rows = layout.rows or 0
        return [*[1] * rows, self.count, *sizes[rows + 1 :]] if self.is_flat else of_tile(sizes, layout, self.count)


class _Node(NamedTuple):
    make: Callable[[Tile, list[Tensor]], Tensor]
    inputs: Sequence[int] = ()  # positions of earlier nodes


class Subgraph:
    """Walks back from `result` through the tensors that have both the rows and the columns.

    It stops at *leaves*: tensors that lack one of the two, such as the queries and the keys, or whose rows we cannot
    compute apart. A tile slices the leaves that have rows, and repeats the operations in between on those slices.

    If the operations treat the examples apart too, and a row's position plays no part, it `is_tokenwise`: a tile can
    then hold any rows of any examples.
    """

    def __init__(self, result: Tensor, layout: Layout, shapes: Shapes) -> None:
        self.leaves: list[Tensor] = []
        self.matrices: list[tuple[Tensor, Layout]] = []  # that a tile makes its rows of
        self.product: tf.Operation | None = None  # that makes the matrix, from one operand with rows and one without
        self.operand: tuple[int, Layout] | None = None  # the former's position among the leaves
        self.whole: list[Tensor] = []  # the leaves that are matrices themselves, such as a mask that the user gives
        self.ops: dict[tf.Operation, None] = {}  # that a tile repeats, in order
        self._result, self._shapes, self._nodes = result, shapes, list[_Node]()
        self.is_sliced = False  # whether some tensor has more rows than the result
        self._seen: dict[Hashable, int] = {}
        self._uses: list[int] = []  # the position of a leaf, for each way in which it is used
        self.is_tokenwise = True
        self.given: dict[Hashable, tuple[Tensor, Layout]] = {}  # each way in which a leaf is used, by its key
        self.operands: set[Hashable] = set()  # the keys of all products' operands with rows
        self._add(result, layout)

    def rows(self, tile: Tile) -> Tensor:
        values: list[Tensor] = []
        for node in self._nodes:
            values.append(node.make(tile, [values[position] for position in node.inputs]))
        return values[-1]

    @property
    def by_token(self) -> list[Hashable]:
        return [key for key, (_, layout) in self.given.items() if layout.rows is not None]

    def for_tokens(self, examples: Size, length: Size) -> dict[Hashable, Tensor]:
        """The leaves, of which those with rows get the shape (tokens, width)."""
        return {
            key: autodiff.copy(x) if layout.rows is None else _by_token(x, layout, examples, length)
            for key, (x, layout) in self.given.items()
        }

    def on_tokens(self, given: Mapping[Hashable, Tensor], count: Size, made: dict[Hashable, Tensor]) -> Tensor:
        """From `count` rows of those. It shares the tensors in `made` with the subgraphs that agree with it."""
        tile, keys = Tile(0, count, {}, is_flat=True), list(self._seen)
        for key, node in zip(keys, self._nodes, strict=True):
            if key not in made:
                made[key] = node.make(
                    tile, [given[key]] if key in self.given else [made[keys[at]] for at in node.inputs]
                )
        return made[keys[-1]]

    def agrees_with(self, other: "Subgraph") -> bool:
        return all((key in self.given) == (key in other.given) for key in self._seen.keys() & other._seen.keys())

    def has_type(self, dtype: tf.DType) -> bool:
        return any(y.dtype == dtype for op in self.ops for y in (*op.inputs, *op.outputs))

    @property
    def holds_noise(self) -> bool:
        return any("Random" in x.op.type for x in self.whole)

    @property
    def makes_choice(self) -> bool:
        """If so, the backward pass's tiles might make another one than the forward pass's did."""
        choices = Choices()
        return any(choices.is_made_by(op.type, op.inputs, op.outputs) for op in self.ops)

    def can_cut_operand(self) -> bool:
        """Whether a tile needs nothing of the product's operand but its own rows."""
        if self.operand is None:
            return False
        return self._uses.count(self.operand[0]) == 1 and not self.is_sliced

    def _add(self, x: Tensor, layout: Layout) -> int:
        if (key := _use(x, layout)) not in self._seen:
            self.is_tokenwise &= not layout.rows or (layout.rows == 1 and (layout.period is None or x.shape[0] == 1))
            node = (
                self._computed(x, layout)
                if layout.is_matrix or x is self._result or self._is_of_row(x, layout)
                else None
            )
            if node is not None:
                self.ops[x.op] = None
                self.matrices += [(x, layout)] * layout.is_matrix
            self._nodes.append(node or self._leaf(x, layout))
            self._seen[key] = len(self._nodes) - 1
        return self._seen[key]

    def _is_of_row(self, x: Tensor, layout: Layout) -> bool:
        """Whether it is a statistic of each row, such as the maximum that code subtracts before a softmax."""
        op = x.op.inputs[0].op if x.op.type == "StopGradient" else x.op
        if layout.rows is None or op.type not in axes.REDUCTIONS or (signature := self._shapes.signature(op)) is None:
            return False
        summed = [[label] for label in signature.inputs[0] if label not in signature.output]
        return any(each is op.inputs[0] and summed == [[own.columns]] for each, own in self.matrices)

    def _leaf(self, x: Tensor, layout: Layout) -> _Node:
        if x.op.type == "Const" and layout.rows is None and x.shape.rank < 2:  # an axis or a size must stay a constant
            return _Node(lambda *_: autodiff.repeat(x.op, [], {})[0])
        self.whole += [x] * layout.is_matrix
        self.given[_use(x, layout)] = x, layout
        if not any(x is leaf for leaf in self.leaves):
            self.leaves.append(x)
        position = self._position(x)
        self._uses.append(position)
        if layout.rows is None:
            return _Node(lambda tile, given: given[0] if tile.is_flat else tile.leaves[position])
        size = (sizes := windows.sizes(x))[layout.rows]

        def sliced(tile: Tile, given: list[Tensor]) -> Tensor:
            if tile.is_flat:
                return tf.reshape(given[0], tile.shape(sizes, layout))
            if tile.cut == position:
                return tile.leaves[position]
            indices = _positions(tile, layout)
            if layout.period is not None:
                starts = tf.range(-(-size // layout.period)) * layout.period
                indices = tf.reshape(starts[:, None] + indices, [-1])
            # An axis of open size may turn out to have one row, which is broadcast.
            return tf.gather(tile.leaves[position], tf.minimum(indices, size - 1), axis=layout.rows)

        return _Node(sliced)

    def _position(self, x: Tensor) -> int:
        return next(position for position, leaf in enumerate(self.leaves) if leaf is x)

    def _computed(self, x: Tensor, layout: Layout) -> _Node | None:
        op, signature = x.op, self._shapes.signature(x.op)
        if quantised.is_custom(x):
            return self._quantised(x, layout)
        if signature is None or (x.value_index and op.type != "TopKV2"):
            return None
        if x is not self._result and not _is_on_tape_as_usual(op):  # the tapes may not have seen the result yet
            return None
        assert layout.rows is not None
        if signature.output[layout.rows] in signature.mixed:
            return self._running_total(x, layout)
        if op.type == axes.RANDOM:
            return self._noise(x, layout)
        if (layouts := self._layouts_of_inputs(x, signature, layout)) is None:
            return None
        self.is_tokenwise &= _keeps_examples_apart(x, signature, layout, layouts)
        if op.type in axes.SHAPE_INPUT:
            number, sizes = 1 - axes.SHAPE_INPUT[op.type], self._shapes.of(x)
            shaped = {"Fill": tf.broadcast_to, "BroadcastTo": tf.broadcast_to, "Reshape": tf.reshape}[op.type]
            source = self._add(op.inputs[number], layouts[number])
            return _Node(lambda tile, values: shaped(values[0], tile.shape(sizes, layout)), [source])
        if signature.index is not None:
            index, kept = list(signature.index), [at for at, e in enumerate(signature.index) if not isinstance(e, int)]
            index[kept[layout.rows]] = index[kept[layout.rows]] and slice(None)
            return _Node(lambda _, values: values[0][tuple(index)], [self._add(op.inputs[0], layouts[0])])
        return self._repeated(x, layout, layouts)

    def _repeated(self, x: Tensor, layout: Layout, layouts: list[Layout]) -> _Node | None:
        op, sources, attrs = x.op, list(x.op.inputs), {}
        for number, flag in enumerate(axes.MATMULS.get(op.type, "").split()):
            if layouts[number].rows is None and _is_transposed(sources[number]):  # a tied embedding needs no copy
                sources[number] = sources[number].op.inputs[0]
                attrs[flag] = tf.compat.v1.AttrValue(b=not op.get_attr(flag))
        is_band = op.type == "MatrixBandPart" and (layout.rows or 0) >= x.shape.rank - 2
        if is_band and (layout.rows != x.shape.rank - 2 or layout.period is not None):
            return None
        inputs = [self._add(*pair) for pair in zip(sources, layouts, strict=True)]
        is_outer = len(layouts) == 2 and layout.is_matrix and not any(each.is_matrix for each in layouts)
        if op.type in axes.PRODUCTS and is_outer:
            number = int(layouts[0].rows is None)
            self.operands.add(_use(sources[number], layouts[number]))
            if self.product is None:
                self.product, self.operand = op, (self._position(sources[number]), layouts[number])
        self.is_tokenwise &= not is_band
        shape = [None if axis == layout.rows else size for axis, size in enumerate(x.shape)]
        own = self._within(x, layout) if is_band else layout

        def make(tile: Tile, values: list[Tensor]) -> Tensor:
            if is_band:
                return _band(_positions(tile, own), *values)
            result = values[0] if op.type == "EnsureShape" else autodiff.repeat(op, values, attrs)[x.value_index]
            result.set_shape(tile._replace(count=None).shape(shape, layout) if tile.is_flat else shape)
            return result

        return _Node(make, inputs)

    def _quantised(self, x: Tensor, layout: Layout) -> _Node | None:
        is_last = (layout.rows, layout.columns) == (x.shape.rank - 2, x.shape.rank - 1)
        if not is_last or (gradient := self._shapes.gradient(x)) is None:
            return None
        if autodiff.is_watched(x) != autodiff.is_watched(*filter(autodiff.is_differentiable, x.op.inputs)):
            return None
        of_source = dataclasses.replace(layout, columns=None)
        uses = (x.op.inputs[0], layout), (gradient.source, of_source), (gradient.kernel, Layout(None, None))

        def make(_: Tile, values: list[Tensor]) -> Tensor:
            value, source, kernel = values
            shape = windows.sizes(source)
            return autodiff.attach(value, [source], tuple, lambda _, dy: [gradient.of_rows(dy, kernel, shape)])

        return _Node(make, [self._add(*use) for use in uses])

    def _layouts_of_inputs(self, x: Tensor, signature: axes.Signature, layout: Layout) -> list[Layout] | None:
        op, source = x.op, x.op.inputs[-1 if x.op.type == "Fill" else 0]
        assert layout.rows is not None
        rows = signature.output[layout.rows]
        if op.type == "Reshape" and (before := reshaped(x, layout, source, self._shapes)):
            return [before]
        if op.type not in ("Fill", "BroadcastTo") and not any(rows in labels for labels in signature.inputs):
            return None  # the operation makes that axis itself, as one-hot makes that of its classes
        offset, last, cut = layout.offset, layout.last, signature.cut(rows)
        if cut != slice(None):
            if layout.period is not None:
                return None
            self.is_sliced = True
            start, size = cut.start or 0, self._shapes.size(source, signature.inputs[0].index(rows))
            start = start if start >= 0 else windows.most(size + start, 0)
            within: Any = self._within(x, layout).last
            offset, last = offset + start, within + start
        # If the result has no columns, they are the axis that it sums over.
        columns = signature.output[layout.columns] if layout.columns is not None else self._summed(op, signature, rows)
        return [
            Layout(_index(labels, rows), _index(labels, columns), layout.period, offset, last)
            if rows in labels
            else Layout(None, _index(labels, columns))
            for labels in signature.inputs
        ]

    def _within(self, x: Tensor, layout: Layout) -> Layout:
        """The layout, ending at the last row that `x` has."""
        last = self._shapes.size(x, layout.rows or 0) - 1
        return dataclasses.replace(layout, last=last if layout.last is None else windows.least(layout.last, last))

    @staticmethod
    def _summed(op: tf.Operation, signature: axes.Signature, rows: Any) -> Any:
        labels = next(labels for labels in signature.inputs if rows in labels)
        return [None, *(label for label in labels if label is not None and label not in signature.output)][-1]

    def _running_total(self, x: Tensor, layout: Layout) -> _Node | None:
        """Keras numbers the rows of a causal mask by adding up ones."""
        op, source = x.op, x.op.inputs[0].op
        if op.type != "Cumsum" or source.type != "Fill" or not x.dtype.is_integer or layout.period is not None:
            return None
        if op.get_attr("exclusive") or op.get_attr("reverse"):
            return None
        own, self.is_tokenwise = self._within(x, layout), False

        def make(tile: Tile, values: list[Tensor]) -> Tensor:
            along = [-1 if axis == layout.rows else 1 for axis in range(x.shape.rank)]
            return values[0] * tf.reshape(tf.cast(_positions(tile, own) + 1, x.dtype), along)

        return _Node(make, [self._add(op.inputs[0], layout)])

    def _noise(self, x: Tensor, layout: Layout) -> _Node | None:
        _, key, counter, algorithm = x.op.inputs
        algorithm, sizes, axis = tf.get_static_value(algorithm), self._shapes.of(x), layout.rows or 0
        if counter.op.type != "StatelessRandomGetKeyCounter" or algorithm is None or layout.period is not None:
            return None
        if not philox.can_start_anywhere(int(algorithm), x.dtype):
            return None
        self.is_tokenwise = False

        def make(tile: Tile, values: list[Tensor]) -> Tensor:
            whole, first = around(sizes, axis, sizes[axis]), tile.first + layout.offset
            first = first if layout.last is None else windows.least(first, layout.last)
            rows = philox.uniform_rows(values[0], values[1], int(algorithm), x.dtype, whole, first, tile.count)
            rows = rows if layout.last is None else tf.gather(rows, _positions(tile, layout) - first, axis=1)
            return tf.reshape(rows, of_tile(sizes, layout, tile.count))

        return _Node(make, [self._add(each, Layout(None, None)) for each in (key, counter)])


def reshaped(x: Tensor, layout: Layout, other: Tensor, shapes: Shapes) -> Layout | None:
    """The layout of `other`, which has the values of `x` and its last axis, if the rows are the axis before that."""
    if (layout.rows, layout.columns) != (x.shape.rank - 2, x.shape.rank - 1) or other.shape.rank < 2:
        return None
    rows, length = other.shape.rank - 2, shapes.size(x, x.shape.rank - 2) if layout.period is None else layout.period
    is_single = layout.period is None and all(size == 1 for size in (*x.shape[:-2], *other.shape[:-2]))
    if same(size := shapes.size(other, rows), length) or is_single:
        return Layout(rows, rows + 1, None, layout.offset, layout.last)
    is_multiple = all(each == 1 for each in other.shape[:-2]) or (
        isinstance(size, int) and isinstance(length, int) and size % length == 0
    )
    return Layout(rows, rows + 1, length, layout.offset, layout.last) if is_multiple else None


def around(sizes: Sequence[Size], axis: int, length: Size) -> list[Size]:
    """The shape with three axes whose middle one is the rows'. `length` of them lie side by side along `axis`."""
    examples = 1 if sizes[axis] is length else sizes[axis] // length
    return [math.prod(sizes[:axis]) * examples, length, math.prod(sizes[axis + 1 :])]


def same(a: Size | None, b: Size | None) -> bool:
    """Whether two sizes are known to be equal."""
    return _key(a) == _key(b)


def _use(x: Tensor, layout: Layout) -> Hashable:
    return id(x), layout.rows, layout.columns, *map(_key, (layout.period, layout.offset, layout.last))


def _keeps_examples_apart(x: Tensor, signature: axes.Signature, layout: Layout, layouts: Sequence[Layout]) -> bool:
    """Whether the operation treats the axis before the rows as it does those, and each input has both or neither."""
    if x.op.type == "Reshape":
        return layouts[0].rows == x.op.inputs[0].shape.rank - 2 and layout.rows == x.shape.rank - 2
    if not layout.rows:
        return not any(each.rows for each in layouts)
    example = signature.output[0]
    for source, labels, own in zip(x.op.inputs, signature.inputs, layouts, strict=False):
        if own.rows is None and example in labels and source.shape[labels.index(example)] != 1:
            return False
        if own.rows is not None and not ([*labels[: own.rows]] == [example] or (not own.rows and x.shape[0] == 1)):
            return False
    return example not in signature.mixed and signature.cut(example) == slice(None)


def _by_token(x: Tensor, layout: Layout, examples: Size, length: Size) -> Tensor:
    """An axis of open size may turn out to have one row or one example, which is broadcast."""
    sizes, axis = windows.sizes(x), layout.rows or 0
    shape = around(sizes, axis, sizes[axis] if layout.period is None else layout.period)
    x = tf.reshape(x, shape)
    if layout.last is not None:
        last = windows.least(layout.last, shape[1] - 1)
        first = windows.least(layout.offset, last)
        x = x[:, first : windows.least(first + length, last + 1)]
    return tf.reshape(tf.broadcast_to(x, [examples, length, shape[2]]), [examples * length, shape[2]])


def _key(size: Size | None) -> Any:
    return size.name if isinstance(size, tf.Tensor) else size


def _index(labels: axes.Labels, label: Any) -> int | None:
    return labels.index(label) if label is not None and label in labels else None


def _positions(tile: Tile, layout: Layout) -> Tensor:
    positions = tile.first + layout.offset + tf.range(tile.count)
    return positions if layout.last is None else tf.minimum(positions, layout.last)


def of_tile(sizes: Sequence[Size], layout: Layout, count: Size) -> list[Size]:
    """The shape of `count` rows of a tensor."""
    assert layout.rows is not None
    examples = 1 if layout.period is None else sizes[layout.rows] // layout.period
    return [examples * count if axis == layout.rows else size for axis, size in enumerate(sizes)]


def _band(rows: Tensor, x: Tensor, below: Tensor, above: Tensor) -> Tensor:
    distance = tf.cast(rows[:, None] - tf.range(windows.sizes(x)[-1]), below.dtype)
    return tf.where(
        ((below < 0) | (distance <= below)) & ((above < 0) | (-distance <= above)), x, tf.zeros((), x.dtype)
    )


def _is_transposed(x: Tensor) -> bool:
    signature = axes.signature(x.op) if x.op.type == "Transpose" and _is_on_tape_as_usual(x.op) else None
    return signature is not None and list(signature.output) == [1, 0]


def _is_on_tape_as_usual(op: tf.Operation) -> bool:
    """Not if the user's code ran it with the tape paused, or began to watch its result."""
    y = op.outputs[0]
    is_cut = op.type in ("StopGradient", "ZerosLike", "OnesLike") or not autodiff.is_differentiable(y)
    return is_cut or autodiff.is_watched(y) == autodiff.is_watched(*filter(autodiff.is_differentiable, op.inputs))
