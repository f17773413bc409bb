"""The networks of the GPU benchmarks on very large inputs, whole and in tiles."""

from collections.abc import Mapping
from typing import NamedTuple

import keras

import zoo
from benchmarks.gpu.subjects import SUBJECTS, work_against
from benchmarks.pages import Row
from benchmarks.section import mib


class Case(NamedTuple):
    batch_size: int
    shape: tuple[int, ...]  # of one example
    tile: int
    timed_side: int  # at which a CPU times it


CASES = {
    "unet3d": Case(2, (128, 128, 128, 1), 32, 64),
    "unet2d": Case(2, (1024, 1024, 3), 256, 512),
    "generator": Case(1, (2048, 2048, 3), 256, 576),
    "resnet50": Case(1, (3000, 4000, 3), 256, 1024),
}


def model(name: str, shape: tuple[int, ...], tile: int | None) -> keras.Model:
    whole = SUBJECTS[name].model("memory", shape)
    return zoo.stream(whole, tile) if tile else whole


def compared(name: str, whole: Mapping[str, float], tiled: Mapping[str, float]) -> Row:
    """A section's row, from the compiler's figures."""
    row = {"Network": SUBJECTS[name].title, "Tile": CASES[name].tile}
    return row | {"Whole, MiB": mib(whole["bytes"]), "In tiles, MiB": mib(tiled["bytes"])} | work_against(whole, tiled)
