"""What a step asks of logits that treat each token apart, and the loop that computes some such results together."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from zoo.backend import row_sizes
from zoo.backend.interface import Size, Tensor, TokenLoop
from zoo.backend.tf import autodiff, order, windows
from zoo.backend.tf.rows.subgraph import Subgraph

Leaves = Mapping[Hashable, Tensor]  # by the keys of `Subgraph.given`


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """What a subgraph gives for each token."""

    subgraph: Subgraph
    width: Size
    dtype: tf.DType
    columns: Size  # of its logits
    depth: int  # the width that those are made from


@dataclasses.dataclass(eq=False)
class Job:
    """A result, or the gradients of some of its leaves."""

    result: Result
    leaves: Leaves
    upstream: Tensor | None = None
    keys: Sequence[Hashable] = ()  # of the leaves whose gradients it gives
    backward_pass: Any = None
    stubs: Sequence[Tensor] = ()
    is_scaled: bool = False  # it pulls back ones


def leaves_of(jobs: Sequence[Job]) -> dict[Hashable, Tensor]:
    """A key stands for the same values in every job. The first one has them earliest."""
    return {key: x for job in reversed(jobs) for key, x in job.leaves.items()}


def in_one_loop(
    run: Callable[[TokenLoop], list[Tensor]], jobs: Sequence[Job], needed: Tensor | None
) -> list[list[Tensor]]:
    """For each job, its result or its gradients. Of jobs in one backward pass, the first gets a leaf's sum."""
    leaves, backward = leaves_of(jobs), [job for job in jobs if job.keys]
    by_token = {key for job in jobs for key in job.result.subgraph.by_token}
    forward = [job for job in jobs if not job.keys]
    together = [job for job in backward if not job.is_scaled]
    passes = [*([together] if together else []), *([job] for job in backward if job.is_scaled)]
    wanted = [(jobs[0], key) for jobs in passes for key in dict.fromkeys(key for job in jobs for key in job.keys)]
    of_tokens, summed = ([each for each in wanted if (each[1] in by_token) == own] for own in (True, False))

    def step(parts: Mapping[Any, Tensor], is_own: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        given = {key: parts[key] if key in by_token else autodiff.copy(x) for key, x in leaves.items()}
        values, made, found = dict[Result, Tensor](), dict[Hashable, Tensor](), dict[Any, Tensor]()
        with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
            tape.watch([given[key] for _, key in wanted])
            # The metrics come first, so that the loss can overwrite the logits.
            for result in sorted(dict.fromkeys(job.result for job in jobs), key=[j.result for j in backward].count):
                with order.not_before(list(values.values())):
                    rows = result.subgraph.on_tokens(given, windows.sizes(is_own)[0], made)
                values[result] = tf.reshape(rows, [windows.sizes(is_own)[0], result.width])
        for own in passes:
            targets, keys = [values[job.result] for job in own], [key for first, key in wanted if first is own[0]]
            upstream = [
                tf.where(is_own[:, None], parts.get(job, tf.ones_like(y)), tf.zeros_like(y))
                for job, y in zip(own, targets, strict=True)
            ]
            gradients = tape.gradient(targets, [given[key] for key in keys], upstream)
            found |= {(own[0], key): tf.convert_to_tensor(g) for key, g in zip(keys, gradients, strict=True)}
        results = [*(values[job.result] for job in forward), *(found[each] for each in of_tokens)]
        return results, [found[each] for each in summed]

    inputs: dict[Any, Tensor] = {key: x for key, x in leaves.items() if key in by_token}
    inputs |= {job: job.upstream for job in together}
    results = [(job.result.width, job.result.dtype.name) for job in forward]
    results += [(windows.sizes(leaves[key])[1], leaves[key].dtype.name) for _, key in of_tokens]
    sums = [(windows.sizes(leaves[key]), leaves[key].dtype.name) for _, key in summed]
    own = jobs[0].result
    rows = row_sizes.rows_in_tile(own.columns, 1, own.depth, windows.most, is_trained=bool(summed))
    made = dict(
        zip(
            [*forward, *of_tokens, *summed],
            run(TokenLoop(step, inputs, results, sums, rows, needed)),
            strict=True,
        )
    )

    def gradient(job: Job, key: Hashable) -> Tensor:
        first = job if job.is_scaled else next(each for each in together if key in each.keys)
        return made[job if job.is_scaled else together[0], key] if first is job else tf.zeros_like(leaves[key])

    return [[gradient(job, key) for key in job.keys] if job.keys else [made[job]] for job in jobs]
