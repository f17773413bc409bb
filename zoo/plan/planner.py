"""The planner: a pure function from the traces of a step and a policy to a plan."""

import dataclasses
from collections.abc import Sequence

from zoo.plan import costs, policies, tiles
from zoo.plan.chain import Chain
from zoo.plan.costs import Device
from zoo.plan.policies import Memory, NothingFits, Policy
from zoo.plan.segments import Segment
from zoo.plan.tiles import Tiling
from zoo.plan.trace import Key, Trace

_WORTH_TILES = 0.9  # of the peak with whole logits


@dataclasses.dataclass(frozen=True)
class Plan:
    """For one forward and backward pass."""

    chain: Chain
    segments: Sequence[Segment]
    rows_in_tiles: bool  # whether attention and logits are
    keys: Sequence[Key]  # of the trace's nodes
    starts: Sequence[int]  # the first node of each step

    def working(self, trace: Trace, device: Device, loss_bytes: float) -> float:
        """The peak of its backward pass for the same nodes at another size, with all that a budget counts."""
        chain = _chain(trace, self.starts, device, self.rows_in_tiles, loss_bytes)
        if trace.layers and (runs := [step.run for step in self.chain.steps if step.run]):
            chain = tiles.with_runs(chain, trace.layers, runs)
        return chain.cost(self.segments).working


def plan(traces: Sequence[Trace], policy: Policy, device: Device, tiling: Tiling | None = None) -> list[Plan]:
    """One for each pass. "memory" tiles attention and logits. A budget tiles those, and images, if it must."""
    if policy is True:
        return [_with_logits_if_peak(trace, device, tiling) for trace in traces]
    refusals = []
    for in_tiles in (False, True) if isinstance(policy, Memory) else (policy == "memory",):
        plans, smallest = [], []
        for trace in traces:
            try:
                plans.append(_plan(trace, policy, device, tiling, in_tiles))
            except NothingFits as refusal:
                smallest.append(refusal.smallest)
        if not smallest:
            return plans
        refusals.append(max(smallest))
    raise NothingFits(min(refusals))


def _with_logits_if_peak(trace: Trace, device: Device, tiling: Tiling | None) -> Plan:
    whole = _plan(trace, True, device, tiling, in_tiles=False)
    tiled = _plan(trace, True, device, tiling, in_tiles=True) if trace.rows and trace.rows.logits else whole
    with_tiles, without = (each.chain.cost(each.segments).working for each in (tiled, whole))
    return tiled if with_tiles < _WORTH_TILES * without else whole


def _plan(trace: Trace, policy: Policy, device: Device, tiling: Tiling | None, in_tiles: bool) -> Plan:
    is_budget, starts = isinstance(policy, Memory), costs.grouped(trace, policy if isinstance(policy, tuple) else ())
    chain = _chain(trace, starts, device, in_tiles, policy.loss if isinstance(policy, Memory) else None)
    if is_budget and (unbounded := [step for step in chain.steps if step.is_unbounded]):
        name = "/".join(unbounded[0].keys[-1].path) or "call"
        raise ValueError(
            f"Cannot tell how much memory this model needs, since {name!r} runs a "
            "loop whose number of steps is not known. Give that loop maximum_iterations, or use a named policy."
        )
    if trace.layers and (tiling or (is_budget and in_tiles)):
        runs = tiles.chosen(chain, trace.layers, policy, tiling)
        chain = tiles.with_runs(chain, trace.layers, runs) if runs else chain
    return Plan(chain, policies.segments_for(chain, policy), in_tiles, [node.key for node in trace.nodes], starts)


def _chain(trace: Trace, starts: Sequence[int], device: Device, in_tiles: bool, loss_bytes: float | None) -> Chain:
    steps = costs.steps_of(trace, starts, device, trace.rows if in_tiles else None)
    return Chain(steps, [y.number for y in trace.outputs], device, loss_bytes)
