"""A pass over every listed image before training, so that no bad file turns up hours into it."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path

import rich.progress

from training.data import threads
from training.data.images import images
from training.data.images.contrast import Contrast
from training.errors import UserError, listed
from training.flags import Channels
from training.output import console

Shapes = Mapping[Path, tuple[int, ...]]  # each file's height, width and channels, upright


def inspect(paths: Sequence[Path], contrast: Contrast, channels: Channels = None) -> Shapes:
    """Decode each file whole, since a truncated one has a sound header, and name all that fail."""

    def look(path: Path) -> tuple[tuple[int, ...], set[str]] | str:
        try:
            pixels, remarks = images.read(path, contrast, channels)
        except UserError as error:
            return str(error)
        return pixels.shape, remarks

    looks, quiet = threads.map_ahead(look, paths), not console.is_terminal
    results = list(rich.progress.track(looks, "checking", len(paths), console=console, transient=True, disable=quiet))
    if faults := [result for result in results if isinstance(result, str)]:
        raise UserError(f"{len(faults)} of the {len(paths):,} images cannot be used:{listed(faults, most=100)}")
    found = {path: result for path, result in zip(paths, results, strict=True) if not isinstance(result, str)}
    tell({path: remarks for path, (_, remarks) in found.items()}, contrast)
    if len(counts := {shape[-1]: path for path, (shape, _) in found.items()}) > 1:
        kinds = " and ".join(f"{path} has {count}" for count, path in sorted(counts.items()))
        raise UserError(f"The images differ in their channels: {kinds}. Give --channels a list of those that all have.")
    return {path: shape for path, (shape, _) in found.items()}


def tell(remarks: Mapping[Path, set[str]], contrast: Contrast) -> None:
    """Print a note for each kind of remark."""
    files = collections.defaultdict(list)
    for path, own in remarks.items():
        for remark in sorted(own):
            files[remark].append(path)
    for remark, paths in files.items():
        rest = f"and are scaled {contrast.describe()}" if remark == images.DEEP else f"such as {paths[0]}"
        console.print(f"Note: {len(paths)} of the images {remark}, {rest}.")
