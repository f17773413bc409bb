"""One loop over tiles of tokens for a loss, its gradient and the metrics, so that the logits are computed once.

A step asks for these one after the other, and we cannot know what will follow. So each gets a *stub*, which holds its
place in the graph. When the graph is finished, all that can share a loop do. A gradient can join its loss if the
gradient that comes back to each token is known beforehand, as that of a weighted mean is. If it is not and the head is
frozen, the loop pulls back ones, and each token's result is scaled when the real gradient arrives.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.record import stop_recording

from zoo.backend.interface import Gradients, Size, Tensor, TokenLoop
from zoo.backend.tf import autodiff, order, tracing, windows
from zoo.backend.tf.replay import segments
from zoo.backend.tf.replay.forward_graph import ancestors
from zoo.backend.tf.rows.ahead import Ahead, descendants
from zoo.backend.tf.rows.jobs import Job, Leaves, Result, in_one_loop, leaves_of

_SCOPE = "logits/"


class Fusion:
    """For the graph that is being traced. `run` turns a loop into its results."""

    def __init__(self, run: Callable[[TokenLoop], list[Tensor]]) -> None:
        self._graph, self._jobs = tracing.current_graph(), list[Job]()
        self._in_one_loop = functools.partial(in_one_loop, run)
        self.is_step = False  # whether it is that of `fit` or `evaluate`

    def result(self, result: Result, leaves: Leaves) -> Tensor:
        """Of shape (tokens, width)."""
        job = Job(result, leaves)
        is_deferred = self._can_defer()
        with stop_recording():
            value = tf.zeros([_tokens(job), result.width], result.dtype)
            if not is_deferred:
                [[value]] = self._in_one_loop(
                    [Job(result, {key: autodiff.detach(x) for key, x in leaves.items()})], None
                )
        made = _stub(value, leaves.values(), lambda upstream: self._gradients(result, leaves, upstream))
        if is_deferred:
            self._defer(job, [made])
        return segments.keep(made)

    def _can_defer(self) -> bool:
        is_here = tracing.current_graph() is self._graph and self._graph.building_function
        return is_here and not self._graph.outputs and not order.in_pfor()

    def _defer(self, job: Job, stubs: Sequence[Tensor]) -> None:
        if not self._jobs:
            segments.when_finished(order.as_compiled_now(self._finish))
        job.stubs = stubs
        self._jobs.append(job)

    def _gradients(self, result: Result, leaves: Leaves, upstream: Tensor) -> Gradients:
        upstream, keys = tf.convert_to_tensor(upstream), _reached(result, leaves)
        job = Job(result, leaves, upstream, keys, autodiff.backward_pass())

        def through(key: Hashable, gradient: Tensor) -> Gradients:
            """For a gradient of a gradient, which goes through a loop of its own."""
            given = [*leaves.values(), upstream]
            floats = [number for number, x in enumerate(given) if autodiff.is_differentiable(x)]

            def again(*varied: Tensor) -> list[Tensor]:
                *own, back = (dict(enumerate(given)) | dict(zip(floats, varied, strict=True))).values()
                return self._in_one_loop([Job(result, dict(zip(leaves, own, strict=True)), back, [key])], None)[0]

            found = dict(
                zip(floats, autodiff.vjp(again, [autodiff.copy(given[i]) for i in floats], [gradient]), strict=True)
            )
            return [*map(found.get, range(len(given)))]

        if keys and self._can_defer():
            inputs = [*leaves.values(), upstream]
            with tf.name_scope(_SCOPE):  # a replay would wait for zeros that it took for a gradient
                zeros = {key: tf.zeros(windows.sizes(leaves[key]), leaves[key].dtype) for key in keys}
                made = [_stub(x, inputs, functools.partial(through, key)) for key, x in zeros.items()]
            self._defer(job, made)
        else:
            made = self._in_one_loop([job], None)[0] if keys else []
        return [*map(dict(zip(keys, made, strict=True)).get, leaves)]

    def _finish(self) -> None:
        live, waiting = live_operations(self._graph), list[Job]()
        for job in self._jobs:  # a replay may have taken the place of a leaf
            if stubs := [stub for stub in job.stubs if stub.op in live]:
                given = stubs[0].op.inputs[1:]
                job.keys = [key for key, stub in zip(job.keys, job.stubs, strict=False) if stub.op in live]
                job.leaves, job.stubs = dict(zip(job.leaves, given, strict=False)), stubs
                job.upstream = None if job.upstream is None else given[-1]
                waiting.append(job)
        # Otherwise the graph may yet be differentiated from outside, with respect to a sample weight of zero.
        gradients = descendants(stub.op for job in waiting if job.keys for stub in job.stubs)
        trusts_factors = self.is_step or any(x.dtype == tf.resource for op in gradients for x in op.inputs)
        while waiting:
            group = [waiting.pop(0)]
            for job in list(waiting):
                if _can_share(group, job) and _joins(group, job, live):
                    group.append(job)
                    waiting.remove(job)
            with tf.device(group[0].stubs[0].device), tf.name_scope(_SCOPE):
                self._replace(group, trusts_factors)

    def _replace(self, jobs: Sequence[Job], trusts_factors: bool) -> None:
        ahead = Ahead([stub for job in jobs for stub in job.stubs], live_operations(self._graph))
        leaves = {key: ahead.copy(x) for key, x in leaves_of(jobs).items()}
        own, needs = list[Job](), dict[Job, Tensor | None]()
        for job in jobs:
            upstream = None if job.upstream is None or job.is_scaled else ahead.copy(job.upstream)
            own.append(dataclasses.replace(job, leaves=leaves, upstream=upstream))
            if not job.is_scaled:  # its tokens are those of its result
                counted = ahead.counted(job.stubs[0], trusts_factors) if upstream is None else tf.not_equal(upstream, 0)
                shape = [_tokens(own[0]), job.result.width]
                needs[own[-1]] = None if counted is None else tf.reduce_any(tf.reshape(counted, shape), 1)
        differentiated = {job.result for job in own if job.keys}
        of_all = [job for job, need in needs.items() if need is None]
        needed = functools.reduce(tf.logical_or, (x for x in needs.values() if x is not None), tf.constant(False))
        # A metric without weights also needs the tokens that the loss ignores, but it needs no gradient there.
        has_rest = bool(of_all and differentiated) and differentiated.isdisjoint(job.result for job in of_all)
        found = dict(zip(own, self._in_one_loop(own, needed if has_rest or not of_all else None), strict=True))
        if has_rest:
            with order.not_before([y for job in of_all for y in found[job]]):
                for job, [rest] in zip(of_all, self._in_one_loop(of_all, ~needed), strict=True):
                    found[job] = [tf.where(needed[:, None], found[job][0], rest)]
        ahead.guard()
        for job, values in zip(jobs, found.values(), strict=True):
            for stub, value in zip(job.stubs, values, strict=True):
                if job.is_scaled:
                    scale = stub.op.inputs[-1]
                    value = tf.cast(tf.cast(value, scale.dtype) * scale, value.dtype)
                stub.op._update_input(0, tf.stop_gradient(value))


def live_operations(graph: Any) -> set[tf.Operation]:
    return ancestors([*(y.op for y in graph.outputs), *(op for op in graph.get_operations() if op._is_stateful)])


def _stub(value: Tensor, inputs: Collection[Tensor], backward: Callable[[Tensor], Gradients]) -> Tensor:
    """TensorFlow may not take the value for a constant, since we replace it."""
    with stop_recording():
        value = tf.raw_ops.PlaceholderWithDefault(input=value, shape=value.shape)
    return autodiff.attach(value, list(inputs), tuple, lambda _, upstream: backward(upstream))


def _tokens(job: Job) -> Size:
    return windows.sizes(job.leaves[job.result.subgraph.by_token[0]])[0]


def _reached(result: Result, leaves: Leaves) -> list[Hashable]:
    """The leaves that get a gradient. An optimizer skips a weight with none, but decays one whose gradient is zero."""
    floats = [key for key, x in leaves.items() if autodiff.is_differentiable(x)]

    def rows(*varied: Tensor) -> list[Tensor]:
        return [result.subgraph.on_tokens({**leaves, **dict(zip(floats, varied, strict=True))}, count, {})]

    count = windows.sizes(leaves[result.subgraph.by_token[0]])[0]
    with stop_recording(), tf.__internal__.FuncGraph("scratch").as_default(), tracing.tapes(is_stopped=False):
        sources = [tf.compat.v1.placeholder(leaves[key].dtype, leaves[key].shape) for key in floats]
        found = autodiff.vjp(rows, sources, [tf.compat.v1.placeholder(result.dtype)])
    return [key for key, gradient in zip(floats, found, strict=True) if gradient is not None]


def _can_share(group: Sequence[Job], job: Job) -> bool:
    """Whether it needs the same rows of the same logits, and makes them in the same way."""
    own, others = job.result.subgraph, [each.result.subgraph for each in group]
    return any(own.operands & each.operands for each in others) and all(own.agrees_with(each) for each in others)


def _joins(group: Sequence[Job], job: Job, live: Collection[tf.Operation]) -> bool:
    """Whether no job would wait for another one. This also settles whether the new one is scaled."""
    jobs = [*group, job]
    ahead = Ahead([stub for each in jobs for stub in each.stubs], live)
    together = [each for each in group if each.keys and not each.is_scaled]
    if not all(map(ahead.knows, [*leaves_of(jobs).values(), *(each.upstream for each in together)])):
        return False
    if job.upstream is None or (ahead.knows(job.upstream) and all(_adds_up(each, job) for each in together)):
        return True
    subgraph = job.result.subgraph
    # In float16, a gradient that is not scaled yet would lose its small values.
    can_scale = job.result.width == 1 and set(job.keys) <= set(subgraph.by_token) and not subgraph.has_type(tf.float16)
    job.is_scaled = can_scale and any(each.result is job.result and not each.keys for each in group)
    return job.is_scaled


def _adds_up(one: Job, other: Job) -> bool:
    """Whether the graph only adds their gradients, for each leaf that the two have in common."""
    common = one.leaves.keys() & other.leaves.keys()
    is_same_pass = one.backward_pass is not None and one.backward_pass is other.backward_pass
    return is_same_pass and common & set(one.keys) == common & set(other.keys)
