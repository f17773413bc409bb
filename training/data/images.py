"""The one reader of users' image files."""

import glob
import math
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from training.errors import UserError
from training.output import console

MAX_PIXELS = 250_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")  # not all of Pillow's: EPS would run Ghostscript
_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}


def find(inputs: Sequence[Path]) -> list[Path]:
    """The files among `inputs`, and the images at any depth in its folders, without hidden or stray files."""
    found = []
    for path in inputs:
        if not path.exists():
            raise UserError(f"{path} does not exist. Name image files or folders of them.")
        found += _images_in(path) if path.is_dir() else [path]
    return found


def read(path: Path) -> np.ndarray:
    """The first page of an image, upright, as (height, width, 3) uint8 RGB. What is transparent becomes white."""
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # ours is higher, and is checked below
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"its {image.width}×{image.height} pixels are over the limit of {MAX_PIXELS:,}")
            return np.asarray(_to_rgb(ImageOps.exif_transpose(image)))
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not a readable image. Convert it to one of: {', '.join(_FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError) as error:  # Pillow reports some damage as a SyntaxError
        raise UserError(f"{path} cannot be read: {error}. Replace it, or leave it out.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


def _images_in(folder: Path) -> list[Path]:
    # Unlike Path.rglob, glob follows linked folders and leaves out hidden names.
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    files = sorted(folder / name for name in names if not (folder / name).is_dir())
    images = [path for path in files if path.suffix.lower() in _SUFFIXES]
    if not images:
        raise UserError(f"{folder} holds no images. These are read: {', '.join(_FORMATS)}.")
    if others := [path for path in files if path.suffix.lower() not in _SUFFIXES]:
        console.print(f"Skipping {len(others)} of the files in {folder} as not images, such as {others[0].name}.")
    return images


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255
        image = Image.fromarray(_to_bytes(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Scale by the fewest bits, from 8 up, that hold the brightest pixel: cameras store 12 bits in 16."""
    levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0).clip(min=0)
    brightest = float(levels.max())
    is_fraction = values.dtype.kind == "f" and brightest <= 1
    white = 1 if is_fraction else 2 ** max(8, math.ceil(brightest).bit_length()) - 1
    return np.rint(levels * (255 / white)).astype(np.uint8)
