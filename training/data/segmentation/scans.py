"""What is to be segmented: an image or a volume in its own units, from one file or from one for each channel."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from training.data.images import finding, images
from training.data.images.contrast import Contrast
from training.data.segmentation import volumes
from training.data.segmentation.volumes import Scan
from training.errors import UserError
from training.flags import Channels

SUFFIXES = finding.SUFFIXES | volumes.NIFTI

_APART = 0.1  # of a voxel, by which two grids may differ. Headers round their numbers.


def read(paths: Sequence[Path], axes: int, channels: Channels = None) -> Scan:
    """Values that are not finite, as some tools write outside the body, become the lowest of the others."""
    whole = axes == 3 or len(paths) > 1
    first, *rest = parts = [volumes.read(p) if axes == 3 else _flat(p, "all" if whole else channels) for p in paths]
    for path, part in zip(paths[1:], rest, strict=True):
        require_one_grid(paths[0], first, path, part)
    values = np.concatenate([part.values for part in parts], axis=-1)
    if whole and channels not in (None, "all"):
        chosen = [0, 1, 2] if isinstance(channels, str) else channels
        if max(chosen) >= (count := values.shape[-1]):
            raise UserError(f"--channels asks for channel {max(chosen)}, and {paths[0]} has 0 to {count - 1}.")
        values = values[..., chosen]
    if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
        values = np.where(finite, values, values[finite].min() if finite.any() else 0)
    return first._replace(values=values)


def require_one_grid(path: Path, scan: Scan, other_path: Path, other: Scan) -> None:
    """Refuse two files whose pixels or voxels do not lie on each other."""
    size, other_size = scan.values.shape[:-1], other.values.shape[:-1]
    turned = f", and is stored as {other.stored_as} against {scan.stored_as}" * (scan.stored_as != other.stored_as)
    if size != other_size:
        on_its_side = " One of them has another orientation." * (sorted(size) == sorted(other_size))
        raise UserError(
            f"{other_path} has the size {times(other_size)}{turned}, and {path} has {times(size)}.{on_its_side} "
            "Save both on one grid."
        )
    if (scan.affine is None) != (other.affine is None):
        raise UserError(f"Only one of {path} and {other_path} says its orientation. Save both as NIfTI, or as TIFF.")
    if scan.affine is not None and scan.spacing:
        corners = np.vstack([np.indices((2, 2, 2)).reshape(3, -1) * np.array(size)[:, None], np.ones(8)])
        if (apart := np.abs((scan.affine - other.affine) @ corners).max()) > _APART * min(scan.spacing):
            raise UserError(
                f"{other_path} has another orientation, spacing or origin than {path}: it lies up to {apart:.3g} mm "
                f"away{turned}. Resample it; or if the voxels do match, copy the image's header to it."
            )


def times(sides: Sequence[float]) -> str:
    return "×".join(format(side, ".3g" * isinstance(side, float)) for side in sides)


def _flat(path: Path, channels: Channels) -> Scan:
    if volumes.suffix(path) in volumes.NIFTI:
        raise UserError(f"{path} is a volume among flat images. Keep the two kinds apart.")
    stored = images.load(path, channels)
    # Deeper values are not stretched, since CT's numbers have a meaning.
    values = images.shown(stored, Contrast()).pixels if stored.values.dtype == np.uint8 else stored.values
    return Scan(values, stored_as=volumes.exif_name(stored.orientation))
