"""A pass over every listed image before training, so that no bad file turns up hours into it."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rich.progress

from training.data import threads
from training.data.images import images
from training.data.images.contrast import Contrast, tails
from training.errors import UserError, listed
from training.flags import Channels
from training.output import console

UNDECIDED = Contrast([0, 1])  # for a pass that comes before the levels are known


class Look(NamedTuple):
    shape: tuple[int, ...]  # height, width and channels, upright
    remarks: set[str]


Looks = Mapping[Path, Look]


def inspect(paths: Sequence[Path], contrast: Contrast, channels: Channels = None) -> Looks:
    """Decode each file whole, since a truncated one has a sound header, and name all that fail."""

    def look(path: Path) -> Look | str:
        try:
            pixels, remarks = images.read(path, contrast, channels)
        except UserError as error:
            return str(error)
        return Look(pixels.shape, remarks)

    results = for_each(look, paths, "checking")
    if faults := [result for result in results if isinstance(result, str)]:
        raise UserError(f"{len(faults)} of the {len(paths):,} images cannot be used:{listed(faults, most=100)}")
    found = dict(zip(paths, results, strict=True))
    tell({path: look.remarks for path, look in found.items()}, contrast)
    if len(counts := {look.shape[-1]: path for path, look in found.items()}) > 1:
        kinds = " and ".join(f"{path} has {count}" for count, path in sorted(counts.items()))
        raise UserError(f"The images differ in their channels: {kinds}. Give --channels rgb, or those that all have.")
    return found


def levels_of(paths: Iterable[Path], found: Looks, channels: Channels) -> list[float] | None:
    """One range for each channel of these training images. None if none has more than 8 bits."""

    def summary(path: Path) -> tuple[bool, list[np.ndarray]]:
        values = images.load(path, channels).values
        return values.dtype.kind == "f", tails(values)

    if not (deep := [path for path in paths if images.DEEP in found[path].remarks]):
        return None
    are_floats, summaries = zip(*for_each(summary, deep, "measuring"), strict=True)
    if len(kinds := dict(zip(are_floats, deep, strict=True))) > 1:
        raise UserError(
            f"{kinds[True]} holds floats and {kinds[False]} whole numbers, which may be on different scales. "
            "Convert them to one type, or give --levels."
        )
    levels = Contrast().range_of(summaries)
    pairs = ",".join(format(level, "g") for level in levels)
    console.print(f"{len(deep):,} training images have more than 8 bits. Their range gives --levels {pairs}.")
    return levels


def tell(remarks: Mapping[Path, set[str]], contrast: Contrast) -> None:
    """Print a note for each kind of remark."""
    files = collections.defaultdict(list)
    for path, own in remarks.items():
        for remark in sorted(own - {images.DEEP} if contrast.levels else own):
            files[remark].append(path)
    for remark, paths in files.items():
        scale = ", and are each scaled by their own range" if remark == images.DEEP else ""
        console.print(f"Note: {len(paths)} of the images {remark}{scale}, such as {paths[0]}.")


def for_each(function: Callable[[Any], Any], paths: Sequence[Any], task: str) -> list[Any]:
    results, quiet = threads.map_ahead(function, paths), not console.is_terminal
    return list(rich.progress.track(results, task, len(paths), console=console, transient=True, disable=quiet))
