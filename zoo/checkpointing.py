"""`zoo.checkpoint`: a model under a policy. A budget that no plan of the model meets gets slices of the batch."""

import dataclasses
import functools

import keras

from zoo.backend import replicas
from zoo.engine import dry_run
from zoo.memory.trace import trace_step
from zoo.plan.slices.search import Search
from zoo.step import samples
from zoo.step.budget import Budget, BudgetError
from zoo.step.policy import Policy
from zoo.step.workload import fixed_parts, memory_of, resolved
from zoo.views.model import plan_of, slicer_of, with_policy
from zoo.views.slices import Slicer

_WITH_SLICES: tuple[bool | str, ...] = (False, True, "memory")
_NEGLIGIBLE = 0.05  # of a step's memory. If one example takes less, no stronger policy is tried for it


def checkpoint(model: keras.Model, policy: Policy = True) -> keras.Model:
    """A model with the layers, weights and compile settings of `model` that trains in less memory.

    `model` is left as it was. The policy changes memory and time, and nothing else. From the fastest to the leanest, it
    is False, "speed", True or "memory". It can also be a `Budget`, or a list of the layers that end a segment. It
    replaces any policy that `model` had.

    Print the result's `plan` to see what it does. Its sizes are estimates for a batch of 32, or for a budget's batch.
    Its last segments may be kept "if the loss follows directly", as it does in `fit`, since the backward pass begins
    with them. A budget's plan also has `peak_bytes`, and `extra_passes` counts the forward passes that are repeated.

    >>> from keras import layers
    >>> plain = keras.Sequential([keras.Input((8,)), layers.Dense(64), layers.ReLU(), layers.Dense(1)])
    >>> checkpoint(plain).layers == plain.layers
    True
    """
    try:
        return with_policy(model, policy)
    except BudgetError as refusal:
        assert isinstance(policy, Budget)
        if policy.workload is not None or policy.batch_size == 1 or replicas.is_spread(model):
            raise
        return _in_slices(model, policy, refusal)


def _in_slices(model: keras.Model, spec: Budget, refusal: BudgetError) -> keras.Model:
    """The model under the named policy whose step fits in slices, and repeats the least."""
    budget = resolved(spec, model)
    assert budget.workload is not None
    memory, tried = memory_of(budget, model), list[tuple[keras.Model, Slicer, Search]]()
    spec = dataclasses.replace(spec, optimizer=spec.optimizer or (None if model.compiled else "adam"))
    if spec.sample is None:  # only its shapes count, so one example will do
        spec = dataclasses.replace(spec, sample=samples.inputs_for(model, 1, spec.input_shape), input_shape=None)
    for policy in _WITH_SLICES:
        workload = dataclasses.replace(budget.workload, with_slices=policy)
        slicer = slicer_of(view := with_policy(model, dataclasses.replace(budget, workload=workload)))
        assert slicer is not None
        with dry_run.python_undone([view]):
            search = slicer.searched(functools.partial(trace_step, view, budget.batch_size, spec))
        slicer.latest = search.within(memory.room)
        tried.append((view, slicer, search))
        if search.obstacle or (slicer.latest and (policy or search.is_cheap)):
            break
        if search.is_cheap and search.one_example < _NEGLIGIBLE * memory.peak(search.least()):
            break
    if fitting := [view for view, slicer, _ in tried if slicer.latest]:
        return min(fitting, key=lambda view: plan_of(view).extra_passes or 0)
    view, slicer, search = min(tried, key=lambda each: each[2].least())
    if search.least() <= memory.room:  # the search is greedy, and so can fail with more memory than that
        slicer.latest = search.within(search.least())
        return view
    smallest = refusal.smallest if search.obstacle else min(refusal.smallest, memory.needed(search.least()))
    why = f"the step {search.obstacle}" if search.obstacle else "they depend on each other" if search.mixes else None
    raise BudgetError(budget, smallest, fixed_parts(budget, model), why) from None
