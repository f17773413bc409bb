"""Mask files, which are read as labels and never as pictures."""

from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from training.data.images import images
from training.data.segmentation import volumes
from training.data.segmentation.volumes import Scan
from training.errors import UserError

COLOUR = 2**24  # A pixel's code is its index or its gray level, or else this plus its colour as 0xRRGGBB.
WHITE = 255


class Mask(NamedTuple):
    scan: Scan  # with one channel, of codes
    palette: np.ndarray | None = None  # the code of each index's colour


def read(path: Path, axes: int) -> Mask:
    with images.naming(path):
        if axes == 2 and volumes.is_volume(path):
            raise UserError(f"{path} is a volume among flat masks. Keep the two kinds apart.")
        scan, palette = Mask(volumes.read(path)) if axes == 3 else _flat(path)
        return Mask(scan._replace(values=_codes(scan.values)[..., None]), palette)


def write(labels: np.ndarray, colours: np.ndarray, like: Path, target: Path) -> None:
    """A flat mask of bytes gets `colours` as its palette, so that it does not look black."""
    if labels.ndim == 3:
        volumes.write(labels, like, target)
        return
    palette = colours.astype(np.uint8) if labels.dtype == np.uint8 else None
    if volumes.suffix(like) in volumes.TIFF:
        with tifffile.TiffFile(like) as file:
            scale, unit = file.pages.first.resolution, file.pages.first.resolutionunit
        colormap = None if palette is None else palette.T.astype(np.uint16) * 257
        tifffile.imwrite(target, labels, compression="zlib", colormap=colormap, resolution=scale, resolutionunit=unit)
        return
    picture = Image.fromarray(labels)
    if palette is not None:
        picture.putpalette(palette.tobytes())
    picture.save(target)


def rgb(code: int) -> list[int]:
    return list((code - COLOUR).to_bytes(3)) if code >= COLOUR else [code] * 3


def spelt(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


def is_smeared(codes: np.ndarray, found: np.ndarray) -> bool:
    """Whether most of its values only line the edges of regions, as after a JPEG or a smooth resize.

    Real classes may be as thin, but they have low indices.
    """
    if len(found) < 5 or not (shades := (found > 31) & (found != WHITE)).any():
        return False
    is_inside = np.ones(codes.shape, bool)
    for axis in range(codes.ndim):
        is_inside &= (codes == np.roll(codes, 1, axis)) & (codes == np.roll(codes, -1, axis))
    is_thin = ~np.isin(found, np.unique(codes[is_inside]))
    return bool(2 * is_thin.sum() > len(found) and (is_thin & shades).sum() > 1)


def _flat(path: Path) -> Mask:
    palette = None
    if volumes.suffix(path) in volumes.TIFF:
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            images.check_size(page.imagewidth, page.imagelength, page.nbytes)
            values = np.concatenate(page.asarray(squeeze=False, maxworkers=1)[:, 0], axis=-1)
            turn, is_lossy = page.tags.valueof("Orientation", 1), "JPEG" in tifffile.COMPRESSION(page.compression).name
            if page.colormap is not None:
                palette = _codes((page.colormap.T >> 8).astype(np.uint8))
    else:
        with path.open("rb") as opened, Image.open(opened, formats=images.FORMATS) as image:
            images.check_size(*image.size)
            turn, is_lossy = image.getexif().get(ExifTags.Base.Orientation, 1), image.format in ("JPEG", "MPO")
            if image.mode == "P":
                colours = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
                palette = _codes(np.pad(colours, [(0, 256 - len(colours)), (0, 0)]))
            # Pillow would cut 16 bits of colour to the upper 8, in which a small index is 0.
            is_colour_png = image.format == "PNG" and image.mode in ("RGB", "RGBA", "LA")
            values = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()) if is_colour_png else np.asarray(image))
    if is_lossy and not np.isin(values, (0, WHITE)).all():
        raise UserError(f"{path} is a JPEG, which has smeared its values. Save the original mask again, as PNG.")
    return Mask(Scan(images.upright(values, int(turn)), stored_as=volumes.exif_name(turn)), palette)


def _codes(values: np.ndarray) -> np.ndarray:
    """From values whose last axis is their channels."""
    if values.shape[-1] in (2, 4) and values.dtype.kind == "u" and values[..., -1].max() > 1:  # with transparency
        colour, alpha = values[..., :-1], values[..., -1:]
        is_stencil = not colour.any() and alpha.min() < alpha.max()  # black paint on a clear sheet
        values = alpha if is_stencil else colour * (alpha > 0)
    is_gray = (values == values[..., :1]).all(axis=-1)
    if not is_gray.all():
        if values.shape[-1] != 3 or values.dtype != np.uint8:
            raise ValueError(f"it has {values.shape[-1]} channels, and a mask has one of indices, or 8-bit colours")
        return np.where(
            is_gray, values[..., 0], COLOUR + values.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)
        )
    values = values[..., 0] * np.uint8(WHITE) if values.dtype == bool else values[..., 0]
    if values.dtype.kind == "f":
        whole = np.rint(values)
        if not (is_whole := np.abs(values - whole) < 0.01).all():  # NIfTI may store whole numbers by a rounded scale
            raise ValueError(f"it holds {values[~is_whole][0]:.3g}, and the labels of a mask are whole numbers")
        values = whole
    if not -(2**15) <= int(values.min()) <= int(values.max()) < 2**16:
        raise ValueError(f"its values go from {values.min()} to {values.max()}, and a label has at most 16 bits")
    return values.astype(np.uint8 if values.min() >= 0 and values.max() < 256 else np.int32)
