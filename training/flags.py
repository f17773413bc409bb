"""The kinds of flag that commands share, and how each is read from the command line."""

import dataclasses
import difflib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import tyro
from pydantic import PositiveFloat, PositiveInt

_BOOLEANS = {"true": True, "false": False}
_OTHER_SPELLINGS = {"color": "colour", "rotate": "turn", "rot90": "turn"}
AUGMENTATIONS = ("flip", "turn", "crop", "colour")
POLICIES: dict[str, bool | str] = {"false": False, "speed": "speed", "true": True, "memory": "memory"}


def parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"expected true or false, not {text!r}")
    return _BOOLEANS[text.lower()]


def is_amount(policy: object) -> bool:
    """Whether `policy` is meant as an amount of memory. `zoo.Budget` judges its unit."""
    return isinstance(policy, str) and bool(re.fullmatch(r"\s*-?[\d.,]+\s*[a-z]{0,4}\s*", policy.lower()))


def parse_checkpoint(text: str) -> bool | str | list[str]:
    """A policy from its name, an amount of memory, or layer names with commas between them."""
    if is_amount(text):
        return text
    if text.lower() in POLICIES:
        return POLICIES[text.lower()]
    if near := difflib.get_close_matches(text.lower(), POLICIES, cutoff=0.75):
        raise ValueError(f"there is no policy {text!r}; did you mean {near[0]}?")
    names = [name.strip() for name in text.split(",") if name.strip()]
    if not names:
        raise ValueError("expected true, false, speed, memory, an amount such as 6GiB, or layer names")
    return names


def _parse_batch_size(text: str) -> int | str:
    if text != "max" and not text.isdecimal():
        raise ValueError(f"expected a whole number or max, not {text!r}")
    return text if text == "max" else int(text)


def parse_image_size(text: str) -> list[int] | str:
    """[height, width] from "3000x4000" or from one side of a square, or else "native"."""
    if text.lower() == "native":
        return "native"
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*(?:[x×,]\s*([1-9]\d*)\s*)?", text.lower())):
        raise ValueError(f"expected a size such as 224 or 3000x4000 (height, width), or native, not {text!r}")
    return [int(match[1]), int(match[2] or match[1])]


def _parse_numbers(text: str) -> list[float] | str:
    """A word is left for the setting's type to judge."""
    return text if text.isalpha() else [float(number) for number in text.split(",")]


def parse_channels(text: str) -> list[int] | str:
    if text.lower() in ("all", "rgb"):
        return text.lower()
    if not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", text):
        raise ValueError(f"expected all, rgb, or numbers from 0 such as 0,1,3, not {text!r}")
    return [int(number) for number in text.split(",")]


def parse_augment(text: str) -> list[str]:
    """The kinds of augmentation that `text` names, in the order in which they are applied."""
    names = {name.strip().lower().removesuffix("s") for name in text.split(",")}
    chosen = {_OTHER_SPELLINGS.get(name, name) for name in names} - {"none"}
    if unknown := chosen - {*AUGMENTATIONS, "all"}:
        raise ValueError(f"expected none, all, or some of {','.join(AUGMENTATIONS)}, not {min(unknown)!r}")
    return [name for name in AUGMENTATIONS if chosen & {name, "all"}]


def _parse_class_weights(text: str) -> dict[str, float] | str:
    if text == "balanced":
        return text
    pairs = [pair.rpartition("=") for pair in text.split(",")]
    if not all(name for name, _, _ in pairs):
        raise ValueError(f"expected balanced, or weights such as rare=5,common=0.5, not {text!r}")
    return {name.strip(): float(weight) for name, _, weight in pairs}


def _parse_ignore(text: str) -> int | str:
    if text.lower() != "none" and not re.fullmatch(r"-?\d+", text):
        raise ValueError(f"expected a whole number or none, not {text!r}")
    return "none" if text.lower() == "none" else int(text)


def _parse_xla(text: str) -> str:
    if text not in get_args(Xla):
        raise ValueError(f"expected auto, on, off or nothing, not {text!r}")
    return text


def _read_with(parse: Callable[[str], Any], metavar: str, bare: str | None = None) -> Any:
    """With `bare`, the flag needs no value, and then means that."""

    def read(words: list[str]) -> Any:
        if len(words) > 1:
            raise ValueError(f"expected at most one value, not {' '.join(words)!r}")
        return parse(words[0] if words else str(bare))

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1 if bare is None else "*",
        metavar=metavar,
        instance_from_str=read,
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value).lower() if isinstance(value, bool) else str(value)],
    )


Checkpoint = Annotated[bool | str | list[str], _read_with(parse_checkpoint, "POLICY")]
BatchSize = Annotated[PositiveInt | Literal["max"], _read_with(_parse_batch_size, "INT|max")]
OptionalBatchSize = Annotated[PositiveInt | Literal["max"] | None, _read_with(_parse_batch_size, "INT|max")]
ImageSize = Annotated[list[int] | str | None, _read_with(parse_image_size, "SIDE|HxW|native")]
Numbers = Annotated[list[float] | None, _read_with(_parse_numbers, "NUMBER,...")]
Levels = Annotated[list[float] | Literal["image", "each"] | None, _read_with(_parse_numbers, "image|each|BLACK,WHITE")]
Channels = Annotated[list[int] | Literal["all", "rgb"] | None, _read_with(parse_channels, "all|rgb|NUMBER,...")]
Augment = Annotated[list[str] | None, _read_with(parse_augment, "none|all|flip,turn,crop,colour")]
PositiveNumbers = Annotated[list[PositiveFloat] | None, _read_with(_parse_numbers, "NUMBER,...")]
ClassWeights = Annotated[
    dict[str, PositiveFloat] | Literal["balanced"] | None, _read_with(_parse_class_weights, "balanced|CLASS=WEIGHT,...")
]
Ignore = Annotated[int | Literal["none"] | None, _read_with(_parse_ignore, "INT|none")]
OptionalBoolean = Annotated[bool | None, _read_with(parse_boolean, "{true,false}")]
Switch = tyro.conf.FlagCreatePairsOff[bool]
Precision = Literal["float32", "float16", "bfloat16"]
Flip = Literal["none", "horizontal", "both"]
Modality = Literal["ct", "mri", "photo"]
Direction = Literal["AtoB", "BtoA"]
Distribute = Literal["none", "horovod", "mirrored", "multiworker"]
Compression = Literal["none", "float16"]
Xla = Literal["auto", "on", "off"]
ModelChoice = Literal["best", "last"]
SplitChoice = Literal["validation", "test", "all"]
XlaOrBare = Annotated[Xla, _read_with(_parse_xla, "[{auto,on,off}]", bare="on")]
PlotFile = Annotated[Path | None, _read_with(Path, "[FILE]", bare="compare.png")]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags:
    depth: int | None = None
    """Layers in densenet_cifar, or blocks in bert or in a CycleGAN's generators."""
    growth_rate: int | None = None
    """Channels that each layer of densenet_cifar adds."""
    bottleneck: OptionalBoolean = None
    """Whether densenet_cifar is a DenseNet-BC."""
    dropout: float | None = None
    """Dropout rate."""

    def model_options(self) -> dict[str, Any]:
        """The options for `zoo.create`. One that was not given is left to the builder."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(ModelFlags)}
        return {name: value for name, value in values.items() if value is not None}


def flag(name: str) -> str:
    """The flag that sets the field `name`."""
    return "--" + name.replace("_", "-")
