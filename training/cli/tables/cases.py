"""The rows of the tables: a model, and the one size that is made as large as will fit."""

import dataclasses
from collections.abc import Callable
from typing import Any

from training.flags import POLICIES

STREAMED, TILE, VOLUME_TILE = "streamed", 768, 32
# A budget takes nearly any batch whose own bytes fit, at a rising cost. So its search has limits of its own.
BUDGET, MOST_GAIN, MOST_WORK = "budget", 16, 3
TITLES = {
    "batch": "The largest batch",
    "image": "The largest square image, at batch 1",
    "volume": "The largest cube, at batch 1",
    "depth": "The deepest network, at batch 64",
}

_LOGITS = ("classifier_activation", None)
# google-research/bert, in 12 GB with Adam
_LENGTHS = (64, 128, 256, 320, 384, 512)
_BERT = {"base": (64, 32, 16, 14, 12, 6), "large": (12, 6, 2, 1, 0, 0)}


@dataclasses.dataclass(frozen=True)
class Case:
    """A model at one size."""

    model: str
    options: tuple[tuple[str, object], ...]
    batch_size: int
    input_shape: tuple[int, ...]
    optimizer: str = "sgd"

    def __str__(self) -> str:
        depth = "".join(f", depth {value}" for name, value in self.options if name == "depth")
        return f"batch {self.batch_size:,} of {'×'.join(map(str, self.input_shape[:-1] or self.input_shape))}{depth}"


@dataclasses.dataclass(frozen=True)
class Subject:
    table: str
    name: str  # for --only
    title: str
    at: Callable[[int], Case]
    small: Case  # what a CPU times
    published: str = ""
    sizes: range = range(1, 2**24)
    power: float = 1  # memory grows about as this power of the size
    policies: tuple[str, ...] = tuple(POLICIES)
    headline: tuple[str, ...] = ()  # the policies that a CPU runs under the cap too


def _batches(name: str, title: str, small: Case, **more: Any) -> Subject:
    def at(size: int) -> Case:
        return dataclasses.replace(small, batch_size=size)

    return Subject("batch", name, title, at, small, policies=(*POLICIES, BUDGET), **more)


def _sides(table: str, name: str, title: str, at: Callable[[int], Case], small: int, least: int) -> Subject:
    """A square or a cube, whose side goes in steps that the model's strides divide."""
    sizes, power = (range(least, 2**13, 16), 3) if table == "volume" else (range(least, 2**17, 32), 2)
    policies = tuple(POLICIES) if at(small).model == "cyclegan" else (*POLICIES, STREAMED)
    return Subject(table, name, title, at, at(small), "", sizes, power, policies)


def _resnet(side: int) -> Case:
    return Case("resnet50", (("input_shape", (None, None, 3)), _LOGITS), 1, (side, side, 3))


def _cube(side: int) -> Case:
    return Case("unet", (("input_shape", (None, None, None, 1)), ("classes", 3)), 1, (side, side, side, 1), "adam")


def _deep(depth: int, batch_size: int = 64) -> Case:
    return Case("densenet_cifar", (("depth", depth), _LOGITS), batch_size, (32, 32, 3))


SUBJECTS = [
    _batches(
        "densenet121-32",
        "DenseNet-121, 32×32",
        Case("densenet121", (("input_shape", (32, 32, 3)), ("classes", 10), _LOGITS), 64, (32, 32, 3)),
        published="3,750 plain and 6,000 efficient (efficient_densenet_tensorflow)",
        headline=("false", "true"),
    ),
    _batches("densenet121-224", "DenseNet-121, 224×224", Case("densenet121", (_LOGITS,), 4, (224, 224, 3))),
    _batches("densenet-bc100", "DenseNet-BC-100, 32×32", _deep(100, 32)),
    _batches(
        "resnet50", "ResNet-50, 224×224", Case("resnet50", (_LOGITS,), 4, (224, 224, 3)), headline=("false", "true")
    ),
    *(
        _batches(
            f"bert-{size}-{length}",
            f"BERT-{size}, {length} tokens",
            Case(f"bert_{size}", (("classes", 2),), 1, (length,), "adamw"),
            published=f"{published} (google-research/bert)",
            headline=("false", "true") if (size, length) == ("base", 512) else (),
        )
        for size, batches in _BERT.items()
        for length, published in zip(_LENGTHS, batches, strict=True)
    ),
    _sides("image", "resnet50-image", "ResNet-50", _resnet, small=512, least=64),
    _sides("image", "cyclegan-image", "CycleGAN", lambda n: Case("cyclegan", (), 1, (n, n, 3), "adam"), 64, least=32),
    _sides("volume", "unet-volume", "3-D U-Net", _cube, small=48, least=16),
    Subject(
        "depth",
        "densenet-depth",
        "DenseNet-BC, growth rate 12",
        _deep,
        _deep(100, 32),
        published="160 plain, and 340 to nearly 500 efficient (Pleiss et al. 2017)",
        sizes=range(10, 2**15, 6),
        power=1.5,
    ),
]
