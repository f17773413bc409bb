"""The ways to save memory. Each gives the model to train in place of the plain one, and adds what it did to `notes`."""

import contextlib
import re

import zoo
from tests.differential import internals

# A budget is planned from shapes alone. At this batch, a tiny model's plans differ by more than a budget's margins.
_PLANNED_BATCH = 2**16


def _named(policy):
    return lambda d, network, plain, sample, notes: zoo.checkpoint(plain, policy)


def _names(d, network, plain, sample, notes):
    ends = [stage.end for stage in network.stages if stage.end]
    notes.append(f"names: {(names := d.some(dict.fromkeys(ends), 1, 2))}")
    return zoo.checkpoint(plain, names)


def _budget(d, network, plain, sample, notes):
    """The smallest that needs no slices, or one between that and the plain model's peak."""

    def within(memory):
        return internals.without_slices(plain, zoo.Budget(memory, _PLANNED_BATCH, sample=sample))

    try:
        return within(1)
    except zoo.BudgetError as refusal:
        memory = refusal.smallest
    if d.chance(0.3):
        memory += int(d.random.random() * max(within(2**60).plan.peak_bytes - memory, 0))
    notes.append(f"Budget({memory}, {_PLANNED_BATCH})")
    return within(memory)


def _slices(d, network, plain, sample, notes):
    policy = d.pick(False, False, True, "memory")
    notes.append(f"slices under {policy!r}")
    return internals.in_drawn_slices(d, plain, policy, sample)


def _recompute(d, network, plain, sample, notes):
    return network.model(zoo.Recompute)


def _streamed(d, plain, until, notes):
    policy, tile = d.pick(False, False, True, "speed", "memory"), d.random.randint(4, min(d.sides) // 2 + 1)
    model = zoo.checkpoint(plain, policy)
    notes.append(f"stream({tile}, until={until!r}) under {policy!r}")
    try:
        return zoo.stream(model, tile, until)
    except ValueError as refusal:
        if not (advice := re.search(r"Use a tile of at least (\d+)", str(refusal))):
            raise
    notes.append(advice[0])
    return zoo.stream(model, int(advice[1]), until)


def _stream(d, network, plain, sample, notes):
    return _streamed(d, plain, None, notes)


def _until(d, network, plain, sample, notes):
    """As far as zoo agrees to go, since whatever it takes to be local must be so. It cannot refuse the stem."""
    stem, *ends = [part.end for part in (*network.stages, network.heads[0].part) if part.end]
    for until in reversed(ends[: d.pick(None, None, -1)]):
        with _unless_refused(notes):
            return _streamed(d, plain, until, notes)
    return _streamed(d, plain, stem, notes)


@contextlib.contextmanager
def _unless_refused(notes):
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Cannot stream"):
            raise
        notes[-1] = str(error)


APPLY = {"True": _named(True), "speed": _named("speed"), "memory": _named("memory"), "names": _names}
APPLY |= {"budget": _budget, "Recompute": _recompute, "stream": _stream, "until": _until, "slices": _slices}
