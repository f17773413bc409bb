"""Recomputation in a graph that holds both passes, as the step of `fit` does.

The graph is traced and differentiated exactly as it is without a policy. Then each gradient operation that reads a
segment's activation is connected to a copy of that activation instead, which is computed late. A copy has the same
value, so no gradient can change, whatever the Python did.

The copies must be made in the right order. Each operation gets a *stage*: the number of its backward pass, and how far
back through the segments that pass has come. A segment is replayed at the start of its stage, after all the gradients
of the earlier stages. That includes their weight gradients: nothing else waits for those, so a busy executor would put
them off, and each holds two activations until it runs.
"""

import collections
import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from zoo.backend.interface import Tensor
from zoo.backend.tf import order
from zoo.backend.tf.autodiff import is_differentiable
from zoo.backend.tf.replay import operations
from zoo.backend.tf.replay.forward_graph import ForwardGraph, Replay, Segment, is_transposed_by_xla


class Stage(NamedTuple):
    """A later stage compares as greater."""

    backward_pass: int = 0
    progress: float = -math.inf  # the end of the earliest segment that was needed so far, negated


class Use(NamedTuple):
    """Input `number` of `op` is to come from the replay of `segment` in this backward pass."""

    op: tf.Operation
    number: int
    segment: Segment
    backward_pass: int


def rewrite(forward: ForwardGraph) -> None:
    stages, uses = _stages(forward)
    wanted: dict[tuple[int, Segment], list[Tensor]] = collections.defaultdict(list)
    for use in uses:
        wanted[use.backward_pass, use.segment].append(use.op.inputs[use.number])
    inputs = _inputs(forward, wanted)
    gradients = _Gradients(forward, stages, uses)
    replays: dict[tuple[int, Segment], Replay] = {}

    def supply(backward_pass: int, tensor: Tensor) -> Tensor:
        owner = forward.owner(tensor)
        return tensor if owner is None else replays[backward_pass, owner].value(tensor)

    _hurry_weight_gradients(forward, stages, {use.op for use in uses})
    for key in sorted(inputs, key=_in_order):
        backward_pass, segment = key
        after = gradients.before(Stage(backward_pass, -segment.stop), segment)
        replays[key] = Replay(forward, segment, inputs[key], functools.partial(supply, backward_pass), after)
    for op, number, segment, backward_pass in uses:
        op._update_input(number, replays[backward_pass, segment].value(op.inputs[number]))


def keep_tails(forward: ForwardGraph, tails: Sequence[Segment]) -> None:
    """A model's last segments would be replayed as soon as they had run, so they may as well be kept.

    Not if the model is only a part of the forward pass, or is differentiated twice: they would then be held for long.
    """
    if not (tails := [tail for tail in tails if forward.leads_to_gradient(tail)]):
        return
    passes = collections.defaultdict(set)
    for use in _stages(forward)[1]:
        passes[use.segment.enclosing[0]].add(use.backward_pass)
    for tail in tails:
        inside = [each for each in passes if tail.start <= each.start < tail.stop and each.device == tail.device]
        for segment in inside:
            segment.is_kept = segment.stop <= tail.stop and all(len(passes[each]) == 1 for each in inside)


def delay_random_draws(forward: ForwardGraph) -> None:
    """A dropout mask depends only on a seed, so a graph would draw the masks of all segments as the step starts."""
    newest_input: dict[Segment, tf.Operation] = {}
    draws = []
    for op in forward.ops:
        for segment in forward.segments_of[op][-1:]:
            older = [x.op for x in op.inputs if is_differentiable(x) and forward.position[x.op] < segment.start]
            if older and op in forward.live:
                older.append(newest_input.get(segment, older[0]))
                newest_input[segment] = max(older, key=forward.position.__getitem__)
            if "Random" in op.type and operations.is_pure(op.type):
                draws.append((op, segment))
    for op, segment in draws:
        if segment in newest_input:
            op._add_control_input(newest_input[segment])


