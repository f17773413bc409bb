"""Budgets that take slices of the batch, in real steps."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import zoo
from benchmarks import race
from benchmarks.page import Part, Row, mib, page
from benchmarks.pages import meter
from zoo.memory import largest
from zoo.views.model import with_policy

ROUNDS = 3


def _tower() -> keras.Model:
    x = tokens = keras.Input((32,), dtype="int32")
    x = layers.Embedding(1000, 64)(x)
    for _ in range(3):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16, dropout=0.1)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(256, "gelu")(x)))
    return keras.Model(tokens, layers.GlobalAveragePooling1D()(x))


def _in_batch_negatives(_: Any, embeddings: Any) -> Any:
    """Each text of the batch's first half belongs to the same one of its second half."""
    queries, documents = ops.split(ops.normalize(embeddings), 2)
    scores = 20 * queries @ ops.transpose(documents)
    return ops.sparse_categorical_crossentropy(ops.arange(ops.shape(scores)[0]), scores, from_logits=True)


def _largest_whole(plain: keras.Model, memory: str) -> int:
    def least(size: int) -> int:
        try:
            with_policy(plain, zoo.Budget(1, size))
        except zoo.BudgetError as refusal:
            return refusal.smallest
        raise AssertionError("No step fits in a byte.")

    return largest(least, zoo.Budget(memory).memory, range(2, 2**16, 2), 0, measured=False)


def _change(model: keras.Model, x: Any, y: Any) -> np.ndarray:
    """Of the weights and moving statistics in one step, which is then undone."""
    before = [variable.numpy() for variable in model.variables]
    model.train_on_batch(x, y)
    pairs = list(zip(model.variables, before, strict=True))
    change = np.concatenate([np.ravel(variable.numpy() - old) for variable, old in pairs if old.dtype.kind == "f"])
    for variable, old in pairs:
        variable.assign(old)
    return change


def _compared(name: str, plain: keras.Model, memory: str, x: np.ndarray, y: np.ndarray, timed_at: int) -> list[Row]:
    model = zoo.checkpoint(plain, zoo.Budget(memory, len(x), targets=y[:1]))
    expected, actual = _change(plain, x, y), _change(model, x, y)
    peak = meter.fit_peak(model, x, y, None, steps=1)
    plain.train_on_batch(x[:timed_at], y[:timed_at])
    seconds: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for own, each, size in zip(seconds, (model, plain), (len(x), timed_at), strict=True):
            start = time.perf_counter()
            for _ in range(turns := len(x) // size):
                each.train_on_batch(x[:size], y[:size])
            own.append((time.perf_counter() - start) / turns / size)
    return [
        {
            "Model": name,
            "Batch": f"{len(x):,}",
            "Budget, MiB": mib(model.policy.memory),
            "Peak, MiB": mib(peak),
            "Slices": f"{model.plan.rows[0].layers}, {model.plan.rows[0].action}",
            "Update apart": f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.0e}",
            "Time for each example": f"{race.ratio(*seconds)} of batch {timed_at:,}",
        }
    ]


def _contrastive() -> list[Row]:
    plain, memory = _tower(), "96MiB"
    plain.compile("sgd", _in_batch_negatives, jit_compile=False)
    whole = _largest_whole(plain, memory)
    x = np.random.default_rng(0).integers(1000, size=(16 * whole, 32), dtype="int32")
    return _compared(f"A text tower, of which {whole} fit whole", plain, memory, x, np.zeros(len(x), "float32"), whole)


def _classifier(name: str, build: Callable[[], keras.Model], size: int, memory: str) -> list[Row]:
    plain = build()
    plain.compile("sgd", meter.SPARSE(), jit_compile=False)
    x = np.random.default_rng(0).normal(size=(size, *plain.input_shape[1:])).astype("float32")
    return _compared(name, plain, memory, x, np.arange(size) % 10, size)


@page("slices")
def slices() -> Iterator[Part]:
    """Batches that fit only in slices.

    Real steps with SGD, in float32 and graph mode. The peak is the allocator's under `fit`, with the variables and the
    batch. "Update apart" is the distance between the changes that one step makes to the weights and moving statistics
    under the budget and in the plain model, over the size of the plain change. The times are the median and the range
    of three rounds in which the two took turns, against the plain model at the batch that is named.

    The text tower has a contrastive loss with in-batch negatives. Its batch is 16 times the largest that the budget
    holds without slices. DenseNet has live batch norm, through which rounding alone moves an update.
    """
    logits: dict[str, Any] = {"classes": 10, "classifier_activation": None}
    densenet = functools.partial(zoo.densenet121, input_shape=(32, 32, 3), **logits)
    yield "contrastive", _contrastive
    yield "densenet", functools.partial(_classifier, "DenseNet-121, 32×32", densenet, 1024, "600MiB")


@page("budgets")
def budgets() -> Iterator[Part]:
    """Ten budgets for each of five models, from the least that works to the plain model's peak.

    The models and the peak under `fit` are those of [the meter's page](fit.md), over three steps. The budgets are
    evenly spaced on a scale of logarithms. The extra work is the planner's estimate, in forward passes.
    """

    def measure(name: str, number: int) -> list[Row]:
        plain, batch, step, least, most = prepared(name)
        memory = round(least * (most / least) ** (number / 9))
        model = zoo.checkpoint(plain, zoo.Budget(memory, len(batch[1]), **step))
        peak, first = meter.fit_peak(model, *batch, 3), model.plan.rows[0]
        sizes = {"Budget, MiB": memory, "Predicted, MiB": model.plan.peak_bytes, "`fit`, MiB": peak}
        return [
            {
                "Model": f"{name}, batch {len(batch[1]):,}",
                **{column: f"{size / 2**20:,.1f}" for column, size in sizes.items()},
                "Inside": "yes" if peak <= memory else "NO",
                "Slices": first.layers if "slices" in first.action else "",
                "Extra work": f"{model.plan.extra_passes:.2f}",
            }
        ]

    @functools.lru_cache(maxsize=1)
    def prepared(name: str) -> tuple[keras.Model, tuple[Any, Any, Any], dict[str, Any], float, float]:
        case = (meter.CALIBRATION | meter.HELD_OUT)[name]
        batch = case.batch(plain := case.compiled())
        step: dict[str, Any] = dict(zip(("sample", "targets", "sample_weight"), batch, strict=True))
        try:
            zoo.checkpoint(plain, zoo.Budget(1, case.batch_size, **step))
        except zoo.BudgetError as refusal:
            return plain, batch, step, refusal.smallest, meter.fit_peak(plain, *batch, 3)
        raise AssertionError("No step fits in a byte.")

    names = ("BERT, two blocks", "MLP with its own step", "GRU", "Autoencoder", "2-D U-Net")
    return (
        (f"{index}-{number}", functools.partial(measure, name, number))
        for index, name in enumerate(names)
        for number in range(10)
    )
