"""Finds the large matrices in code as it is traced, and has each small result of them computed in tiles.

There are two such matrices. The scores of attention are recognised by their softmax, which follows a product of two
activations. The logits are a model's output, or are recognised by what a loss does to them. Either one is made from
small tensors, goes through operations that treat its rows apart, and ends in an operation that sums its columns away:
the product with the values, the cross-entropy, or the argmax of an accuracy. We give that last operation's callers
another result, which a loop computes from the small tensors. Nothing then uses the matrix, so the graph never computes
it. The results of the same logits share one loop (`fusion.py`).

The user's Python runs once, as always. If it also uses the matrix in a way that we do not know, the matrix is computed
after all, and that costs only memory.
"""

import contextlib
import dataclasses
import math
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from zoo.backend import row_sizes
from zoo.backend.interface import Loop, Outcome, Size, Tensor, TokenLoop
from zoo.backend.tf import autodiff, tracing, windows
from zoo.backend.tf.replay import operations, segments
from zoo.backend.tf.rows import axes, fusion, picking
from zoo.backend.tf.rows.jobs import Result
from zoo.backend.tf.rows.shapes import Shapes
from zoo.backend.tf.rows.subgraph import Layout, Subgraph, Tile, around, of_tile, reshaped
from zoo.plan.trace import RowTiles, nominal

_T = TypeVar("_T")
_IN_TWO_STEPS = {"Sum", "Mean", "All", "Any"}  # over the columns and then over other axes, with the same gradient
UNTRACED = Outcome((), ())
_ON_LOGITS = {"Softmax", "LogSoftmax", "Max", "SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"}


