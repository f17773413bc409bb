"""Volumes in NIfTI files and TIFF stacks: their voxels and geometry, and masks written back with that geometry."""

import json
import logging
import math
from pathlib import Path
from typing import Any, NamedTuple

import nibabel
import numpy as np
import tifffile
from nibabel import orientations

from training.data.images import finding, images
from training.errors import UserError

NIFTI, TIFF = {".nii", ".nii.gz"}, {".tif", ".tiff"}
MAX_VALUES = 2**30  # in all the channels of a volume

_MILLIMETRES = {"nm": 1e-6, "cm": 10, "m": 1e3, "meter": 1e3, "mm": 1}
_MILLIMETRES |= dict.fromkeys(("um", "µm", "μm", "\\u00b5m", "micron", "microns"), 1e-3)
_RAS = orientations.axcodes2ornt("RAS")

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # it logs what it mends, and raises the rest


class Scan(NamedTuple):
    values: np.ndarray  # (*sides, channels). NIfTI's sides run to the right, the front and the top, however stored
    spacing: list[float] | None = None  # in mm, for each side
    affine: np.ndarray | None = None  # NIfTI's, from these voxels to the scanner's mm
    stored_as: str = ""  # its orientation on disk, such as LPS


def suffix(path: Path) -> str:
    return finding.parted(path)[1].lower()


def exif_name(orientation: int) -> str:
    return f"EXIF's orientation {orientation}" if orientation in range(2, 9) else "upright"


def is_volume(path: Path) -> bool:
    """A TIFF of several pages counts as one, although an image's pages may also be its channels."""
    if suffix(path) not in TIFF:
        return suffix(path) in NIFTI
    with images.naming(path), tifffile.TiffFile(path) as file:
        series = _series(file)
        return len(series) > 1 or len(series[0].axes.replace("S", "")) > 2


def read(path: Path) -> Scan:
    with images.naming(path):
        if suffix(path) in NIFTI:
            return _read_nifti(path)
        if not is_volume(path):
            raise UserError(f"{path} is a flat image among volumes. Volumes are NIfTI files or TIFF stacks.")
        with tifffile.TiffFile(path) as file:
            return Scan(_stack(file), _beside(path) or _tiff_spacing(file))


def write(labels: np.ndarray, like: Path, target: Path) -> None:
    """Write `labels`, whose sides are those that `read(like)` gives, in the format and on the grid of `like`."""
    if suffix(like) in NIFTI:
        source: Any = nibabel.load(like)
        back = orientations.ornt_transform(_RAS, orientations.io_orientation(source.affine))
        labels = orientations.apply_orientation(labels, back).reshape(source.shape[:3])
        mask = type(source)(labels, source.affine, source.header, dtype=labels.dtype)
        mask.header["cal_min"] = mask.header["cal_max"] = 0  # the image's window would show the mask as black
        mask.header.extensions.clear()
        mask.to_filename(target)
        return
    with tifffile.TiffFile(like) as file:
        spacing = _beside(like) or _tiff_spacing(file)
    depth, height, width = (1000 * side for side in spacing or (1, 1, 1))
    metadata = {"axes": "ZYX"} | ({"spacing": depth, "unit": "um"} if spacing else {})
    resolution = (1 / width, 1 / height) if spacing else None
    tifffile.imwrite(target, labels, imagej=True, compression="zlib", resolution=resolution, metadata=metadata)


def _read_nifti(path: Path) -> Scan:
    image: Any = nibabel.load(path, mmap=False)
    _check_size(image.shape)
    if not np.isfinite(image.affine).all() or not np.linalg.det(image.affine):
        raise ValueError("its header gives the voxels no place in space")
    values = np.asarray(image.dataobj)
    if values.dtype.names:  # RGB
        values = np.stack([values[name] for name in values.dtype.names], axis=-1)
    if values.dtype.kind == "c":
        raise ValueError("its values are complex")
    values = values.reshape(*(*image.shape, 1, 1)[:3], -1)
    turn = orientations.io_orientation(image.affine)
    affine = image.affine @ orientations.inv_ornt_aff(turn, values.shape[:3])
    affine[:3] *= _MILLIMETRES.get(image.header.get_xyzt_units()[0], 1)
    spacing, stored_as = np.linalg.norm(affine[:3, :3], axis=0).tolist(), "".join(orientations.ornt2axcodes(turn))
    return Scan(orientations.apply_orientation(values, turn), spacing, affine, stored_as)


def _series(file: tifffile.TiffFile) -> list[Any]:
    """The one that holds the volume; or one for each slice, if the file was written page by page."""
    if not len(file.pages):
        raise ValueError("it is truncated")
    first = file.series[0]
    return [each for each in file.series if each.shape == first.shape] if first.axes in ("YX", "YXS") else [first]


def _stack(file: tifffile.TiffFile) -> np.ndarray:
    series = _series(file)
    _check_size((len(series), *series[0].shape))
    if series[1:]:
        values, axes = np.stack([each.asarray(maxworkers=1) for each in series]), "Z" + series[0].axes
    else:
        values, axes = series[0].asarray(maxworkers=1), series[0].axes
    # ImageJ calls the pages of a plain stack channels, unless it is told otherwise.
    channels = [at for at, axis in enumerate(axes) if axis == "S" or (axis == "C" and len(axes.replace("S", "")) > 3)]
    if len(axes) - len(channels) != 3:
        raise ValueError(f"its axes are {axes}, and a volume has ZYX, with or without channels")
    values = np.moveaxis(values, channels, range(-len(channels), 0))
    return values.reshape(*values.shape[:3], -1)


def _tiff_spacing(file: tifffile.TiffFile) -> list[float] | None:
    if file.is_ome:
        pixels = tifffile.xml2dict(file.ome_metadata or "")["OME"]["Image"]
        pixels = (pixels[0] if isinstance(pixels, list) else pixels)["Pixels"]
        sizes = [(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "ZYX"]
    else:
        notes, (across, down) = file.imagej_metadata or {}, file.pages.first.resolution
        depth = notes.get("spacing", 1 if "unit" in notes else None)
        sizes = [(size, notes.get("unit", "um")) for size in (depth, down and 1 / down, across and 1 / across)]
    if not all(size and unit.lower() in _MILLIMETRES for size, unit in sizes):
        return None
    return [abs(float(size)) * _MILLIMETRES[unit.lower()] for size, unit in sizes]


def _beside(path: Path) -> list[float] | None:
    """nnU-Net keeps the spacing of CASE_0000.tif in CASE.json."""
    for name in (path.stem, path.stem.rpartition("_")[0]):
        if (file := path.with_name(f"{name}.json")).is_file():
            with images.naming(file):
                if (spacing := json.loads(file.read_bytes()).get("spacing")) is None:
                    continue
                if len(spacing) != 3 or not all(0 < side < math.inf for side in spacing):
                    raise ValueError(f"its spacing is {spacing}, and not three numbers above 0")
                return [float(side) for side in spacing]
    return None


def _check_size(shape: tuple[int, ...]) -> None:
    if not 0 < math.prod(shape) <= MAX_VALUES:
        raise ValueError(f"it has {math.prod(shape):,} values, and a volume may have from 1 to {MAX_VALUES:,}")