def _stages(forward: ForwardGraph) -> tuple[dict[tf.Operation, Stage], list[Use]]:
    """An operation's stage is the latest among those of its inputs and of the replays that it needs."""
    stages: dict[tf.Operation, Stage] = collections.defaultdict(Stage)
    uses: list[Use] = []
    first_pass: dict[Segment, int] = {}  # one that runs after a backward pass is differentiated in a later one
    last_reader: dict[int, tuple[Segment, ...]] = {}
    passes = 0
    for op in filter(forward.live.__contains__, forward.ops):
        stage = max((stages[other] for other in (*(x.op for x in op.inputs), *op.control_inputs)), default=Stage())
        for segment in forward.segments_of[op]:
            first_pass.setdefault(segment, passes)
        numbers = forward.backward_uses.get(op, ())
        if not numbers and op not in forward.static:
            last_reader.update(dict.fromkeys(map(id, op.inputs), forward.segments_of[op]))
        sources = {number: forward.owner(op.inputs[number]) for number in numbers}
        for number in numbers if op in forward.gradient_ops else ():
            x = op.inputs[number]
            # If kept layers read a segment's result, the gradient of its last operation still belongs to that segment.
            own = forward.segments_of[x.op] if op.type == f"{x.op.type}Grad" and sources[number] is None else ()
            if (behind := last_reader.get(id(x)) or own) and _must_wait(forward, op, x):
                sources[number] = behind[-1]
        sources |= {number: forward.compared[op, number] for number in numbers if (op, number) in forward.compared}
        needed = {number: segment for number, segment in sources.items() if segment is not None}
        if needed:
            if -stage.progress <= max(forward.position[op.inputs[number].op] for number in needed):
                stage = Stage(stage.backward_pass + 1)  # this pass has gone by, as it has at second order
            for segment in needed.values():
                stage = max(stage, Stage(first_pass[segment]))
            stage = max(stage, *(Stage(stage.backward_pass, -segment.stop) for segment in needed.values()))
            uses += [Use(op, number, segment, stage.backward_pass) for number, segment in needed.items()]
            passes = max(passes, stage.backward_pass + 1)
        stages[op] = stage
    return stages, uses


def _must_wait(forward: ForwardGraph, op: tf.Operation, x: Tensor) -> bool:
    """Whether a gradient operation should take `x` from behind the barrier of a replay, even if `x` is kept.

    XLA would otherwise fuse the code that made an activation into the gradient, and keep that code's inputs as well.
    It would broadcast a vector of weights once for both passes, and keep the result; on a GPU, a transposed kernel too.
    And a part of a gradient that needs no other gradient, such as a transposed kernel, would run in the forward pass.
    """
    if not order.can_wait(x) or x.op in forward.static:
        return False
    if is_transposed_by_xla(x):
        return True
    from_forward_pass = (y.op in forward.static or y.op not in forward.backward_uses for y in op.inputs)
    return x.op.type != "ReadVariableOp" or x.shape.rank == 1 or (not op.control_inputs and all(from_forward_pass))


def _hurry_weight_gradients(forward: ForwardGraph, stages: dict[tf.Operation, Stage], users: set[tf.Operation]) -> None:
    """A matrix product has two gradients. What follows its input's waits for its weight's, which frees that input."""
    leads_on: set[tf.Operation] = set()
    for op in reversed(forward.ops):
        if op in users or op in leads_on:
            leads_on.update(x.op for x in op.inputs)
    for op in users - leads_on:
        upstream = [x for x in op.inputs if x.op in forward.gradient_ops] if op.type == "MatMul" else []
        siblings = (other for x in upstream for other in x.consumers() if other.type == op.type and other in leads_on)
        for later in (later for other in siblings for later in other.outputs[0].consumers()):
            if (stages[later], forward.position[later]) > (stages[op], forward.position[op]):
                later._add_control_input(op)


def _in_order(key: tuple[int, Segment]) -> tuple[int, int, int]:
    return key[0], -key[1].stop, len(key[1].enclosing)


