"""`zoo.checkpoint`: a model under a policy. A budget is planned from shapes, and measured before it is refused."""

import dataclasses
import logging

import keras

from zoo.backend import devices, replicas
from zoo.memory import machine, profiling
from zoo.memory.trace import trace_step
from zoo.step.budget import Budget, BudgetError, Measured
from zoo.step.policy import Policy
from zoo.step.workload import resolved
from zoo.views.model import with_policy

_log = logging.getLogger(__name__)

# The faster of the two lean ones comes first. "speed" can beat both where kernels' scratch space sets the peak.
_TRIED_POLICIES: tuple[bool | str, ...] = (True, "memory", "speed")
_WORST_ESTIMATE = 5  # where the logits are the peak, an estimate can be four times too high
_MARGIN = 1.03  # over the highest of several steps, which already has most of the variation between runs in it
_STEPS = 10  # without XLA the order of operations varies, and only some steps reach the highest peak


def checkpoint(model: keras.Model, policy: Policy = True) -> keras.Model:
    """A model with the layers, weights and compile settings of `model` that trains in less memory.

    `model` is left as it was. The policy changes memory and time, and nothing else:

    - False keeps everything.
    - "speed" keeps convolution and matmul outputs, and recomputes the cheap operations between them.
    - True recomputes block by block, for at most one extra forward pass.
    - "memory" nests recomputation, for the lowest peak. Attention, and the logits of a large vocabulary, run a few
      rows at a time.
    - A list of layer names keeps those layers' outputs, and recomputes between them.
    - A `Budget` takes the fastest plan that fits.

    Print the result's `plan` to see what it does.

    >>> from keras import layers
    >>> plain = keras.Sequential([keras.Input((8,)), layers.Dense(64), layers.ReLU(), layers.Dense(1)])
    >>> checkpoint(plain).layers == plain.layers
    True
    """
    try:
        return with_policy(model, policy)
    except BudgetError as refusal:
        assert isinstance(policy, Budget)
        if not _may_fit(model, policy, refusal):
            raise
        return with_policy(model, _measured(model, policy, refusal))


def _may_fit(model: keras.Model, budget: Budget, refusal: BudgetError) -> bool:
    """Whether real steps could overturn the refusal, and can be taken here."""
    if budget.workload is not None or replicas.is_spread(model):
        return False
    at_risk = budget.memory if devices.has_gpu() else refusal.smallest  # a GPU raises an error, and a host kills us
    is_near = max(refusal.fixed, refusal.smallest / _WORST_ESTIMATE) < budget.memory
    return is_near and at_risk < machine.free_memory()


def _measured(model: keras.Model, budget: Budget, refusal: BudgetError) -> Budget:
    """The budget, tied to a named policy whose step was seen to fit in it."""
    smallest, tried = float(refusal.smallest), []
    spec = dataclasses.replace(budget, optimizer=budget.optimizer or (None if model.compiled else "adam"))
    for policy in _TRIED_POLICIES:
        _log.warning("No plan fits %r by the estimate, so real steps are taken under %r.", budget, policy)
        try:
            step = trace_step(with_policy(model, policy, warn=False), budget.batch_size, spec)
            peak = profiling.measured(step, _STEPS).peak_bytes
        except (MemoryError, ValueError):  # it does not fit in this device, or the meter cannot take this step
            continue
        if peak * _MARGIN <= budget.memory:
            found = resolved(budget, model)
            assert found.workload is not None
            return dataclasses.replace(
                found, workload=dataclasses.replace(found.workload, measured=Measured(policy, peak))
            )
        tried.append(Measured(policy, peak))
        smallest = min(smallest, peak * _MARGIN**2)  # it is measured again when the user takes this figure
    raise BudgetError(budget, smallest, refusal.fixed, tried) from None
