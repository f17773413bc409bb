"""Language models that were not written for the zoo, under `fit`. These sections need the `hub` extra."""

import csv
import dataclasses
import functools
import gc
import importlib.metadata
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import zoo
from benchmarks import stock
from benchmarks.gpu import export, plans
from benchmarks.pages import Row
from benchmarks.pytorch import with_torch
from benchmarks.section import VERSIONS, Part, mib, section
from zoo.backend import allocator, bytes_of
from zoo.memory import machine

GPT2 = "distilbert/distilgpt2"
RATE = 0.002
_PLAN = "H100 plan, MiB"


@dataclasses.dataclass(frozen=True)
class Fit:
    """Some steps of `fit`. The first also traces, so its peak and time are left out."""

    peak: int  # with the weights and the optimizer's state
    held: int  # those two
    seconds: float
    losses: list[float]
    accuracy: float
    changes: np.ndarray  # of all trainable weights


@dataclasses.dataclass(frozen=True)
class Task:
    build: Callable[[], keras.Model]
    tokens: np.ndarray  # (steps, batch, length + 1)
    optimizer: Callable[[], keras.Optimizer] = lambda: keras.optimizers.SGD(RATE)
    is_weighted: bool = True
    prompt: float = 0  # the share of each text, at its start, whose weights are zero

    def compiled(self, policy: bool | str) -> keras.Model:
        keras.utils.set_random_seed(0)
        model, loss = zoo.checkpoint(self.build(), policy), keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(self.optimizer(), loss, weighted_metrics=["accuracy"], jit_compile=False)
        return model

    def batches(self, model: keras.Model) -> tuple[Any, np.ndarray, np.ndarray]:
        x, y = self.tokens[..., :-1], self.tokens[..., 1:]
        weights = (
            np.random.default_rng(0).random(y.shape, "float32") if self.is_weighted else np.ones_like(y, "float32")
        )
        weights[..., : round(self.prompt * y.shape[-1])] = 0
        return {"token_ids": x, "padding_mask": np.ones_like(x)} if len(model.inputs) > 1 else x, y, weights

    def fits(self, policies: Sequence[bool | str]) -> dict[bool | str, Fit]:
        """The policies take each step by turns, so that a change in the machine's speed meets them all."""
        models = {policy: self.compiled(policy) for policy in policies}
        start, data = _flat(models[policies[0]]), self.batches(models[policies[0]])
        steps = {policy: list[tuple[int, float, float, float]]() for policy in policies}
        gc.collect()
        with allocator.one_free_block(machine.free_host_memory() // 2):
            for batch in tf.data.Dataset.from_tensor_slices(data):
                for policy, model in models.items():
                    steps[policy].append(_step(model, batch))

        def summary(policy: bool | str) -> Fit:
            model, (peaks, seconds, losses, accuracies) = models[policy], zip(*steps[policy], strict=True)
            held, took = (
                sum(map(bytes_of, [*model.variables, *model.optimizer.variables])),
                statistics.median(seconds[1:]),
            )
            return Fit(
                held + max(peaks[1:]), held, took, list(losses), statistics.mean(accuracies), _flat(model) - start
            )

        return {policy: summary(policy) for policy in policies}

    def fit(self, policy: bool | str) -> Fit:
        return self.fits([policy])[policy]

    def on_h100(self, policy: bool | str) -> tuple[int, str]:
        """The compiler's plan for the same step, and the versions."""
        x, y, weights = keras.tree.map_structure(lambda each: each[0], self.batches(self.build()))
        step = export.exported(lambda: self.compiled(policy), len(y), sample=x, targets=y, sample_weight=weights)
        found = plans.of_step(step)
        versions = f"KerasHub {importlib.metadata.version('keras-hub')}, the GPU compiler of JAX {found['jax']}"
        return found["plans"]["H100"]["bytes"], versions


def _step(model: keras.Model, data: Any) -> tuple[int, float, float, float]:
    """The peak, the seconds, the loss and the accuracy of `fit` on one batch."""
    marks: list[Any] = []

    def begin(batch: int, logs: Any) -> None:
        allocator.reset_peak()
        marks[:] = allocator.in_use(), time.perf_counter()

    def end(batch: int, logs: dict[str, float]) -> None:
        marks[:] = allocator.peak() - marks[0], time.perf_counter() - marks[1], logs["loss"], logs["accuracy"]

    meter = keras.callbacks.LambdaCallback(on_train_batch_begin=begin, on_train_batch_end=end)
    model.fit(tf.data.Dataset.from_tensors(data), callbacks=[meter], shuffle=False, verbose=0)
    return marks[0], marks[1], marks[2], marks[3]


def _flat(model: keras.Model) -> np.ndarray:
    return np.concatenate([weight.numpy().ravel() for weight in model.trainable_weights])


def _random_tokens(length: int, vocabulary: int, steps: int = 4, batch: int = 1) -> np.ndarray:
    return np.random.default_rng(0).integers(0, vocabulary, (steps, batch, length + 1), dtype="int32")


def _planned(task: Task, policy: bool | str, **names: str) -> list[Row]:
    """A part of its own, since it needs no quiet machine."""
    planned, versions = task.on_h100(policy)
    return [{**names, "Policy": f"`{policy!r}`", _PLAN: mib(planned), VERSIONS: versions}]


def _with_plans(rows: list[Row]) -> list[Row]:
    def name(row: Row) -> tuple[Any, ...]:
        return row.get("Model"), row.get("Library"), row["Policy"]

    planned = {name(row): row for row in rows if "Peak, MiB" not in row}
    return [row | planned.get(name(row), {}) for row in rows if "Peak, MiB" in row]


def _against_plain(policy: bool | str, own: Fit, plain: Fit) -> Row:
    row = {"Policy": f"`{policy!r}`", "Peak, MiB": mib(own.peak), "Beyond weights": mib(own.peak - own.held)}
    row |= {_PLAN: "", "Time": f"{own.seconds / plain.seconds:.2f}×", "Step, s": f"{own.seconds:.2f}"}
    errors = {
        "Loss": f"{np.abs(np.subtract(own.losses, plain.losses)).max():.0e}",
        "Accuracy": f"{abs(own.accuracy - plain.accuracy):.0e}",
        "Weights": f"{np.linalg.norm(own.changes - plain.changes) / np.linalg.norm(plain.changes):.0e}",
    }
    return {**row, **(errors if policy else {})}


def _with_lora() -> keras.Model:
    model = stock.hub_decoder("Gemma", 256_000)
    model.backbone.enable_lora(4)
    return model


@section("language-models", finish=_with_plans)
def language_models() -> Iterator[Part]:
    """Language models under `fit`.

    Steps on random tokens, in float32 and graph mode, with sample weights and a weighted accuracy. The policies take
    each step by turns, and a time is the median of all steps but the first. The models are in `benchmarks/stock.py`.
    They take four steps of SGD at batch 1, unless it says otherwise.

    - The decoder is of stock Keras layers: four blocks of width 256, 2,048 tokens and a vocabulary of 32,000.
    - "Nearly all head" is one such block of width 128, with 1,024 tokens, a vocabulary of 64,000 and ten steps.
    - KerasHub's Gemma has four blocks of width 256, 1,024 tokens, a vocabulary of 256,000, LoRA of rank 4 and Adam.
      With a prompt, the first three quarters of the targets have a weight of zero.
    - KerasHub's Llama has two blocks of width 384, a batch of 4 texts of 256 tokens, and a vocabulary of 100,000.
      The rule for a tile's size was chosen with the models above, and without this one and distilgpt2.

    The peak is that of this CPU's allocator, and "beyond weights" leaves out the weights and the optimizer's state.
    The H100's figure is **a compiler's plan for the same step, not a run**. The last three columns are differences from
    the plain run: the largest in any step's loss, that in the accuracy, and the relative one in the weights' change.
    """
    decoder = Task(lambda: stock.language_model(2048, 32_000), _random_tokens(2048, 32_000))
    gemma = Task(_with_lora, _random_tokens(1024, 256_000), keras.optimizers.Adam)
    tasks = {
        "Decoder": decoder,
        "Nearly all head": Task(lambda: stock.language_model(1024, 64_000, 1, 128), _random_tokens(1024, 64_000, 10)),
        "Gemma": gemma,
        "Gemma with a prompt": dataclasses.replace(gemma, prompt=0.75),
        "Llama": Task(lambda: stock.hub_decoder("Llama", 100_000, 2, 384), _random_tokens(256, 100_000, batch=4)),
    }

    def policies(name: str) -> list[bool | str]:
        return [False, *[True] * (name in ("Decoder", "Gemma")), "memory"]

    def measure(name: str) -> list[Row]:
        fits = tasks[name].fits(policies(name))
        return [{"Model": name, **_against_plain(p, own, fits[False])} for p, own in fits.items()]

    def spread() -> list[Row]:
        peaks = sorted(dataclasses.replace(decoder, tokens=decoder.tokens[:2]).fit("memory").peak for _ in range(10))
        found = f"{mib(peaks[0])} to {mib(peaks[-1])}"
        return [{"Model": "Decoder, ten runs of two steps", "Policy": "`'memory'`", "Peak, MiB": found}]

    yield from ((name, functools.partial(measure, name)) for name in tasks)
    yield "spread", spread
    for name in ("Decoder", "Gemma"):
        yield from (
            (f"{name}-{p}-H100", functools.partial(_planned, tasks[name], p, Model=name)) for p in policies(name)
        )


@section("distilgpt2", data="SST-2's folder in GLUE's layout", finish=_with_plans)
def distilgpt2(data: Path) -> Iterator[Part]:
    """Fine-tuning pretrained distilgpt2.

    Sixteen steps of SGD at batch 1, each on the next 512 tokens of the film reviews in SST-2's `dev.tsv` and then
    `test.tsv` (Socher et al., 2013), in float32. Dropout is off, so that both libraries compute the same function.
    The zoo's rows are KerasHub's model under `fit`, with the columns of the table above.
    The loss's difference is always from the plain Keras run. transformers has its default attention, which holds no
    attention matrix either, and its times are against its own plain step. The H100's figure is **a compiler's plan,
    not a run**.
    """

    import keras_hub

    policies: list[bool | str] = [False, "memory"]

    def build() -> keras.Model:
        return keras_hub.models.GPT2CausalLM(keras_hub.models.Backbone.from_preset(f"hf://{GPT2}", dropout=0.0))

    def measure() -> list[Row]:
        texts = [(data / name).read_text(encoding="utf-8").splitlines() for name in ("dev.tsv", "test.tsv")]
        rows = [row for lines in texts for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)]
        tokenizer = keras_hub.tokenizers.Tokenizer.from_preset(f"hf://{GPT2}")
        tokens = np.concatenate(tokenizer([row["sentence"] for row in rows])).astype("int32")
        task = Task(build, tokens[: 16 * 513].reshape(16, 1, 513), is_weighted=False)
        fits = task.fits(policies)

        def course(losses: list[float], seconds: float) -> Row:
            return {"Step, s": f"{seconds:.2f}", "First and last loss": f"{losses[0]:.4f}, {losses[-1]:.4f}"}

        result = [
            {"Library": "Keras", **_against_plain(policy, own, fits[False]), **course(own.losses, own.seconds)}
            for policy, own in fits.items()
        ]
        with tempfile.TemporaryDirectory() as folder:
            np.save(file := Path(folder, "tokens.npy"), task.tokens)
            runs = [json.loads(with_torch.run("transformers_gpt2.py", GPT2, file, RATE, on)) for on in (0, 1)]
        seconds = [statistics.median(run["seconds"][1:]) for run in runs]
        for policy, run, took in zip(("plain", "`gradient_checkpointing_enable()`"), runs, seconds, strict=True):
            row = {"Library": "transformers", "Policy": policy, "Peak, MiB": mib(run["peak"])}
            row["Time"] = f"{took / seconds[0]:.2f}×"
            row["Loss"] = f"{np.abs(np.subtract(run['losses'], fits[False].losses)).max():.0e}"
            result.append({**row, **course(run["losses"], took), VERSIONS: run["versions"]})
        return result

    yield "run", measure
    task = Task(build, _random_tokens(512, 50_000), is_weighted=False)
    yield from ((f"{p}-H100", functools.partial(_planned, task, p, Library="Keras")) for p in policies)