def _inputs(
    forward: ForwardGraph, wanted: dict[tuple[int, Segment], list[Tensor]]
) -> dict[tuple[int, Segment], list[Tensor]]:
    """What each replay starts from. Some of that is wanted of an earlier replay in turn."""
    inputs = {}
    while wanted:
        key = max(wanted, key=_in_order)
        inputs[key] = forward.inputs_for(key[1], wanted.pop(key))
        for x in inputs[key]:
            if (owner := forward.owner(x)) is not None:
                wanted[key[0], owner].append(x)
    return inputs


class _Gradients:
    """Hands out the tensors that a replay waits for. Ask for the stages in order."""

    def __init__(self, forward: ForwardGraph, stages: dict[tf.Operation, Stage], uses: Sequence[Use]) -> None:
        self._stages = stages
        # A GAN's next forward pass can lie between two backward passes. Its segments and their uses stay as they are.
        between = _between(forward.ops, forward.gradient_ops | {use.op for use in uses})
        replayed = {(use.op, use.number) for use in uses}
        between -= {y.op for y in forward.ops[0].graph.outputs}  # they wait for all stateful operations
        self._pending = [op for op in forward.ops if op in between and not forward.segments_of[op]]
        self._pending.sort(key=stages.__getitem__)
        self._readers: dict[int, list[tuple[tf.Operation, int]]] = collections.defaultdict(list)
        for op in self._pending:
            for number, x in enumerate(op.inputs):
                if (op, number) not in replayed:
                    self._readers[id(x)].append((op, number))
        self._last: dict[str | None, list[Tensor]] = collections.defaultdict(list)

    def before(self, stage: Stage, segment: Segment) -> list[Tensor]:
        """The last results of the stages since the one before. For the first stage, what flows into it."""
        device = segment.device
        own = [op for op in self._pending if segment.shares_device(op)]
        if done := [op for op in own if Stage() < self._stages[op] < stage]:
            taken = set(done)
            self._pending = [op for op in self._pending if op not in taken]
            used = {x.op for op in done for x in op.inputs}
            results = _floats(y for op in done if op not in used for y in op.outputs)
            passed = self._pass_on(_floats(y for op in done for y in op.outputs), results, stage, segment)
            self._last[device] = passed or results or self._last[device]
        if self._last[device]:
            return self._last[device]
        early = {op for op in own if self._stages[op] == Stage()}
        entering = [x for op in own if self._stages[op] >= stage for x in op.inputs if x.op in early]
        # A loop takes its gradients as a list, which no barrier can wait for, so wait for what the list is made of.
        return _floats(y for x in entering for y in (x.op.inputs if x.dtype == tf.variant else [x]))

    def _pass_on(self, made: list[Tensor], results: list[Tensor], stage: Stage, segment: Segment) -> list[Tensor]:
        """Put a barrier on the gradients that enter `stage`.

        Without it, XLA fuses the sums along a skip connection into one, and keeps all of their terms until then.
        """
        later = {id(y): [each for each in self._readers[id(y)] if self._stages[each[0]] >= stage] for y in made}
        entering = [y for y in made if later[id(y)] and order.can_wait(y)]
        with tf.device(segment.device), tf.name_scope("replay/"):
            copies = order.barrier(entering, results, segment.firm)
        for y, copy in zip(entering, copies, strict=True):
            for op, number in later[id(y)]:
                op._update_input(number, copy)
        return copies


def _between(ops: Sequence[tf.Operation], known: set[tf.Operation]) -> set[tf.Operation]:
    """The known gradient operations and those between them, such as the sums of gradients, which have no such name."""
    after, before = set(known), set(known)
    for op in ops:
        if any(x.op in after for x in op.inputs):
            after.add(op)
    for op in reversed(ops):
        if op in before:
            before.update(x.op for x in op.inputs)
    return after & before


def _floats(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(x): x for x in tensors if is_differentiable(x)}.values())
