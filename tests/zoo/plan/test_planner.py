"""The planner, on traces that are written by hand."""

import dataclasses
import itertools

import numpy as np
import pytest

from zoo.plan import nesting, planner, policies, report
from zoo.plan.costs import Device
from zoo.plan.layers import Layer, LayerGraph, ReceptiveField, Run
from zoo.plan.policies import Memory, NothingFits
from zoo.plan.segments import Keep, Replay, Tail, ThroughTime, Tiled, walk
from zoo.plan.tiles import Tiling
from zoo.plan.trace import Key, Kind, Loop, Needs, Node, Operation, Trace, Value

CPU, GPU = Device(), Device(gpu=True, xla=True)


def chain_of(widths, positions=(256,), path=lambda index: (f"layer{index}",)):
    """For each width a product and two pointwise layers. Tensor `n + 1` is the result of layer `n`."""
    values, nodes = [Value(0, (*positions, 16), 4, True)], []
    for index, width in enumerate(np.repeat(widths, 3).tolist()):
        x, y = values[-1], Value(index + 1, (*positions, width), 4, True)
        if index % 3:
            op = Operation(Kind.OTHER, [x], [y], Needs.OUTPUTS)
        else:
            op = Operation(Kind.OTHER, [x], [y], multiplications=x.size * width)
        nodes.append(Node(Key(index, path(index), 0), [op], ends=[path(index)]))
        values.append(y)
    return Trace(nodes, values[-1:])


def image_network(depth, side=2048):
    trace = chain_of([32] * depth, (1, side, side))
    values = [trace.nodes[0].operations[0].inputs[0], *(node.operations[0].outputs[0] for node in trace.nodes)]
    fields = [ReceptiveField(1, 1, 1), ReceptiveField(), ReceptiveField()] * depth
    layers = [Layer(f"layer{at}", (at,), (at + 1,), [field] * 2) for at, field in enumerate(fields)]
    shapes, sizes = {x.number: x.shape for x in values}, {x.number: x.bytes for x in values}
    return dataclasses.replace(trace, layers=LayerGraph(layers, [0], [len(layers)], shapes, sizes))


def planned(trace, policy, device=CPU, tiling=None):
    [plan] = planner.plan([trace], policy, device, tiling)
    return plan


def cost(plan):
    return plan.chain.cost(plan.segments)


def random_widths(seed, count):
    return np.random.default_rng(seed).integers(4, 64, count)


@pytest.mark.parametrize("device", [CPU, GPU])
@pytest.mark.parametrize("seed", range(5))
def test_a_stronger_policy_never_takes_more_memory(seed, device):
    trace = chain_of(random_widths(seed, 16))
    peaks = [cost(planned(trace, policy, device)).working for policy in ("memory", True, "speed", False)]
    assert all(stronger <= 1.03 * weaker for stronger, weaker in itertools.pairwise(peaks))
    assert peaks[1] < 0.7 * peaks[3]


def test_the_peak_under_true_grows_with_the_root_of_the_depth():
    shallow, deep = (cost(planned(chain_of([32] * depth), True)).working for depth in (16, 64))
    assert deep / shallow == pytest.approx(2, rel=0.2)


def test_true_repeats_at_most_one_pass_and_keeps_the_last_segments():
    plan = planned(chain_of([64] * 20 + [8] * 10), True)
    assert isinstance(plan.segments[-1], Tail)
    assert 0.5 < report.of([plan], 256).extra_passes < 1


def test_the_depth_of_a_call_makes_no_difference():
    flat, nested = (chain_of([32] * 12, path=lambda at, own=own: (*own, f"layer{at}")) for own in ((), ("a", "b")))
    assert planned(flat, True).segments == planned(nested, True).segments


def test_names_cut_at_any_depth():
    trace = chain_of([32] * 4, path=lambda index: ("encoder", f"block{index // 6}", f"layer{index % 6}"))
    assert [each.stop for each in planned(trace, ("layer2",)).segments] == [3, 9, 12]
    assert [each.stop for each in planned(trace, ("block1/layer2",)).segments] == [9, 12]


def test_a_loop_that_cannot_be_repeated_is_in_no_replay():
    trace = chain_of([32] * 8)
    loop = trace.nodes[10].operations[0]._replace(kind=Kind.LOOP, is_kept=True)
    trace.nodes[10] = dataclasses.replace(trace.nodes[10], operations=[loop])
    for policy in (True, "memory", ("layer20",)):
        replays = [each for each in walk(planned(trace, policy).segments) if isinstance(each, Replay)]
        assert replays
        assert not any(each.start <= 10 < each.stop for each in replays)


def test_a_very_long_trace_is_grouped_and_still_covered():
    trace = chain_of([8] * 1000, (4,))
    plan = planned(trace, True)
    assert plan.chain.count <= 1025
    assert [key for step in plan.chain.steps for key in step.keys] == [node.key for node in trace.nodes]


