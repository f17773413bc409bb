"""Budgets that take slices of the batch, in real steps."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import layers, ops

import zoo
from benchmarks import race
from benchmarks.pages import Row
from benchmarks.section import Part, mib, section
from benchmarks.sections import meter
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


def _compared(name: str, plain: keras.Model, model: keras.Model, x: np.ndarray, y: np.ndarray) -> Row:
    expected, actual = _change(plain, x, y), _change(model, x, y)
    return {
        "Model": name,
        "Batch": f"{len(x):,}",
        "Budget, MiB": mib(model.policy.memory),
        "Peak, MiB": mib(meter.fit_peak(model, x, y, None, 1)),
        "Slices": f"{model.plan.rows[0].layers}, {model.plan.rows[0].action}",
        "Update apart": f"{np.linalg.norm(actual - expected) / np.linalg.norm(expected):.0e}",
    }


def _seconds(model: keras.Model, x: np.ndarray, y: np.ndarray, batch_size: int) -> float:
    start = time.perf_counter()
    for first in range(0, len(x), batch_size):
        model.train_on_batch(x[first : first + batch_size], y[first : first + batch_size])
    return time.perf_counter() - start


def _contrastive() -> list[Row]:
    plain, memory = _tower(), "96MiB"
    plain.compile("sgd", _in_batch_negatives, jit_compile=False)
    whole = _largest_whole(plain, memory)
    x = np.random.default_rng(0).integers(1000, size=(16 * whole, 32), dtype="int32")
    y = np.zeros(len(x), "float32")
    model = zoo.checkpoint(plain, zoo.Budget(memory, len(x), targets=y[:1]))
    row = _compared(f"A text tower, of which {whole} examples fit whole", plain, model, x, y)
    plain.train_on_batch(x[:whole], y[:whole])
    rounds = [(_seconds(model, x, y, len(x)), _seconds(plain, x, y, whole)) for _ in range(ROUNDS)]
    return [{**row, "Time": race.ratio(*zip(*rounds, strict=True))}]


def _densenet() -> list[Row]:
    plain = zoo.densenet121(input_shape=(32, 32, 3), classes=10, classifier_activation=None)
    plain.compile("sgd", meter.SPARSE(), jit_compile=False)
    x, y = np.random.default_rng(0).normal(size=(1024, 32, 32, 3)).astype("float32"), np.arange(1024) % 10
    return [_compared("DenseNet-121, 32×32", plain, zoo.checkpoint(plain, zoo.Budget("400MiB", len(x))), x, y)]


@section("slices")
def slices() -> Iterator[Part]:
    """Batches that fit only in slices.

    Real steps with SGD, in float32 and graph mode. The peak is the allocator's under `fit`, with the variables and the
    batch. "Update apart" is the distance between the changes that one step makes to the weights and moving statistics
    under the budget and in the plain model, over the size of the plain change. DenseNet has live batch norm, through
    which rounding alone moves an update.

    The text tower has a contrastive loss with in-batch negatives. Its batch is 16 times the largest that the budget
    holds without slices. Its time is against that of the plain model for the same examples in 16 batches: the median
    and the range of three rounds, in which the two took turns.
    """
    yield "densenet", _densenet
    yield "contrastive", _contrastive


@section("budgets")
def budgets() -> Iterator[Part]:
    """Ten budgets for each of five models, from the least that works to the plain model's peak.

    The models and the peak under `fit` are those of the next section, over three steps. The budgets are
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
