"""BERT's memory and time, and its pretrained weights."""

import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import zoo
from benchmarks import stock
from benchmarks.compiled import planned_peaks
from benchmarks.page import Part, Row, mib, page
from benchmarks.pytorch import with_torch
from benchmarks.race import against_stock
from zoo.memory.child import measure_in_child
from zoo.memory.search import Growth
from zoo.memory.step import TracedStep
from zoo.memory.trace import trace_step
from zoo.recompute.api.model import with_policy

LENGTH = 512
TINY = "google/bert_uncased_L-2_H-128_A-2"
PRETRAINED = (TINY, "google-bert/bert-base-uncased", "google-bert/bert-base-cased")
PAIRS = [
    ("Ångström's naïve café, unbelievably, served 1,024 crêpes in 東京!", "Nobody ate them."),
    ("It fits.", "The second sentence of this pair is the longer one, so the first row gets no padding at all here."),
    ("Short", "too"),
]


def without_gradients(step: TracedStep) -> TracedStep:
    """The step with each weight's gradient reduced to a number as it appears.

    At a small batch the peak comes at the end of the backward pass, when all those gradients exist and the kept
    activations are gone, and its growth leaves the latter out. This puts it at the start, where a large batch has it.
    """
    traced = step.function

    def reduced(*batch: Any) -> list[Any]:
        return [tf.reduce_max(getattr(g, "values", g)) for g in traced(*batch)]

    function = tf.function(reduced, jit_compile=step.xla, autograph=False)
    return dataclasses.replace(step, function=function.get_concrete_function(*traced.structured_input_signature[0]))


def base_step(policy: bool | str | None, xla: bool) -> TracedStep:
    model = stock.bert() if policy is None else zoo.bert_base(classes=2, checkpoint=policy)
    return without_gradients(trace_step(model, None, input_shape=(LENGTH,), xla=xla))


@page("bert-base")
def base() -> Iterator[Part]:
    """BERT-base at length 512: memory for each added sample, and time.

    A forward and backward pass in float32 with dropout on, against the same network from stock Keras layers.
    The times are at batch 2, by the method of [DenseNet-BC-100](densenet-bc100.md), with five rounds in both modes.

    The growth is from batch 1 to batch 2, with each weight's gradient reduced to a number as it appears. That puts
    the peak at the start of the backward pass, where a large batch has it. Left whole, those gradients would put it at
    the end, and the growth would seem smaller than it is.

    XLA orders each size anew, and at such small batches its copies of the weights vary by more than the samples add. So
    its rows are the growth from batch 16 to batch 32 of the memory that it sets aside as it compiles. Those steps were
    compiled and not run.
    """

    def race(xla: bool) -> list[Row]:
        ours = zoo.bert_base(classes=2)
        return against_stock(stock.bert(), ours, [True, "memory"], 2, xla, input_shape=(LENGTH,), rounds=5)

    def growth(policy: bool | str | None, xla: bool) -> list[Row]:
        if xla:
            peaks = planned_peaks(functools.partial(base_step, policy, xla), (16, 32))
        else:
            step = base_step(policy, xla)
            peaks = {size: step.measure(size, steps=1, timed=False).peak_bytes for size in (1, 2)}
        name = "stock Keras" if policy is None else f"checkpoint={policy!r}"
        each = mib(Growth(peaks).bytes_per_example)
        return [{"Mode": "XLA, compiled" if xla else "graph", "Model": name, "For each sample, MiB": each}]

    for policy, xla in ((None, False), (True, False), ("memory", False), (True, True), ("memory", True)):
        yield f"growth-{policy}-{xla}", functools.partial(growth, policy, xla)
    yield from (("race", functools.partial(race, False)), ("race-xla", functools.partial(race, True)))


@page("bert-length")
def length() -> Iterator[Part]:
    """Memory against the length, under `checkpoint="memory"`.

    Two blocks of BERT-base's size, at batch 1, in float32 and graph mode with dropout on. Activations are the peak
    less the weights, with the gradients reduced as for [BERT-base](bert-base.md). A constant growth for each token
    means linear memory.
    """

    def measure() -> list[Row]:
        model = zoo.bert(depth=2, max_length=4096, vocabulary_size=64, classes=2, checkpoint="memory")
        rows, peaks = [], {}
        for tokens in (512, 1024, 2048, 4096):
            step = without_gradients(trace_step(model, 1, input_shape=(tokens,)))
            peaks[tokens] = step.measure(steps=1, cold=True).peak_bytes - step.held_bytes
            added = f"{Growth(peaks).bytes_per_example / 1024:.0f}" if len(peaks) > 1 else ""
            rows.append({"Length": tokens, "Activations, MiB": mib(peaks[tokens]), "For each added token, KiB": added})
        return rows

    yield "all", measure


@page("bert-large")
def large() -> Iterator[Part]:
    """BERT-large at length 512 in 12 GiB, under `checkpoint="memory"`.

    One real AdamW step in float32 with dropout on, in a fresh process whose allocator has a hard cap of 12 GiB. The
    largest batch was not run. It is the largest for which `zoo.Budget` finds a plan in 12 GiB, from shapes alone.
    """
    options: dict[str, Any] = {"input_shape": (LENGTH,), "optimizer": "adamw"}
    options["loss"] = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def run() -> list[Row]:
        step = trace_step(zoo.bert_large(classes=2, checkpoint="memory"), 16, **options)
        peak = measure_in_child(step, steps=1, cap="12GiB", cold=True).peak_bytes
        return [{"Batch": 16, "Is": "run under the cap", "Peak, MiB": mib(peak)}]

    def predict() -> list[Row]:
        plain, fits, fails, peak = zoo.bert_large(classes=2), 0, 512, 0
        while fails - fits > 1:
            size = (fits + fails) // 2
            try:
                fits, peak = size, with_policy(plain, zoo.Budget("12GiB", size, **options)).plan.peak_bytes
            except zoo.BudgetError:
                fails = size
        return [{"Batch": fits, "Is": "the predicted largest", "Peak, MiB": mib(peak)}]

    yield from (("run", run), ("predict", predict))


def from_transformers(weights: str) -> tuple[dict[str, np.ndarray], str]:
    """Its inputs and outputs for `PAIRS`, and its version."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "states.npz")
        versions = with_torch.run("transformers_states.py", weights, out, json.dumps(PAIRS))
        with np.load(out) as stored:
            return dict(stored), versions


@page("bert-pretrained")
def pretrained() -> Iterator[Part]:
    """Pretrained BERT against transformers.

    Three padded pairs of sentences, with accents, digits and Chinese characters, through each library's own tokenizer
    and model. `logits` are those of `masked_lm=True` and of `BertForMaskedLM`. The differences are the largest at any
    position, padding included. transformers runs in the Python that `TORCH_PYTHON` names, or else in this one.
    """

    def measure(weights: str) -> list[Row]:
        theirs, versions = from_transformers(weights)
        inputs = zoo.tokenizer(weights)(PAIRS)
        outputs = {**zoo.bert(weights=weights)(inputs), "logits": zoo.bert(weights=weights, masked_lm=True)(inputs)}
        same = all(np.array_equal(value, theirs[name]) for name, value in inputs.items())
        differences = {f"`{name}`": f"{abs(y.numpy() - theirs[name]).max():.1e}" for name, y in outputs.items()}
        return [{"Weights": weights, "Tokens": "equal" if same else "DIFFERENT", **differences, "Against": versions}]

    return ((str(index), functools.partial(measure, weights)) for index, weights in enumerate(PRETRAINED))
