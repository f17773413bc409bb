"""A plan in terms of the keys of its nodes, by which it fits any later run of the same code."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from zoo.backend.interface import How, Segment
from zoo.plan import segments
from zoo.plan.layers import Run
from zoo.plan.loops import Stretches
from zoo.plan.planner import Plan
from zoo.plan.trace import Key, LayerPolicy

_HOW = {segments.Replay: How.REPLAY, segments.CheapReplay: How.CHEAP_REPLAY, segments.Tail: How.TAIL}


@dataclasses.dataclass
class Schedule:
    default: LayerPolicy = False  # for a composite layer that the plan does not know
    names: Sequence[str] = ()  # of the layers after which the user wants a cut
    products: Collection[Key] | None = None  # see `Recorder.products`
    policies: dict[Key, LayerPolicy] = dataclasses.field(default_factory=dict)  # of the composite layers
    groups: list[tuple[Key, Key, How]] = dataclasses.field(default_factory=list)  # with their first and last nodes
    outermost: dict[Key, bool] = dataclasses.field(default_factory=dict)  # where each begins: whether it is a replay
    runs: list[Run] = dataclasses.field(default_factory=list)
    loops: dict[Key, Stretches] = dataclasses.field(default_factory=dict)  # the nodes that are replayed through time

    def add(self, plan: Plan) -> None:
        steps = plan.chain.steps
        self.runs += [step.run for step in steps if step.run]
        for segment in segments.walk(plan.segments):
            if isinstance(segment, segments.Delegated):
                self.policies[steps[segment.start].keys[0]] = segment.policy
            elif isinstance(segment, segments.ThroughTime) and (stretches := steps[segment.start].stretches):
                self.loops |= dict.fromkeys(steps[segment.start].keys, stretches)
            elif isinstance(segment, segments.Group):
                self.groups.append(
                    (steps[segment.start].keys[0], steps[segment.stop - 1].keys[-1], _HOW[type(segment)])
                )
        for outer in plan.segments:
            for each in outer.inside if isinstance(outer, segments.Tail | segments.CheapReplay) else [outer]:
                self.outermost[steps[each.start].keys[0]] = isinstance(each, segments.Replay | segments.ThroughTime)

    def fits(self, products: Collection[Key], spans: Mapping[Key, tuple[int, int]]) -> bool:
        return products == self.products and len(self.segments(spans)) == len(self.groups)

    def segments(self, spans: Mapping[Key, tuple[int, int]]) -> list[Segment]:
        known = (group for group in self.groups if group[0] in spans and group[1] in spans)
        return [Segment(spans[first][0], spans[last][1], how) for first, last, how in known]
