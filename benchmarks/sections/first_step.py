"""The time until a model has taken its first step."""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Iterator

import keras
import numpy as np

import zoo
from benchmarks import race, stock
from benchmarks.pages import Row
from benchmarks.section import Part, section

ROUNDS = 2
POLICIES: tuple[bool | str, ...] = (False, True, "memory")
MODELS = {
    "ResNet50": functools.partial(keras.applications.ResNet50, weights=None),
    "A transformer of twelve blocks": functools.partial(stock.transformer, depth=12),
}


def _seconds(name: str, policy: bool | str) -> float:
    model = MODELS[name]()
    x, y = (np.ones((2, *each.shape[1:]), each.dtype) for each in (model.inputs[0], model.outputs[0]))
    start = time.perf_counter()
    model = zoo.checkpoint(model, policy) if policy else model
    model.compile("adam", "mse")
    model.train_on_batch(x, y)
    return time.perf_counter() - start


def _round(name: str) -> list[Row]:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return [{"name": name, "seconds": [pool.apply(_seconds, (name, policy)) for policy in POLICIES]}]


def _compared(rounds: list[Row]) -> list[Row]:
    rows = []
    for name in MODELS:
        plain, *others = zip(*(each["seconds"] for each in rounds if each["name"] == name), strict=True)
        ratios = {f"`{policy!r}`": race.ratio(own, plain) for policy, own in zip(POLICIES[1:], others, strict=True)}
        rows.append({"Model": name, "Plain, seconds": f"{statistics.median(plain):.1f}", **ratios})
    return rows


@section("first-step", finish=_compared)
def first_step() -> Iterator[Part]:
    """The first step, with planning and tracing.

    The time of `zoo.checkpoint`, `compile` and one `train_on_batch` with Adam at batch 2, in float32 and graph mode,
    each in a fresh process. The ratios are to the plain model's time: the mean and the range of two rounds.
    """
    names = enumerate(MODELS)
    return ((f"{at}-{number}", functools.partial(_round, name)) for at, name in names for number in range(ROUNDS))
