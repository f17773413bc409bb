"""What XLA's GPU compiler plans for each tool's step."""

import functools
from collections.abc import Iterator
from typing import Any

import zoo
from benchmarks.gpu import export, plans
from benchmarks.gpu.subjects import REMAT, STOCK, SUBJECTS, compared
from benchmarks.pages import Row
from benchmarks.section import VERSIONS, Part, mib, section


@section("gpu-plans", finish=compared)
def gpu_plans() -> Iterator[Part]:
    """On TensorFlow: the H100 compiler's plan for each tool.

    **These figures are a compiler's plan, not a run.** Each step is traced through the branches that a GPU takes, and
    XLA compiles it for an H100 that is not present. The MiB are the buffers that it lays out for
    one forward and backward pass in float32, with the weights, their gradients and the batch. cuDNN's workspace is not
    among them, because choosing kernels means running them.

    DenseNet-121 and ResNet-50 have batch 64 of 224×224, four blocks of BERT-base have batch 16 of 512 tokens with
    dropout, and CycleGAN's generator has one image of 1024×1024. The U-Nets are of stock Keras layers, 32 filters wide
    and four levels deep, at batch 2: on 1024×1024 with batch norm, and on 128×128×128 with instance norm.

    `keras.remat` is on each stem, dense layer, residual block, transformer block and U-Net stage. On TensorFlow it
    gets the moving statistics and dropout wrong, as the table above shows.

    A plan has no time, so two columns show the H100's work against stock Keras's. "Arithmetic" is the multiplications
    in convolutions and matrix products. "Written" is the bytes that kernels write, which sets the time of the cheap
    operations. The loss is a random projection of the output, so no tool has to run the very last block twice. "Leaner
    peers" names the checkpointed peers that take less memory on the H100.
    """

    def measure(name: str, tool: str) -> list[Row]:
        subject = SUBJECTS[name]
        found = plans.of_step(
            export.exported(lambda: subject.model(tool), subject.batch_size, input_shape=subject.shape)
        )
        return [
            {"name": name, "tool": tool, "plans": found["plans"], VERSIONS: f"the GPU compiler of JAX {found['jax']}"}
        ]

    tools = (STOCK, REMAT, "speed", "true", "memory")
    return ((f"{name}-{tool}", functools.partial(measure, name, tool)) for name in SUBJECTS for tool in tools)


@section("gpu-budgets")
def gpu_budgets() -> Iterator[Part]:
    """On a GPU: budgets against the compiler's plan.

    **These figures are a compiler's plan, not a run.** The networks are those of [the H100's plans](peers.md). Each
    budget is planned for a GPU under XLA, and its step, with SGD's update, is compiled for an H100. The prediction
    allows for cuDNN's workspace and the compiler's plan does not, so the prediction is usually the higher one.
    """

    def measure(name: str, memory: str) -> list[Row]:
        subject, built = SUBJECTS[name], []
        step: dict[str, Any] = {"input_shape": subject.shape, "optimizer": "sgd"}

        def build() -> Any:
            budget = zoo.Budget(memory, subject.batch_size, xla=True, **step)
            built.append(zoo.checkpoint(subject.ours(subject.shape), budget))
            return built[0]

        found = plans.of_step(export.exported(build, subject.batch_size, **step))
        planned, budget = found["plans"]["H100"]["bytes"], built[0].policy.memory
        sizes = {"Budget, MiB": budget, "Predicted, MiB": built[0].plan.peak_bytes, "H100, MiB": planned}
        row = {"Network": subject.title, **{column: mib(size) for column, size in sizes.items()}}
        return [
            {**row, "Inside": "yes" if planned <= budget else "NO", VERSIONS: f"the GPU compiler of JAX {found['jax']}"}
        ]

    budgets = {
        "resnet50": ("2GiB", "3GiB"),
        "bert": ("900MiB", "2GiB"),
        "generator": ("3GiB",),
        "unet2d": ("4GiB",),
        "unet3d": ("7GiB",),
    }
    return ((f"{name}-{size}", functools.partial(measure, name, size)) for name in budgets for size in budgets[name])
