"""The sections of Keras's JAX backend."""

import functools
import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import version
from typing import Any

import keras
import numpy as np

import zoo
from benchmarks import backbones, sequences
from benchmarks.gpu import large_inputs
from benchmarks.gpu.subjects import ALL_SUBJECTS, JAX, POLICIES, REMAT, STOCK, SUBJECTS, TITLES, Subject, compared
from benchmarks.pages import Row
from benchmarks.section import VERSIONS, Part, mib, section
from benchmarks.sections.any_model import backbone_rows
from zoo.backend.jax import work
from zoo.memory import TracedStep, devices, largest, trace_step

CARD = "H100"
TOOLS = (STOCK, REMAT, JAX, *POLICIES)
_TORCH_NEEDS = {"densenet121": "timm", "resnet50": "timm", "bert": "transformers"}


def _figures(step: TracedStep) -> dict[str, float]:
    return {"bytes": step.measure().peak_bytes, **vars(work.of(step.function.compiled(step.symbols()).as_text()))}


@section("jax-plans", finish=compared)
def jax_plans() -> Iterator[Part]:
    """On JAX: the H100 compiler's plan for each tool.

    **These figures are a compiler's plan, not a run.** The networks, the blocks and the columns are those of the
    section above, and the MiB are what `zoo.profile(model, card="H100")` reports. Both peers recompute the same blocks
    of stock Keras layers. Neither can take a block that changes its state, so each gets the block's `stateless_call`,
    and the moving statistics and seeds are handed back by hand.
    """

    def measure(name: str, tool: str) -> list[Row]:
        subject = SUBJECTS[name]
        keras.utils.set_random_seed(0)
        step = trace_step(subject.model(tool), subject.batch_size, card=CARD, input_shape=subject.shape)
        if (program := step.function.traced(step.symbols()).lower().as_text()) not in found:
            found[program] = _figures(step)
        return [{"name": name, "tool": tool, "plans": {CARD: found[program]}}]

    found: dict[str, dict[str, float]] = {}  # two tools may give the same program, which takes long to compile
    tools = (STOCK, REMAT, JAX, "true", "memory")
    return ((f"{name}-{tool}", functools.partial(measure, name, tool)) for name in SUBJECTS for tool in tools)


@section("jax-tiles")
def jax_tiles() -> Iterator[Part]:
    """On JAX: the same networks in tiles.

    **These figures are a compiler's plan for an H100, not a run.** The networks and the columns are those of the
    section above, but the step also has Adam's state and update. ResNet-50 has one image of 3000×4000.
    """

    def planned(name: str, tile: int | None) -> dict[str, float]:
        batch_size, shape, _, _ = large_inputs.CASES[name]
        model = large_inputs.model(name, shape, tile)
        return _figures(trace_step(model, batch_size, card=CARD, input_shape=shape, optimizer="adam"))

    def measure(name: str, tile: int) -> list[Row]:
        return [large_inputs.compared(name, planned(name, None), planned(name, tile))]

    return ((name, functools.partial(measure, name, case.tile)) for name, case in large_inputs.CASES.items())


@section("jax-slices")
def jax_slices() -> Iterator[Part]:
    """On JAX: batches that fit in 12 GiB only in slices.

    **These figures are a compiler's plan, not a run.** Each is the step of `fit` in float32, under
    `zoo.Budget("12GiB", batch_size)`, compiled for an H100. DenseNet has live batch norm and SGD with momentum, and
    BERT has dropout and AdamW. The arithmetic is the multiplications of the compiled convolutions and matrix products
    for each example, against the plain model's at batch 8.
    """

    def measure(name: str, plain: keras.Model, shape: tuple[int, ...], batch_size: int, optimizer: Any) -> list[Row]:
        def compiled(model: keras.Model, size: int) -> tuple[float, float]:
            found = _figures(trace_step(model, size, card=CARD, input_shape=shape))
            return found["bytes"], found["multiplications"]

        plain.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model = zoo.checkpoint(plain, zoo.Budget("12GiB", batch_size, input_shape=shape, card=CARD))
        (peak, own), first = compiled(model, batch_size), model.plan.rows[0]
        sizes = {"Predicted, MiB": mib(model.plan.peak_bytes), "H100, MiB": mib(peak)}
        arithmetic = f"{own / batch_size / (compiled(plain, 8)[1] / 8):.2f}×"
        slices = f"{first.layers}, {first.action}"
        return [{"Model": name, "Batch": f"{batch_size:,}", **sizes, "Arithmetic": arithmetic, "Slices": slices}]

    def densenet() -> list[Row]:
        plain = zoo.densenet121(input_shape=(32, 32, 3), classes=10, classifier_activation=None)
        return measure("DenseNet-121, 32×32", plain, (32, 32, 3), 50_000, keras.optimizers.SGD(momentum=0.9))

    yield "densenet", densenet
    yield "bert", lambda: measure("BERT-base, 512 tokens", zoo.bert_base(classes=2), (512,), 4096, "adamw")


@section("jax-backbones")
def jax_backbones() -> Iterator[Part]:
    """On JAX: `zoo.checkpoint(model)` on KerasHub's backbones.

    The models and the columns are those of the section above. Each peak is the buffers that XLA lays
    out for this CPU, on which the steps then ran for their gradients.
    """
    return ((name, functools.partial(backbone_rows, name)) for name in backbones.BACKBONES)


@section("jax-through-time")
def jax_through_time() -> Iterator[Part]:
    """On JAX: long sequences, replayed through time.

    The models and the columns are those of the section above. Each peak is the buffers that XLA lays out for this CPU,
    on which the steps then ran for their times.
    """
    return sequences.parts(True)