class Tiler:
    """Works on the graph and the thread in which it is made. The two functions run the two kinds of loop."""

    def __init__(self, run: Callable[[Loop], Tensor], run_tokens: Callable[[TokenLoop], list[Tensor]]) -> None:
        self.graph, self._thread, self._run = tracing.current_graph(), threading.get_ident(), run
        self._needing_whole: list[str] | None = None  # the losses and metrics that do, while `on_logits` runs
        self._fusion = fusion.Fusion(run_tokens)
        self.is_paused = self.finds_attention = self.finds_logits = False
        self._origins: dict[int, list[Tensor]] = {}  # for some rows of logits that were made anew: those logits
        self._masked: dict[int, picking.Masked] = {}  # for those of them that a mask chose
        self._layouts: dict[int, Layout] = {}  # of the matrices, by id
        self._matrices: list[Tensor] = []
        self._logits: dict[int, int] = {}  # those of them that are, each with the width that it is made from
        self._whole: set[int] = set()  # those that are computed after all
        self._shapes = Shapes(lambda x: id(x) in self._layouts)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with tracing.replacing(self._replacement):
            yield
        # Only now, since TensorFlow infers static shapes from its own operation, and not from ours.
        for shape in (op for x in self._matrices for op in x.consumers() if hasattr(op, "without_input")):
            for user in shape.outputs[0].consumers():
                for number in [number for number, x in enumerate(user.inputs) if x.op is shape]:
                    user._update_input(number, shape.without_input)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = before

    def step(self, code: Callable[[], _T], tell: Callable[[Outcome], None]) -> tuple[_T, list[str]]:
        def outcome() -> None:
            live = fusion.live_operations(self.graph)
            attention = [x for x in self._matrices if id(x) not in self._logits and x.op.type == "Softmax"]
            logits = [x for x in self._matrices if id(x) in self._logits and x.op.type in axes.PRODUCTS]
            tell(Outcome(*([x.op not in live for x in each] for each in (attention, logits))))

        self._fusion.is_step = True
        result = self._naming(code)
        segments.when_finished(outcome)
        return result

    def on_logits(self, outputs: Sequence[Any], code: Callable[[], _T]) -> tuple[_T, list[str]]:
        self.add_logits(outputs)
        return self._naming(code)

    def _naming(self, code: Callable[[], _T]) -> tuple[_T, list[str]]:
        before, names = self._needing_whole, list[str]()
        try:
            self._needing_whole = names
            return code(), list(dict.fromkeys(names))
        finally:
            self._needing_whole = before

    def add_logits(self, outputs: Sequence[Any]) -> None:
        for x in outputs if self.finds_logits else ():
            self._add(*self._head(x))

    def _head(self, x: Any) -> tuple[list[tuple[Tensor, Layout]], int]:
        """If `x` is the result of a projection onto a large vocabulary: the matrices that lead to it, and its depth."""
        if not isinstance(x, tf.Tensor) or getattr(x, "graph", None) is not self.graph or (x.shape.rank or 0) < 2:
            return [], 0
        is_small = x.shape.is_fully_defined() and math.prod(x.shape) <= row_sizes.LOGITS_IN_TILE
        if is_small or (x.shape[-1] or 0) < row_sizes.LEAST_VOCABULARY or id(x) in self._layouts:
            return [], 0
        with self.paused():
            found = Subgraph(x, self._layout_of_logits(x), self._shapes)
        if found.product is None or found.holds_noise or x.shape[-1] <= 2 * _depth(found.product):
            return [], 0
        return found.matrices, _depth(found.product)

    def _layout_of_logits(self, x: Tensor) -> Layout:
        """A cross-entropy puts the rows of all examples along one axis."""
        rank, source = x.shape.rank, x.op.inputs[0] if x.op.type == "Reshape" else x
        if rank == 2 and (source.shape.rank or 0) > 2 and source.shape[-1] == x.shape[-1]:
            return Layout(0, 1, self._shapes.size(source, source.shape.rank - 2))
        return Layout(rank - 2, rank - 1)

    def is_in_tiles(self, logits: Tensor) -> bool:
        return id(logits) in self._layouts and id(logits) not in self._whole

    def found(self, outputs: Sequence[Any] = ()) -> RowTiles:
        depths = {x._id: (x, self._logits.get(id(x))) for x in self._matrices if id(x) not in self._whole}
        depths |= {x._id: (x, depth) for matrices, depth in map(self._head, outputs) for x, _ in matrices}
        sizes = {number: _tile_bytes(*each) for number, each in depths.items()}
        logits = {number for number, (_, depth) in depths.items() if depth is not None}
        return RowTiles(sizes, frozenset(logits), row_sizes.ATTENTION_ROWS if self.finds_attention else math.inf)

    def _replacement(self, op: tf.Operation) -> list[Tensor] | None:
        if self.is_paused or op.graph is not self.graph or threading.get_ident() != self._thread:
            return None
        if "gradient_tape" in op.name:
            return None
        if op.type == "Shape" and op.inputs[0].shape.rank:
            # We cannot tell yet whether this is a matrix, but an operation must be older than those that use it.
            op.without_input = tf.cast(tf.stack(self._shapes.of(op.inputs[0])), op.outputs[0].dtype)
            return None
        if self.finds_attention and op.type in _ON_LOGITS and id(op.inputs[0]) not in self._layouts:
            with self.paused():
                if op.type == "Softmax":
                    self._add_attention(op.outputs[0])
                if id(op.outputs[0]) in self._layouts:
                    return None
                self._add_normalised(op)
        if numbers := [number for number, x in enumerate(op.inputs) if id(x) in self._layouts]:
            with self.paused():
                return self._follow(op, numbers[0])
        return None

    def _add_normalised(self, op: tf.Operation) -> None:
        """Its input may be logits that no model has returned. A maximum of absolute values only quantises."""
        x, signature = op.inputs[0], self._shapes.signature(op)
        if not (self._fusion.is_step and self.finds_logits and signature) or x.op.type == "Abs":
            return
        if op.type == "Max" and set(signature.inputs[0]) - set(signature.output) != {x.shape.rank - 1}:
            return
        found, depth = self._head(x)
        if not any(_is_attention(y.op) for y, _ in found if y.op.type in axes.PRODUCTS):
            self._add(found, depth)

    def _add_attention(self, weights: Tensor) -> None:
        rank = weights.shape.rank or 0
        if rank < 3 or (weights.shape[-2] or math.inf) <= row_sizes.ATTENTION_ROWS:
            return
        found = Subgraph(weights, Layout(rank - 2, rank - 1), self._shapes)
        if not _is_attention(found.product) or (weights.shape[-1] or math.inf) <= _depth(found.product):
            return
        scores: set[tf.Operation | None] = {found.product}
        for x, _ in found.matrices:
            scores.update(x.op for source in x.op.inputs if source.op in scores)
        users = {user for x, _ in found.matrices if x.op in scores for user in x.consumers()}
        if all(user in found.ops or _reads_no_value(user) for user in users):
            self._add(found.matrices, None)

    def _add(self, matrices: Sequence[tuple[Tensor, Layout]], depth: int | None) -> None:
        for x, layout in matrices:
            if id(x) not in self._layouts:
                self._layouts[id(x)] = dataclasses.replace(layout, offset=0, last=None)
                self._matrices.append(x)
                self._logits |= {} if depth is None else {id(x): depth}

    def _follow(self, op: tf.Operation, number: int) -> list[Tensor] | None:
        """For an operation whose input of this number is a matrix. Its result is a matrix too, or is made in tiles."""
        signature, layout = self._shapes.signature(op), self._layouts[id(op.inputs[number])]
        results, depth = None, self._logits.get(id(op.inputs[number]))
        is_usual = not autodiff.in_own_kernel.get() and not autodiff.has_tangents(*op.inputs)
        if is_usual and depth is not None and not number and picking.picks_rows(op, layout):
            results = self._picked(op, layout)
        elif is_usual and signature is not None:
            labels, y = signature.inputs[number], op.outputs[0]
            summed = [axis for axis, label in enumerate(labels) if label not in signature.output]
            after = self._layout_of_result(op, signature, number)
            if after is not None and after.is_matrix:
                self._add([(y, after)], depth)
                return None
            is_exact = op.type in _IN_TWO_STEPS and not (op.type == "Mean" and y.dtype.is_integer)
            if is_exact and layout.columns in summed and summed[1:]:
                results = self._in_two_steps(op, layout)
            elif after is not None and summed[-1:] == [layout.columns]:
                results = self._in_tiles(op, after)
        if results is None:
            self._needs_whole(op)
        return results

    def _layout_of_result(self, op: tf.Operation, signature: axes.Signature, number: int) -> Layout | None:
        """None if the operation mixes the rows."""
        x, y = op.inputs[number], op.outputs[0]
        layout, rank = self._layouts[id(x)], x.shape.rank
        if op.type == "Reshape" and (layout.rows, layout.columns) == (rank - 2, rank - 1) and y.shape.rank >= 2:
            # Rows that are split up count afresh. The subgraph will tell whether it can follow them.
            return reshaped(x, layout, y, self._shapes) or Layout(y.shape.rank - 2, y.shape.rank - 1)
        rows, columns = (signature.inputs[number][axis or 0] for axis in (layout.rows, layout.columns))
        if rows is None or rows not in signature.output or rows in signature.mixed:
            return None
        kept = signature.output.index(columns) if columns in signature.output else None
        return Layout(signature.output.index(rows), kept, layout.period)

    def _picked(self, op: tf.Operation, layout: Layout) -> list[Tensor] | None:
        found = Subgraph(x := op.inputs[0], layout, self._shapes)
        if not found.is_tokenwise or found.product is None or found.whole:
            return None
        rows, masked = picking.picked(op, found, layout, self._shapes.of(x))
        matrices = self._behind(found.matrices)
        result = autodiff.either(rows, autodiff.repeat(op, op.inputs, {})[0], self._is_whole(matrices))
        self._add(
            Subgraph(result, Layout(rows.shape.rank - 2, rows.shape.rank - 1), self._shapes).matrices,
            self._logits[id(x)],
        )
        self._origins[id(result)] = matrices
        self._masked |= {id(result): masked} if masked else {}
        _take_off_tape(op)
        return [result]

    def _behind(self, matrices: Sequence[tuple[Tensor, Layout]]) -> list[Tensor]:
        """Those that can have a gradient, and the logits whose rows they are."""
        return [y for x, _ in matrices for y in (x, *self._origins.get(id(x), ())) if autodiff.is_differentiable(y)]

    def _is_whole(self, matrices: Sequence[Tensor]) -> Callable[[set[int]], bool]:
        """If a gradient is asked with respect to a matrix, or it exists anyway, the backward pass goes through it."""
        return lambda asked: any(id(x) in self._whole or id(x) in asked for x in matrices)

    def _in_two_steps(self, op: tf.Operation, layout: Layout) -> list[Tensor] | None:
        axis = tf.constant([layout.columns], op.inputs[1].dtype)
        [narrow] = autodiff.repeat(op, [op.inputs[0], axis], {"keep_dims": tf.compat.v1.AttrValue(b=True)})
        tiles = self._in_tiles(narrow.op, dataclasses.replace(layout, columns=None), is_recorded=True)
        if tiles is None:
            return None
        results = autodiff.repeat(op, [tiles[0], op.inputs[1]], {})
        _take_off_tape(op)
        return results

    def _in_tiles(self, op: tf.Operation, layout: Layout, is_recorded: bool = False) -> list[Tensor] | None:
        originals = op.outputs if is_recorded else autodiff.repeat(op, op.inputs, {})
        count = len(op.outputs) if op.type == "TopKV2" else 1  # a cross-entropy's second result is for its gradient
        subgraphs = [Subgraph(y, layout, self._shapes) for y in originals[:count]]
        found = subgraphs[0]
        is_needed = any(id(x) in self._layouts and autodiff.is_differentiable(x) for x in found.whole)
        if is_needed or found.holds_noise or not found.matrices:
            return None
        if autodiff.is_differentiable(originals[0]) and found.makes_choice:
            return None
        results = [self._result(found, y, layout) for found, y in zip(subgraphs, originals, strict=False)]
        if not is_recorded:
            _take_off_tape(op)
        return [*results, *op.outputs[count:]]

    def _result(self, found: Subgraph, original: Tensor, layout: Layout) -> Tensor:
        depth = max((self._logits[id(x)] for x, _ in found.matrices if id(x) in self._logits), default=None)
        self._add(found.matrices, depth)
        assert layout.rows is not None
        sizes = self._shapes.of(original)
        shape = around(sizes, layout.rows, sizes[layout.rows] if layout.period is None else layout.period)
        if depth is not None and found.is_tokenwise and found.product is not None and not _is_attention(found.product):
            columns = next(self._shapes.size(x, own.columns or 0) for x, own in found.matrices if x.op is found.product)
            own = Result(found, shape[2], original.dtype, columns, depth)
            masks = [] if found.is_sliced else [self._masked[id(x)] for x, _ in found.matrices if id(x) in self._masked]
            if masks:
                made, sizes = masks[0].result(found, lambda leaves: self._fusion.result(own, leaves)), [-1, *sizes[1:]]
            else:
                made = self._fusion.result(own, found.for_tokens(*shape[:2]))
        else:
            made = tf.cast(self._run(self._loop(found, shape, original.dtype)), original.dtype)
        result = tf.reshape(made, sizes)
        result.set_shape(original.shape)
        return autodiff.either(result, original, self._is_whole(self._behind(found.matrices)))

    def _loop(self, found: Subgraph, shape: Sequence[Size], dtype: tf.DType) -> Loop:
        """Each of its tiles has the same rows of all examples."""
        outer, length, inner = shape
        shared, cut, x = dict(enumerate(found.leaves)), None, tf.zeros([1, length, 1], tf.int32)
        if found.operand is not None and found.can_cut_operand():
            cut, own = found.operand
            whole, axis = windows.sizes(shared[cut]), own.rows or 0
            x = tf.reshape(shared.pop(cut), around(whole, axis, whole[axis] if own.period is None else own.period))
        dtype = tf.int32 if dtype == tf.bool else dtype

        def step(leaves: Mapping[Any, Tensor], first: Tensor) -> Tensor:
            count = windows.sizes(window := leaves[None])[1]
            if cut is not None:
                leaves = {**leaves, cut: tf.reshape(window, of_tile(whole, own, count))}
            return tf.reshape(tf.cast(found.rows(Tile(first, count, leaves, cut)), dtype), [outer, count, inner])

        return Loop(step, {None: x}, shared, shape, dtype.name, self._rows_in_tile(found, length))

    def _rows_in_tile(self, found: Subgraph, length: Size) -> Size:
        matrix, layout = found.matrices[-1]
        sizes = self._shapes.of(matrix)
        columns = sizes.pop(layout.columns or 0)
        across = windows.most(math.prod(sizes) // windows.most(length, 1), 1)  # examples and heads
        depth = None if found.product is None or _is_attention(found.product) else _depth(found.product)
        return row_sizes.rows_in_tile(columns, across, depth, windows.most)

    def _needs_whole(self, op: tf.Operation) -> None:
        stack = [x for x in op.inputs if id(x) in self._layouts]
        if self._needing_whole is not None and any(
            autodiff.is_differentiable(x) and id(x) in self._logits for x in stack
        ):
            self._needing_whole.append(_running())
        while stack:
            if id(x := stack.pop()) in self._layouts and id(x) not in self._whole:
                self._whole.add(id(x))
                stack.extend(x.op.inputs)


def why_whole(logits: Sequence[Any]) -> str | None:
    """Why a loss cannot use them in tiles, whatever it does."""
    return None if tracing.is_tracing() else "in eager mode, where the logits exist already. Use a tf.function."


def _running() -> str:
    """The loss or metric whose code runs now. Keras opens no scope for a metric, so only the stack can tell."""
    for frame, _ in traceback.walk_stack(None):
        if isinstance(owner := frame.f_locals.get("self"), keras.Loss | keras.Metric):
            return f"The {'loss' if isinstance(owner, keras.Loss) else 'metric'} {owner.name!r}"
    return "The code of the loss or the metrics"


def _tile_bytes(x: Tensor, depth: int | None) -> float:
    shape = nominal(x.shape)
    return row_sizes.values_in_tile(shape, shape[-2], depth) * x.dtype.size


def _reads_no_value(op: tf.Operation) -> bool:
    """Nor does a slice that is taken only for its shape."""
    is_unread = op.type == "StridedSlice" and all(map(_reads_no_value, op.outputs[0].consumers()))
    return is_unread or operations.reads_no_value(op.type)


def _is_attention(product: tf.Operation | None) -> bool:
    """Whether both operands are activations. A kernel has no axis for the batch."""
    return product is not None and all(x.shape.rank > 2 for x in product.inputs)


def _depth(product: Any) -> int:
    """The number of terms in each of its sums, as far as it is known."""
    signature = axes.signature(product)
    assert signature is not None
    pairs = zip(signature.inputs[0], product.inputs[0].shape, strict=True)
    return math.prod(size or 1 for label, size in pairs if label not in signature.output)


def _take_off_tape(op: tf.Operation) -> None:
    """TensorFlow is about to tell the tapes that `op` made the result that we return in its place."""
    for number, x in enumerate(op.inputs):
        op._update_input(number, autodiff.detach(x))
