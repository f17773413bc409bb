"""The networks of the GPU benchmarks, and the tools that are compared on each."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import layers

import zoo
from benchmarks import keras_peers, stock
from benchmarks.pages import Row
from benchmarks.section import mib

STOCK, REMAT, JAX = "stock", "remat", "jax-checkpoint"
POLICIES: dict[str, bool | str] = {"false": False, "speed": "speed", "true": True, "memory": "memory"}
TITLES = {STOCK: "stock Keras", REMAT: "`keras.remat`", JAX: "`jax.checkpoint`"}
TITLES |= {tool: f"`checkpoint={policy!r}`" for tool, policy in POLICIES.items()}


@dataclasses.dataclass(frozen=True)
class Subject:
    title: str
    batch_size: int
    shape: tuple[int, ...]  # of one example
    ours: Callable[[tuple[int, ...]], keras.Model]
    stock: Callable[[Any, tuple[int, ...]], keras.Model]  # from Keras's layers, with a tool on each block or with None

    def model(self, tool: str, shape: tuple[int, ...] | None = None) -> keras.Model:
        if tool in POLICIES:
            return zoo.checkpoint(self.ours(shape or self.shape), POLICIES[tool])
        return self.stock({STOCK: None, REMAT: keras.remat, JAX: _jax_checkpoint}[tool], shape or self.shape)


def _jax_checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    import jax

    return jax.checkpoint(function)


def _in_bfloat16(shape: tuple[int, ...]) -> keras.Model:
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        return stock.transformer(2, 256, shape[0], dropout=0)
    finally:
        keras.config.set_dtype_policy(before)


def _unet(title: str, shape: tuple[int, ...], norm: Callable[[], keras.Layer]) -> Subject:
    leaky = functools.partial(layers.LeakyReLU, 0.01)
    options: dict[str, Any] = {"widths": (32, 64, 128, 256), "classes": 3, "norm": norm, "activation": leaky}
    return Subject(
        title,
        2,
        shape,
        lambda shape: stock.unet(shape=shape, **options),
        lambda tool, shape: keras_peers.unet(tool, shape=shape, **options),
    )


SUBJECTS = {
    "densenet121": Subject(
        "DenseNet-121",
        64,
        (224, 224, 3),
        lambda shape: zoo.densenet121(input_shape=shape),
        lambda tool, shape: keras_peers.densenet121(tool, shape[0]),
    ),
    "resnet50": Subject(
        "ResNet-50",
        64,
        (224, 224, 3),
        lambda shape: zoo.resnet50(input_shape=shape),
        lambda tool, shape: keras_peers.resnet50(tool, shape[0]),
    ),
    "bert": Subject(
        "BERT",
        16,
        (512,),
        lambda _: zoo.bert(depth=4, classes=2),
        lambda tool, shape: keras_peers.bert(tool, length=shape[0]),
    ),
    "generator": Subject(
        "CycleGAN's generator",
        1,
        (1024, 1024, 3),
        lambda shape: zoo.cyclegan_generator(input_shape=shape),
        lambda tool, shape: keras_peers.generator(tool, shape[0]),
    ),
    "unet2d": _unet("2-D U-Net", (1024, 1024, 3), layers.BatchNormalization),
    "unet3d": _unet("3-D U-Net", (128, 128, 128, 1), functools.partial(layers.GroupNormalization, -1)),
}
ALL_SUBJECTS = SUBJECTS | {
    "fused": Subject("Fused attention", 2, (4096,), _in_bfloat16, lambda _, shape: _in_bfloat16(shape))
}


def work_against(reference: Mapping[str, float], plan: Mapping[str, float]) -> Row:
    columns = {"Arithmetic": "multiplications", "Written": "bytes_written"}
    return {column: f"{plan[key] / reference[key]:.2f}×" for column, key in columns.items()}


def compared(rows: list[Row]) -> list[Row]:
    """A section's rows, from the compiler's figures for each network and tool."""
    found = {(row["name"], row["tool"]): row.pop("plans") for row in rows}
    result = []
    for row in rows:
        own = found[name := row.pop("name"), tool := row.pop("tool")]
        cells = {"Network": SUBJECTS[name].title, "Tool": TITLES[tool], "H100, MiB": mib(own["H100"]["bytes"])}
        cells |= work_against(found[name, STOCK]["H100"], own["H100"])
        peers = (peer for peer in (REMAT, JAX) if (name, peer) in found)
        leaner = [TITLES[peer] for peer in peers if found[name, peer]["H100"]["bytes"] < own["H100"]["bytes"]]
        result.append({**cells, "Leaner peers": ", ".join(leaner) or "none" if POLICIES.get(tool) else "", **row})
    return result
