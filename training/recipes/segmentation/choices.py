"""What `zoo train segmentation` works out from the training cases when a run begins."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

from training.data.images import shapes
from training.data.segmentation import legend
from training.data.segmentation.cases import Case
from training.data.segmentation.description import Description
from training.data.segmentation.legend import Legend
from training.data.segmentation.scans import times
from training.data.segmentation.survey import Look
from training.data.splits import Splits
from training.errors import UserError
from training.output import console
from training.recipes.common.schedule import adam_scale
from training.recipes.segmentation import feed, network
from training.recipes.segmentation.preparation import Preparation
from training.settings import Segmentation

BATCH_SIZE, BATCH_PIXELS = 4, 2**20  # the default batch of flat images has at most this many, and pixels
RATE, FILE_RATE = 1e-2, 1e-3  # peak rates for one case a step: of a U-Net of 8 filters, and of a .keras file

_AIR = -800  # in Hounsfield units air is about -1000, and no other kind of scan goes so far below 0
_NARROWEST_WINDOW = 400  # that in which radiologists look at soft tissue
_MAX_PIXELS = 2**30


def of_data(
    settings: Segmentation, data: Splits[Case], looks: Mapping[Case, Look], about: Description
) -> dict[str, Any]:
    """All that is needed to build the model."""
    train = [looks[case] for case in data.train]
    classes = legend.of({case.mask: look.contents for case, look in looks.items()}, about, settings.ignore)
    modalities = _modalities(settings, train, about)
    intensities = [_intensities(kind, train, channel) for channel, kind in enumerate(modalities)]
    preparation = Preparation(intensities, _spacing(settings, train), train[0].spacing is not None, [])
    sizes = feed.sizes([looks[case] for case in data.everything], preparation).astype(float)
    if (pixels := sizes.prod(axis=1)).max() > _MAX_PIXELS:
        raise UserError(
            f"At a spacing of {times(preparation.spacing)}, {data.everything[pixels.argmax()].path} would have "
            f"{pixels.max():,.0f} voxels, over the limit of {_MAX_PIXELS:,}. Check its header, or raise --spacing."
        )
    depth = settings.depth or network.depth_for(sizes[: len(train)])
    chosen = {"legend": dataclasses.asdict(classes), "modalities": modalities, "depth": depth}
    counts = np.array([_counts(classes, look) for look in train])
    chosen |= {"shares": _shares(classes, counts.sum(axis=0)), "frequencies": (counts > 0).mean(axis=0).tolist()}
    return dataclasses.asdict(preparation) | chosen


def shapes_for(model: keras.Model, name: str, cases: Sequence[Case], sizes: np.ndarray) -> dict[str, Any]:
    """A file's model may take only one size, or sides that it can halve evenly."""
    multiple, own = 1 if name == "unet" else network.multiple_of(model, name), model.input_shape[1:-1]
    fixed = np.array([side or 0 for side in own])
    if too_large := np.flatnonzero(((fixed > 0) & (sizes > fixed)).any(axis=1)).tolist():
        raise UserError(
            f"{name} takes a size of {times(own)} only, and {cases[too_large[0]].path} has "
            f"{times(sizes[too_large[0]].tolist())}. Build it with None for its sides, or raise --spacing."
        )
    return {"shapes": shapes.covering(np.where(fixed, fixed, -(-sizes // multiple) * multiple)), "multiple": multiple}


def usual_batch(shape: Sequence[int]) -> int:
    """The U-Net's norms need no batch, and for the same work more steps learn more."""
    return 1 if len(shape) == 3 else min(max(BATCH_PIXELS // math.prod(shape), 1), BATCH_SIZE)


def learning_rate(settings: Segmentation, cases_in_step: int) -> float:
    """Adam moves each weight by about the rate, and the weights of a wider network start smaller."""
    rate = RATE * math.sqrt(8 / max(settings.filters or network.FILTERS, 8)) if settings.model == "unet" else FILE_RATE
    return settings.learning_rate or rate * math.sqrt(adam_scale(cases_in_step))


def _counts(classes: Legend, look: Look) -> list[int]:
    coded = look.contents.coded(classes.by_colour)
    return [coded[code] for code in classes.codes]


def _shares(classes: Legend, counts: np.ndarray) -> list[float]:
    if absent := [name for name, count in zip(classes.names[1:], counts[1:], strict=True) if not count]:
        if len(absent) == len(counts) - 1:
            raise UserError(f"No training mask holds any of the classes ({', '.join(absent[:20])}).")
        console.print(f"Note: {len(absent)} of the classes are in no training mask, such as {absent[0]!r}.")
    return (counts / counts.sum()).tolist()


def _modalities(settings: Segmentation, train: Sequence[Look], about: Description) -> list[str]:
    count, is_flat = train[0].values.shape[1], len(train[0].size) == 2
    if settings.modality:
        return [settings.modality] * count
    named = about.channels
    if isinstance(settings.channels, list):
        named = [named[at] for at in settings.channels if at < len(named)]
    if is_flat and all(look.is_8_bit for look in train):
        return ["photo"] * count
    if len(named) == count:
        return ["ct" if name.casefold() == "ct" else "mri" for name in named]
    air, middle = np.median([np.percentile(look.values, [1, 99], axis=0) for look in train], axis=0)
    return ["ct" if low < _AIR and high > _AIR else "mri" for low, high in zip(air, middle, strict=True)]


def _intensities(modality: str, train: Sequence[Look], channel: int) -> list[float] | None:
    """MRI has no fixed units. CT has, and is clipped to what the masks mark, so that bone or metal sets no scale."""
    if modality == "mri":
        return None
    if modality == "photo":
        values = np.concatenate([look.values[:, channel] for look in train])
        low, high = float(np.finfo("float32").min), float(np.finfo("float32").max)
        return [low, high, float(values.mean(dtype=float)), float(values.std(dtype=float)) or 1.0]
    marked = np.concatenate([look.marked[:, channel] for look in train])
    low, high = np.percentile(marked, [0.5, 99.5]).tolist() if len(marked) else (0.0, 0.0)
    margin = max(_NARROWEST_WINDOW - (high - low), 0) / 2
    return [low - margin, high + margin, (low + high) / 2, (high - low + 2 * margin) / 4]


def _spacing(settings: Segmentation, train: Sequence[Look]) -> list[float]:
    axes = len(train[0].size)
    if settings.spacing is None:
        return np.median([look.spacing or [1.0] * axes for look in train], axis=0).tolist()
    if len(settings.spacing) not in (1, axes):
        raise UserError(f"Give --spacing one number or {axes}, for the axes of these cases.")
    return settings.spacing * (axes // len(settings.spacing))
