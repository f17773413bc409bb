"""Finds the large matrices among traced equations, and has each small result of them computed in tiles.

There are two such matrices. The scores of attention are a product of two activations that goes through a softmax. The
logits are a model's output, which a product with a kernel makes. Either one goes through equations that treat its rows
apart, and ends in one that sums its columns away. We put a loop in that one's place, which computes its result from the
small tensors. Nothing then uses the matrix, so XLA never computes it. If other code does, it costs only memory.

A model's `train_step` is traced as a whole, and `fusion.py` then finds all that it does with the logits. Elsewhere, as
in a user's own `jax.grad`, we see only the loss that is handed to us. So we remember how the model made its logits.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax import ad_checkpoint
from jax.extend import core

from zoo.backend import row_sizes
from zoo.backend.interface import Loop, Outcome, Tensor, TokenLoop
from zoo.backend.jax import choices, equations, fused, staging, tracing
from zoo.backend.jax.equations import Equation, Values
from zoo.backend.jax.replay import Evaluator
from zoo.backend.jax.rows import axes, heads
from zoo.backend.jax.rows.axes import Layout
from zoo.backend.jax.rows.fusion import Fusion
from zoo.backend.jax.rows.heads import Head
from zoo.backend.jax.rows.matrix import Code, Matrix, looped
from zoo.backend.jax.rows.region import Region
from zoo.backend.jax.rows.subgraph import Subgraph
from zoo.backend.jax.rows.tile import picked
from zoo.plan.trace import RowTiles, Value

_T = TypeVar("_T")
UNTRACED = Outcome(None, ())  # `jax.grad` traces the attention all the same
_PAUSED = "zoo_own_tiles"
_current = contextvars.ContextVar["Tiler | None"]("tiler", default=None)


@dataclasses.dataclass
class _Step:
    """One that is being traced as a whole."""

    trace: Any = None
    attention: list[bool] = dataclasses.field(default_factory=list)  # see `Outcome`
    logits: list[bool] = dataclasses.field(default_factory=list)  # those inside its loops and functions


_step = contextvars.ContextVar[_Step | None]("step", default=None)
# For the logits of the functions that are being traced, by their ids: themselves, their head, and its leaves' values.
_heads: dict[int, tuple[Tensor, Head, Values]] = {}


class Tiler:
    """Works on the recordings that begin in the trace in which it is made. It runs loops by the two functions."""

    def __init__(self, run: Callable[[Loop], Tensor], run_tokens: Callable[[TokenLoop], list[Tensor]]) -> None:
        self.graph, self._run, self._run_tokens = tracing.current_graph(), run, run_tokens
        self.finds_attention = self.finds_logits = False
        self._attention: dict[int, float] = {}  # the bytes of a tile of each matrix, by the number of its value
        self._logits: dict[int, float] = {}
        self._in_tiles: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def inside(self, trace: Any) -> Iterator[None]:
        """A context for the code that a recording traces."""
        before, self.graph = self.graph, trace
        try:
            yield
        finally:
            self.graph = before

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return jax.named_scope(_PAUSED)

    def found(self, outputs: Sequence[Any] = ()) -> RowTiles:
        """It assumes that the logits among `outputs` will be used in tiles."""
        logits = self._logits if outputs else {}
        return RowTiles(
            self._attention | logits, frozenset(logits), row_sizes.ATTENTION_ROWS if self.finds_attention else math.inf
        )

    def is_in_tiles(self, logits: Tensor) -> bool:
        return id(logits) in self._in_tiles

    def rewritten(self, code: Code, value_of: Callable[[Any], Value]) -> tuple[list[Equation], list[Head]]:
        """The equations with attention in tiles, each in its old place; and the heads of the logits that they make."""
        loops, matrices = dict[int, Equation](), dict[core.Var, int]()
        for equation in (
            each for each in code.equations if self.finds_attention and _PAUSED not in str(each.source_info.name_stack)
        ):
            own, large = self._of_fused(code, equation) or self._of_attention(code, equation) or ({}, {})
            loops, matrices = own | loops, large | matrices
        every = equations.pruned([loops.get(at, each) for at, each in enumerate(code.equations)], code.outputs)
        live = {y for equation in every for y in equation.outvars}
        if step := _step.get():
            step.attention += [x not in live for x in matrices if code.makers[x].primitive.name == "exp"]
            step.attention += [True for at in loops if fused.with_bias(code.equations[at])]
        for x in matrices.keys() - live:
            self._attention[value_of(x).number] = _tile_bytes(x, matrices[x], None)
        found = [head for y in code.outputs if (head := heads.head_of(code, y))]
        for head in found:
            shape = head.logits.aval.shape
            whole = (y for each in head.equations for y in each.outvars if y.aval.size == math.prod(shape))
            self._logits |= {value_of(y).number: _tile_bytes(y, shape[-2], head.depth) for y in whole}
        return every, found

    def add_logits(self, outputs: Sequence[Any]) -> None:
        """The recording of a model's call has marked them."""

    def step(self, code: Callable[[], _T], tell: Callable[[Outcome], None]) -> tuple[_T, list[str]]:
        step, needing_whole, in_tiles = _Step(), list[Equation](), list[bool]()

        def traced() -> _T:
            step.trace = tracing.current_graph()
            return code()

        def evaluate(staged: staging.Staged, _: Any) -> list[Tensor]:
            def plain(*given: Tensor) -> list[Tensor]:
                return jax.core.eval_jaxpr(staged.traced.jaxpr, given)

            every = equations.pruned(staged.equations, staged.outputs)
            logits = [*heads.marked(staged.equations), *(heads.normalised(every) if self.finds_attention else ())]
            products = heads.products_of(staged.equations, logits) & {y for each in every for y in each.outvars}
            found = Fusion(every, staged.outputs, products, self._run_tokens)
            needing_whole.extend(found.needing_whole)
            in_tiles.extend([*(y in found.tiled for y in products), *step.logits])
            if not found.tiled:
                return plain(*staged.traced.consts)

            def tiled(*given: Tensor) -> list[Tensor]:  # the step's own constants are the first of the values
                values = staged.values | dict(zip(staged.values, given, strict=False))
                return equations.evaluated(found.equations, staged.outputs, values)

            if staged.traced.effects:
                return tiled(*staged.traced.consts)
            # A derivative of the step, say with respect to a sample weight of zero, needs what the loops leave out.
            run = jax.custom_jvp(tiled)
            run.defjvp(lambda given, tangents: jax.jvp(plain, given, tangents))
            return run(*staged.traced.consts)

        token = _step.set(step)
        try:
            result = staging.staged(traced, evaluate, is_final=True) if self.finds_logits else code()
        finally:
            _step.reset(token)
        tell(Outcome(step.attention, in_tiles))
        return result, list(dict.fromkeys(map(_name_of, needing_whole)))

    def on_logits(self, outputs: Sequence[Any], code: Callable[[], _T]) -> tuple[_T, list[str]]:
        known = {id(y): _heads[id(y)] for y in outputs if id(y) in _heads}
        needing_whole, in_step = list[str](), _is_in_step()

        def evaluate(staged: staging.Staged, _: Any) -> list[Tensor]:
            for x, value in list(staged.values.items()):
                if id(value) in known and in_step:
                    _pick_rows_first(staged, x, *known[id(value)][1:])
                elif id(value) in known:
                    whole = self._use_in_tiles(staged, x, *known[id(value)][1:])
                    needing_whole.extend(map(_name_of, whole))
                    self._in_tiles.update(() if whole else [id(value)])
                    if step := _step.get():
                        step.logits.append(not whole)
            if in_step:  # a safe derivative for a maximum would hide the logits from the step's loop
                return equations.evaluated(staged.equations, staged.outputs, staged.values)
            return Evaluator(staged.equations, staged.outputs, ()).run((), staged.values)

        return staging.staged(code, evaluate) if known else code(), list(dict.fromkeys(needing_whole))

    def _use_in_tiles(self, staged: staging.Staged, logits: core.Var, head: Head, leaves: Values) -> list[Equation]:
        """Returns the equations that need the whole logits. Only if there are none, it changes `staged`."""
        made = head.making(logits)
        every = equations.pruned([*made, *staged.equations], staged.outputs)
        kept = [at for at, is_kept in enumerate(choices.among(every, [*leaves, *staged.values], False)) if is_kept]
        if logits not in (code := Code(every, kept, staged.outputs)).makers:
            return []
        shape, before = logits.aval.shape, {y for each in made for y in each.outvars}
        matrix = Matrix(code, logits, Layout(len(shape) - 2, shape[-2]), len(shape) - 1, before, head.depth)
        if loops := matrix.in_tiles(self._run):
            tiled = [loops.get(at, each) for at, each in enumerate(every)][len(made) :]
            staged.equations, staged.values = equations.pruned(tiled, staged.outputs), staged.values | leaves
        return matrix.needing_whole

    def _of_attention(self, code: Code, equation: Equation) -> tuple[dict[int, Equation], dict[core.Var, int]] | None:
        """If it makes attention's scores: the loops, and the tensors that they make needless, with their lengths."""
        if equation.primitive.name != "dot_general" or not equation.params["dimension_numbers"][1][0]:
            return None  # a kernel has no axis for the batch
        scores, sources = equation.outvars[0], axes.product_axes(equation)
        shape = scores.aval.shape
        own = ([at for at, pair in enumerate(sources) if pair[side] is None] for side in (0, 1))
        longest = [max(each, key=shape.__getitem__) for each in own if each]
        for rows, columns in (longest, longest[::-1]) if longest[1:] else ():
            if shape[rows] > row_sizes.ATTENTION_ROWS and shape[columns] > axes.depth(equation):
                matrix = Matrix(code, scores, Layout(rows, shape[rows]), columns)
                large = [x for x, place in matrix.places.items() if place.columns is not None]
                if any(code.makers[x].primitive.name == "exp" for x in large) and (loops := matrix.in_tiles(self._run)):
                    return loops, dict.fromkeys(_with_masks(code, large, shape[rows], shape[columns]), shape[rows])
        return None

    def _of_fused(self, code: Code, equation: Equation) -> tuple[dict[int, Equation], dict[core.Var, int]] | None:
        """Likewise for the fused kernel, which gets as many rows of its mask as take the memory of the queries."""
        if not fused.with_bias(equation):
            return None
        (queries, _, _, bias, *_), result = equation.invars, equation.outvars[0]
        length, columns = bias.aval.shape[2:]
        rows = max(queries.aval.size * length // bias.aval.size, row_sizes.ATTENTION_ROWS)

        def is_inside(x: core.Var, layout: Layout) -> bool:
            return x is not queries and code.is_large(x, layout, columns)

        subgraph = Subgraph(result, Layout(1, length), code.makers, is_inside)
        if length <= rows or bias not in subgraph.inside:
            return None
        masks = dict.fromkeys(subgraph.inside.keys() - {result}, length)
        return {code.positions[result]: looped(equation, [subgraph], self._run, rows)}, masks


def _pick_rows_first(staged: staging.Staged, logits: core.Var, head: Head, leaves: Values) -> None:
    """Where a loss drops rows of the logits, it gets the logits of the others."""
    made = head.making(logits)
    if products := heads.products_of(made, [logits]):
        region = Region([*made, *staged.equations], products)
        every = [picked(region, each) or each for each in staged.equations]
        staged.equations, staged.values = equations.pruned(every, staged.outputs), staged.values | leaves


def active() -> Tiler | None:
    found = _current.get()
    return found if found is not None and found.graph is tracing.current_graph() else None


def why_whole(logits: Sequence[Any]) -> str | None:
    """Why a loss cannot use them in tiles, whatever it does."""
    if (
        _is_in_step()
        or any(id(y) in _heads for y in logits)
        or not any(heads.is_large(getattr(y, "shape", ())) for y in logits)
    ):
        return None
    return 'here. On JAX it needs the very output of a model under "memory", inside jax.jit.'


def logits_of(head: Head, values: Mapping[core.Var, Tensor]) -> Tensor:
    """Made from these values of its leaves outside all segments, where a step's loop can find its equations."""
    leaves = {x: values[x] for x in head.leaves}
    [logits] = equations.evaluated(head.equations, [head.logits], leaves)
    ad_checkpoint.checkpoint_name(logits, heads.MARK)
    if not head.is_quantised:
        _remember(head, logits, leaves)
    return logits


def _remember(head: Head, logits: Tensor, leaves: Values) -> None:
    """For these logits, and for what they are once a gradient around the model's call is taken."""
    for key in [key for key, (old, *_) in _heads.items() if not old._trace.is_valid()]:
        del _heads[key]
    found = {}
    while isinstance(logits, jax.core.Tracer):
        found[id(logits)], trace = (logits, head, leaves), logits._trace
        if not _has_primal(logits):  # so we are in `jax.jit`. Otherwise the logits exist already
            _heads.update(found)
            return
        logits = logits.primal
        leaves = {key: x.primal if _has_primal(x) and x._trace is trace else x for key, x in leaves.items()}


def _is_in_step() -> bool:
    """Whether the equations that are traced now go to a step's own list, and not into a loop or a function in it."""
    trace, step = tracing.current_graph(), _step.get()
    while type(trace).__name__ in ("LinearizeTrace", "JVPTrace"):
        trace = trace.parent_trace
    return step is not None and trace is not None and step.trace is trace


def _has_primal(x: Tensor) -> bool:
    return type(x).__name__ in ("LinearizeTracer", "JVPTracer")


def _with_masks(code: Code, matrices: Sequence[core.Var], rows: int, columns: int) -> set[core.Var]:
    """These, and the tensors of their size that lead to them."""
    found, waiting = set(matrices), list(matrices)
    while waiting:
        for x in equations.variables(code.makers[waiting.pop()].invars):
            if x in code.makers and x not in found and getattr(x.aval, "size", 0) >= rows * columns:
                found.add(x)
                waiting += [x] * (code.makers[x].primitive.name != "dot_general")
    return found


def _tile_bytes(x: core.Var, length: int, depth: int | None) -> float:
    return row_sizes.values_in_tile(x.aval.shape, length, depth) * x.aval.dtype.itemsize


def _name_of(equation: Equation) -> str:
    """Keras opens a scope for each loss, and none for a metric."""
    stack = equation.source_info.name_stack.stack
    scopes = [each.name for each in stack if type(each).__name__ == "Scope" and each.name != "compile_loss"]
    return f"The loss {scopes[0]!r}" if scopes else "The code of the loss or the metrics"