def test_budgets_fit_and_more_memory_never_buys_more_work():
    trace = chain_of(random_widths(0, 12), (65536,))
    with pytest.raises(NothingFits) as refusal:
        planned(trace, Memory(1))
    limits = np.geomspace(1, 5, 8) * refusal.value.smallest
    costs = [cost(planned(trace, Memory(limit))) for limit in limits]
    assert all(own.working < limit for own, limit in zip(costs, limits, strict=True))
    assert [own.extra for own in costs] == sorted((own.extra for own in costs), reverse=True)
    assert costs[0].extra > costs[-1].extra == 0


def test_tiles_are_chosen_where_they_lower_the_peak():
    trace = image_network(3)
    whole, tiled = (planned(trace, True, tiling=tiling) for tiling in (None, Tiling(256)))
    assert any(isinstance(each, Tiled) for each in walk(tiled.segments))
    assert cost(tiled).working < 0.5 * cost(whole).working


def test_a_budget_takes_tiles_only_if_it_must():
    trace = image_network(3)
    plain = cost(planned(trace, False)).working
    assert planned(trace, Memory(2 * plain)).segments == [Keep(0, 9)]
    assert any(step.run for step in planned(trace, Memory(plain / 4)).chain.steps)


def test_a_runs_overlap_adds_up_and_an_obstacle_is_named():
    graph = image_network(3).layers
    assert Run.of(graph, 0, 9, 64).overlap == 6
    graph.layers[4] = dataclasses.replace(graph.layers[4], obstacle="needs the whole image")
    assert Run.of(graph, 0, 9, 64) == "'layer4' needs the whole image"


def every_plan(links):
    """Each way to run a chain: its first link in one of its own ways, or some of its first links replayed."""
    if not links:
        yield []
        return
    for way, rest in itertools.product(links[0].ways, every_plan(links[1:])):
        yield [*way, *rest]
    for split in range(1, len(links)):
        for inside, rest in itertools.product(every_plan(links[:split]), every_plan(links[split:])):
            yield [Replay(tuple(inside)), *rest]


@pytest.mark.parametrize("seed", range(4))
def test_nested_replays_match_brute_force(seed):
    chain = planned(chain_of(random_widths(seed, 5)), False).chain
    links = nesting.coarsened(chain, policies.budget_links(chain), 5)
    costs = [chain.cost(plan) for plan in every_plan(links)]
    table = nesting.Table(chain, links, 1.01 * max(own.working for own in costs))

    def best(memory):
        return min((own.extra for own in costs if own.working <= memory), default=np.inf)

    answers = set()
    for slots in range(0, nesting.SLOTS + 1, 50):
        extra = table.extra[slots]
        # The table rounds each link up to a whole slot.
        assert best(slots * table.slot) <= extra * (1 + 1e-9) <= best((slots - 6) * table.slot) * (1 + 2e-9)
        if np.isfinite(extra):
            found = chain.cost(table.segments(slots))
            assert found.working <= slots * table.slot
            assert found.extra == pytest.approx(extra)
            answers.add(extra)
    assert len(answers) > 2


def recurrent(depth, steps, saved=8):
    """Loops over a sequence, each of which keeps `saved` tensors of the size of its state for every step."""
    states = [Value(-at, (256, 16), 4, True) for at in range(1, saved + 1)]
    loop = Loop(steps, [Operation(Kind.OTHER, states, states, Needs.OUTPUTS)], states[0].bytes, is_divisible=True)
    values = [Value(at, (steps or 1, 256, 16), 4, True) for at in range(depth + 1)]
    ops = [Operation(Kind.LOOP, [x], [y], loops=[loop]) for x, y in itertools.pairwise(values)]
    return Trace([Node(Key(at, (f"loop{at}",), 0), [op]) for at, op in enumerate(ops)], values[-1:])


def test_a_budget_replays_as_few_loops_through_time_as_it_must():
    trace, sequence = recurrent(4, 800), 800 * 256 * 16 * 4
    plain = planned(trace, False)
    assert plain.chain.kept(0, 4) >= 4 * 8 * sequence
    counts = []
    for limit in (50, 36, 26, 10):
        plan = planned(trace, Memory(limit * sequence))
        assert plan.chain.cost(plan.segments).working < limit * sequence
        counts.append(round(plan.chain.cost(plan.segments).extra / plain.chain.work(0, 1)))
    assert counts == [0, 1, 2, 4]
    assert "through time, 10 of 800 steps at once" in str(report.of([plan], 1))


def test_which_policies_go_through_time():
    def count(trace, policy):
        return sum(isinstance(each, ThroughTime) for each in walk(planned(trace, policy).segments))

    assert [count(recurrent(2, 800), policy) for policy in (False, "speed", True, "memory")] == [0, 0, 2, 2]
    assert count(recurrent(2, 2, saved=1), "memory") == 0
    assert count(recurrent(1, None), True) == 1
    with pytest.raises(ValueError, match="'loop0' runs a loop whose number of steps is not known"):
        planned(recurrent(1, None), Memory(2**40))
