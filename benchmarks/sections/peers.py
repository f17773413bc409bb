"""The zoo against the other ways to checkpoint, on the same work."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np

import zoo
from benchmarks import keras_peers, race
from benchmarks.pages import Row
from benchmarks.pytorch import with_torch
from benchmarks.section import VERSIONS, Part, mib, section
from zoo.memory.step import TracedStep
from zoo.memory.trace import trace_step

STOCK, REMAT, TORCH, TORCH_CHECKPOINT = "stock Keras", "`keras.remat`", "PyTorch", "PyTorch, checkpointed"
PLAIN = "`checkpoint=False`"
CHECKPOINTED = (REMAT, TORCH_CHECKPOINT)
POLICIES: tuple[bool | str, ...] = (False, "speed", True, "memory")
ROUNDS = 7
WRONG = 0.05  # the ceiling of `zoo.verify` in float32; a second mask or update is far above it

Errors = list[float | None]  # of the gradients and of the statistics' update, if there are any


@dataclasses.dataclass(frozen=True)
class Family:
    title: str
    ours: Callable[[], keras.Model]
    stock: Callable[[keras_peers.Tool], keras.Model]
    batch_size: int
    input_shape: tuple[int, ...]


FAMILIES = {
    "densenet121": Family("DenseNet-121", zoo.densenet121, keras_peers.densenet121, 8, (224, 224, 3)),
    "resnet50": Family("ResNet-50", zoo.resnet50, keras_peers.resnet50, 8, (224, 224, 3)),
    "bert": Family("BERT", functools.partial(zoo.bert, depth=4, classes=2), keras_peers.bert, 4, (512,)),
    "generator": Family("CycleGAN's generator", zoo.cyclegan_generator, keras_peers.generator, 1, (256, 256, 3)),
}


@section("peers")
def peers() -> Iterator[Part]:
    """On a CPU: memory, time, and whether the results are right.

    **These figures are a CPU's run,** with TensorFlow's default kernels for that CPU. Each is one forward and backward
    pass in float32: DenseNet-121 and ResNet-50 at batch 8 of 224×224, four blocks of BERT-base at batch 4 of 512 tokens
    with dropout, and CycleGAN's generator on one image of 256×256. TensorFlow runs in graph mode and PyTorch eagerly.
    All of a family take turns for seven rounds. The time is the median of the rounds' ratios to stock Keras, with its
    range. The peak is that of each framework's own allocator, with the weights and their gradients. TensorFlow's varies
    with the order of its operations, and is the highest of the rounds.

    `keras.remat` is `tf.recompute_grad`, here on each stem, dense layer (with its concatenation), residual block and
    transformer block. PyTorch's networks are timm's and transformers', with their own switches for checkpointing; its
    generator is cut like Keras's. It runs in the Python that `TORCH_PYTHON` names, or else in this one.

    `checkpoint=False` is the zoo's network with no recomputation. Its distance from stock Keras comes from the zoo's
    [CPU kernels](../docs/models.md#kernels), and is larger on a processor where TensorFlow leaves oneDNN off. What
    recomputation itself costs is the distance from that row.

    Gradients and statistics are compared with those of the same framework's plain model, from the same weights and
    seeds. The figure is the relative error, and counts as wrong above 0.05. The last column says whether a policy takes
    less memory than both checkpointed peers in no more time than `keras.remat`.
    """
    return ((name, functools.partial(compare, name)) for name in FAMILIES)


def compare(name: str) -> list[Row]:
    family = FAMILIES[name]
    steps, errors, peaks = dict[str, TracedStep](), dict[str, Errors](), dict[str, int]()
    seconds: dict[str, list[float]] = {}

    def enter(models: Mapping[str, keras.Model], plain: str) -> None:
        for key, model in models.items():
            steps[key] = trace_step(model, family.batch_size, input_shape=family.input_shape)
            if key != plain:
                pairs = zip(_results(models[plain], steps[plain]), _results(model, steps[key]), strict=True)
                errors[key] = [float(np.linalg.norm(b - a) / np.linalg.norm(a)) if a.any() else None for a, b in pairs]

    with with_torch.talking_to("torch_peers.py", name, family.batch_size, family.input_shape[0]) as (found, ask):
        ways = {TORCH: "plain", TORCH_CHECKPOINT: "checkpointed"}
        peaks |= {key: found["peaks"][way] for key, way in ways.items()}
        errors[TORCH_CHECKPOINT] = found["errors"]
        enter({key: _seeded(family.stock, keras.remat if key == REMAT else None) for key in (STOCK, REMAT)}, STOCK)
        ours = family.ours()
        enter({f"`checkpoint={policy!r}`": zoo.checkpoint(ours, policy) for policy in POLICIES}, PLAIN)
        timers = {key: functools.partial(ask, way) for key, way in ways.items()}
        timers |= {key: functools.partial(_seconds, step, peaks, key) for key, step in steps.items()}
        for _ in range(ROUNDS):
            for key, timer in timers.items():
                time.sleep(0.2)  # the threads of the one before spin for a while
                seconds.setdefault(key, []).append(timer())
    rows = [
        {
            "Family": family.title,
            "Tool": key,
            "Peak, MiB": mib(peaks[key]),
            "Time": race.ratio(seconds[key], seconds[STOCK]),
            **dict(zip(("Gradients", "Statistics"), map(_verdict, errors.get(key, [None, None])), strict=True)),
            "Against the peers": _outcome(key, peaks, seconds) if key.startswith("`checkpoint") else "",
        }
        for key in seconds
    ]
    return [{**rows[0], VERSIONS: found["versions"]}, *rows[1:]]


def _seeded(build: Callable[[keras_peers.Tool], keras.Model], tool: keras_peers.Tool) -> keras.Model:
    keras.utils.set_random_seed(0)
    return build(tool)


def _seconds(step: TracedStep, peaks: dict[str, int], key: str) -> float:
    measured = step.measure(steps=1)
    peaks[key] = max(peaks.get(key, 0), measured.peak_bytes)
    assert measured.step_seconds is not None
    return measured.step_seconds


def _results(model: keras.Model, step: TracedStep) -> list[np.ndarray]:
    """The gradients of one step, and what it adds to the moving statistics."""

    def joined(tensors: list) -> np.ndarray:
        return np.concatenate([[0], *(keras.ops.convert_to_numpy(x).ravel() for x in tensors)], dtype=np.float32)

    with step.preserved():
        before = joined(model.non_trainable_weights)
        return [joined(step.run(step.batch())), joined(model.non_trainable_weights) - before]


def _verdict(error: float | None) -> str:
    return "" if error is None else f"{'**wrong**' if error > WRONG else 'right'} ({error:.1g})"


def _outcome(key: str, peaks: Mapping[str, int], seconds: Mapping[str, list[float]]) -> str:
    memory = peaks[key] / min(peaks[peer] for peer in CHECKPOINTED)
    slower = statistics.median(np.divide(seconds[key], seconds[REMAT]))
    return f"{'**yes**' if memory < 1 and slower <= 1 else 'no'}: {memory:.2f}× the memory, {slower:.2f}× the time"
