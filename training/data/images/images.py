"""The one reader of users' image files."""

import glob
import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from training.data.images import tiff
from training.data.images.contrast import Contrast
from training.errors import UserError
from training.output import console

MAX_PIXELS = 250_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")  # not all of Pillow's: EPS would run Ghostscript
_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_STRAY = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}
_PNG_DEPTH = 24  # the offset of the byte that holds the bits in a sample

# Pillow has these settings only for the whole process, and threads could not safely take turns to change them.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd tags, and sizes that are refused below
for _decoder in ("tifffile", "imagecodecs"):  # they log each oddity in a file; those that matter end in an error
    logging.getLogger(_decoder).addHandler(logging.NullHandler())


class Decoded(NamedTuple):
    pixels: np.ndarray  # (height, width, 3) uint8 RGB, upright
    is_deep: bool  # whether the contrast rule applied
    is_partial: bool  # whether the file has further pages or channels


def find(inputs: Sequence[Path]) -> list[Path]:
    """The files among `inputs`, and the images at any depth in its folders."""
    found = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist. Name image files or folders of them.")
        found += images_in(path) if path.is_dir() else [path]
    return found


def images_in(folder: Path) -> list[Path]:
    """The images at any depth in `folder`, with a note on its other files."""
    files = files_in(folder)
    images = [path for path in files if is_image(path)]
    if not images:
        raise UserError(f"{folder} holds no images. These are read: {', '.join(_FORMATS)}.")
    if others := [path for path in files if not is_image(path)]:
        console.print(f"Skipping {len(others)} of the files in {folder} as not images, such as {others[0].name}.")
    return images


def files_in(folder: Path) -> list[Path]:
    """The files at any depth in `folder`, without those that operating systems leave."""
    # Unlike Path.rglob, glob follows linked folders and leaves out hidden names.
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    paths = (folder / name for name in names if _STRAY.isdisjoint(Path(name.lower()).parts))
    return sorted(path for path in paths if not path.is_dir())


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def read(path: Path, contrast: Contrast) -> Decoded:
    """A file's picture, in which what is transparent becomes white. Threads may call it at once."""
    try:
        with path.open("rb") as file:
            header = file.read(_PNG_DEPTH + 1)
        if header.startswith(tiff.MAGIC):
            return _read_tiff(path, contrast)
        with Image.open(path, formats=_FORMATS) as image:
            _check_size(*image.size)
            if image.format == "PNG" and header[_PNG_DEPTH] == 16:
                return Decoded(_from_planes(_png_planes(path, image), contrast), True, False)
            return Decoded(_to_rgb(image), False, False)
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not a readable image. Convert it to one of: {', '.join(_FORMATS)}.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is far over the limit of {MAX_PIXELS:,} pixels. Crop it, or leave it out.") from error
    except MemoryError:
        raise
    except Exception as error:  # each decoder reports damage in its own way
        cause = getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
        raise UserError(f"{path} cannot be read: {cause}. Replace it, or leave it out.") from error


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"its {width}×{height} pixels are over the limit of {MAX_PIXELS:,}")


def _read_tiff(path: Path, contrast: Contrast) -> Decoded:
    with tifffile.TiffFile(path) as file:
        picture = tiff.Picture(file)
        _check_size(picture.page.imagewidth, picture.page.imagelength)
        if picture.needs_planes:
            planes = picture.planes()
            return Decoded(_from_planes(planes, contrast), planes.colour.dtype != np.uint8, picture.is_partial)
    with Image.open(path, formats=_FORMATS) as image:
        image.seek(picture.page.index)
        return Decoded(_to_rgb(image), False, picture.is_partial)


def _png_planes(path: Path, image: Image.Image) -> tiff.Planes:
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    colour, alpha = (samples, None) if samples.shape[-1] % 2 else (samples[..., :-1], samples[..., -1])
    return tiff.Planes(colour, alpha, orientation=image.getexif().get(ExifTags.Base.Orientation, 1))


def _from_planes(planes: tiff.Planes, contrast: Contrast) -> np.ndarray:
    colour = planes.colour if planes.colour.dtype == np.uint8 else contrast.to_bytes(planes.colour)
    if planes.inverted:
        colour = 255 - colour
    if colour.shape[-1] == 2:  # red and green
        colour = np.dstack([colour, np.zeros_like(colour[..., 0])])
    image = Image.fromarray(colour[..., 0] if colour.shape[-1] == 1 else colour)
    if planes.alpha is not None:
        opaque = 1 if planes.alpha.dtype.kind == "f" else np.iinfo(planes.alpha.dtype).max
        image.putalpha(Image.fromarray(Contrast([0, opaque]).to_bytes(planes.alpha)))
    image.getexif()[ExifTags.Base.Orientation] = planes.orientation
    return _to_rgb(image)


def _to_rgb(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