def llama(depth: int = 16) -> keras.Model:
    """With the sizes of Llama 3.2 1B, and random weights."""
    import keras_hub  # an optional extra

    sizes = {"hidden_dim": 2048, "intermediate_dim": 8192, "num_query_heads": 32, "num_key_value_heads": 8}
    backbone = keras_hub.models.Llama3Backbone(128_256, depth, tie_word_embeddings=True, dtype="bfloat16", **sizes)
    backbone.enable_lora(8)
    return keras_hub.models.Llama3CausalLM(backbone)


@section("jax-longest-text")
def jax_longest_text() -> Iterator[Part]:
    """On JAX: the longest text on which a Llama of 1B parameters trains in 80 GiB.

    **These figures are a compiler's plan, not a run.** KerasHub's `Llama3CausalLM` has the sizes of Llama 3.2 1B, its
    weights in bfloat16, and LoRA of rank 8. The step is that of `fit` with Adam on one text, compiled for an H100, and
    its attention is cuDNN's fused kernel. `keras.remat` is on each of the 16 blocks. Lengths go in steps of 1,024, and
    the search ends when a length at most 1% longer does not fit.
    """
    memory = 80 * 2**30

    def measure(tool: str, start: int) -> list[Row]:
        model = llama()
        for block in model.backbone.transformer_layers if tool == REMAT else ():
            block.call = functools.partial(_under_remat, block.call)
        model = zoo.checkpoint(model, POLICIES.get(tool, False))
        model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True), weighted_metrics=None)

        @functools.cache
        def peak_of(length: int) -> int | None:
            ones = np.ones((1, length), "int32")
            step: dict[str, Any] = {"sample": {"token_ids": ones, "padding_mask": ones}, "targets": ones, "card": CARD}
            try:
                return trace_step(model, 1, **step).measure().peak_bytes
            except MemoryError:
                return None

        length = largest(peak_of, memory, range(1024, 2**21, 1024), start, measured=False)
        row = {"Tool": TITLES[tool], "Tokens": f"{length:,}", "H100, MiB": mib(peak_of(length) or 0)}
        return [{**row, VERSIONS: f"KerasHub {version('keras-hub')}"}]

    starts = {STOCK: 2**16, REMAT: 2**17, "memory": 2**19}
    return ((tool, functools.partial(measure, tool, start)) for tool, start in starts.items())


def _under_remat(call: Any, x: Any, **options: Any) -> Any:
    return keras.remat(functools.partial(call, **options))(x)


@section("gpu-run")
def gpu_run(subjects: Mapping[str, Subject] | None = None, tools: tuple[str, ...] = TOOLS) -> Iterator[Part]:
    """Each tool's step, run on JAX and on PyTorch.

    One forward and backward pass of the networks of the compiler's plans above, in float32, and of an encoder
    in bfloat16 whose attention is cuDNN's fused kernel. "Planned" is the buffers of the executable that ran, with the
    workspace of the kernels that XLA chose. "Peak" is the allocator's, which has XLA's trials of kernels in it too.
    PyTorch runs eagerly. A time is the median of five steps, after a first one.

    "Exact" is the verdict of `zoo.verify` on two examples, with the relative error of the gradients. For PyTorch there
    is only that error, against its own plain step. Neither check uses TensorFloat-32.
    """
    if subjects is None and not devices.has_gpu():
        sys.exit("error: JAX finds no GPU. Install it with CUDA's libraries.")
    for name, subject in (subjects or ALL_SUBJECTS).items():
        for tool in (each for each in tools if name in SUBJECTS or each in POLICIES):
            yield f"{name}-{tool}", functools.partial(_on_jax, name, subject, tool)
        if name in SUBJECTS and importlib.util.find_spec(_TORCH_NEEDS.get(name, "torch")):
            yield f"{name}-torch", functools.partial(_on_torch, name, subject)


def _on_jax(name: str, subject: Subject, tool: str) -> list[Row]:
    command = [sys.executable, "-m", "benchmarks.gpu.run", name, tool, *map(str, (subject.batch_size, *subject.shape))]
    found = json.loads(subprocess.check_output(command))
    exact = f"{'yes' if found['ok'] else 'NO'} ({found['error']:.0e})" if "ok" in found else ""
    return [_row(subject, TITLES[tool], found["planned"], found["peak"], found["seconds"], exact)]


def _on_torch(name: str, subject: Subject) -> list[Row]:
    ways = {"plain": "PyTorch", "checkpointed": "PyTorch, checkpointed"}
    words = name, subject.batch_size, subject.shape[0], "cuda" if devices.has_gpu() else "cpu"
    command = [sys.executable, "-m", "benchmarks.pytorch.torch_peers", *map(str, words)]
    first, *lines = subprocess.check_output(command, input="\n".join([*ways] * 5), text=True).splitlines()
    found, seconds = json.loads(first), np.median(np.reshape(list(map(float, lines)), (-1, 2)), 0)
    cells = zip(ways, seconds, ["", f"({found['errors'][0]:.0e})"], strict=True)
    rows = [_row(subject, ways[way], None, found["peaks"][way], own, error) for way, own, error in cells]
    return [{**rows[0], VERSIONS: found["versions"]}, rows[1]]


def _row(subject: Subject, tool: str, plan: int | None, peak: int | None, seconds: float, exact: str) -> Row:
    sizes = {"Planned, MiB": "" if plan is None else mib(plan), "Peak, MiB": "" if peak is None else mib(peak)}
    return {"Network": subject.title, "Tool": tool, **sizes, "Step, ms": f"{1000 * seconds:.1f}", "Exact": exact}
