"""The one reader of users' image files."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from training.data.images import tiff
from training.data.images.contrast import Contrast
from training.errors import UserError
from training.flags import Channels

MAX_PIXELS, MAX_BYTES = 250_000_000, 2**32  # of a picture, and of all its channels unpacked
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF")  # not all of Pillow's: EPS would run Ghostscript

# What the user should hear about some files.
DEEP = "have more than 8 bits"
PARTIAL = "have pages or channels that are not read (see --channels)"
TRANSPARENT = "are partly transparent, and are read over white (see --channels)"

_PNG_DEPTH = 24  # the offset of the byte that holds the bits in a sample

# Pillow has these settings only for the whole process, and threads could not safely take turns to change them.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd tags, and sizes that are refused below
for _decoder in ("tifffile", "imagecodecs"):  # they log each oddity in a file; those that matter end in an error
    logging.getLogger(_decoder).addHandler(logging.NullHandler())


class Decoded(NamedTuple):
    pixels: np.ndarray  # (height, width, channels) from 0 to 255, upright: uint8, unless the contrast is not rounded
    remarks: set[str]


class Stored(NamedTuple):
    values: np.ndarray  # (height, width, channels) in the file's own type, upright
    remarks: set[str]
    is_picture: bool = False  # whether one or two channels are still to become red, green and blue
    opacity: np.ndarray | None = None  # (height, width, 1) from 0 to 1
    inverted: bool = False  # whether the lowest value is white
    orientation: int = 1  # in which it was stored, as in EXIF


def read(path: Path, contrast: Contrast, channels: Channels = None) -> Decoded:
    """The image as a model gets it. Threads may call it at once."""
    stored = load(path, channels)
    with naming(path):
        return shown(stored, contrast)


def shown(stored: Stored, contrast: Contrast) -> Decoded:
    pixels, remarks, is_picture, opacity, inverted, _ = stored
    if pixels.dtype != np.uint8:
        pixels, remarks = contrast.scaled(pixels), remarks | {DEEP}
    pixels = 255 - pixels if inverted else pixels
    if is_picture and pixels.shape[-1] < 3:  # gray, or red and green
        pixels = np.dstack([pixels] * 3 if pixels.shape[-1] == 1 else [pixels, np.zeros_like(pixels[..., 0])])
    if opacity is not None:
        over_white = 255 - (255 - pixels) * opacity
        pixels = np.rint(over_white).astype(np.uint8) if pixels.dtype == np.uint8 else over_white
    return Decoded(pixels if contrast.rounded else pixels.astype(np.float32, copy=False), remarks)


def load(path: Path, channels: Channels = None) -> Stored:
    """The file's own values.

    `channels` is "all", or a list of the file's own. "rgb" makes a picture: the first three channels, with white where
    it is transparent. None makes a picture of a picture, and takes all of a stack.
    """
    # Given a name instead of a file, Pillow maps the pixels into memory, and scrambles a TIFF that lies on its side.
    with naming(path), path.open("rb") as file:
        header = file.read(_PNG_DEPTH + 1)
        if header.startswith(tiff.MAGIC):
            return _load_tiff(path, file, channels)
        with Image.open(file, formats=FORMATS) as image:
            check_size(*image.size)
            if channels is None and image.format != "MPO" and getattr(image, "is_animated", False):  # MPO has previews
                raise UserError(f"{path} is an animation. Save one frame, or train with --channels rgb for the first.")
            if image.format == "PNG" and header[_PNG_DEPTH] == 16:
                return _from_planes(_png_planes(path, image), channels)
            return _from_pillow(image, channels)


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not a readable image. Convert it to one of: {', '.join(FORMATS)}.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is far over the limit of {MAX_PIXELS:,} pixels. Crop it, or leave it out.") from error
    except (MemoryError, UserError):
        raise
    except Exception as error:  # each decoder reports damage in its own way
        cause = getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
        raise UserError(f"{path} cannot be read: {cause}. Replace it, or leave it out.") from error


def check_size(width: int, height: int, unpacked: int = 0) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"its {width}×{height} pixels are over the limit of {MAX_PIXELS:,}")
    if unpacked > MAX_BYTES:
        raise ValueError(f"it unpacks to {unpacked / 2**30:.1f} GiB, over the limit of {MAX_BYTES // 2**30} GiB")


def _load_tiff(path: Path, opened: BinaryIO, channels: Channels) -> Stored:
    with tifffile.TiffFile(path) as file:
        picture = tiff.Picture(file, as_channels=channels != "rgb")
        check_size(picture.page.imagewidth, picture.page.imagelength, picture.unpacked_bytes)
        if channels is None and picture.has_more_planes:
            raise UserError(
                f"{path} holds several images, such as depths or times. Save one of them, or their projection; "
                "or train with --channels all to take the first."
            )
        if picture.suits_pillow and not (channels is None and picture.has_doubtful_alpha):
            with Image.open(opened, formats=FORMATS) as image:
                image.seek(picture.page.index)
                stored = _from_pillow(image, channels)
        else:
            stored = _from_planes(picture.planes(), channels)
    return stored._replace(remarks=stored.remarks | {PARTIAL}) if picture.has_more_planes else stored


def _png_planes(path: Path, image: Image.Image) -> tiff.Planes:
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    colour, alpha = (samples, None) if samples.shape[-1] % 2 else (samples[..., :-1], samples[..., -1])
    return tiff.Planes(colour, alpha, True, orientation=image.getexif().get(ExifTags.Base.Orientation, 1))


def _from_pillow(image: Image.Image, channels: Channels) -> Stored:
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    ImageOps.exif_transpose(image, in_place=True)
    if channels in (None, "rgb"):
        mode = "RGBA" if image.has_transparency_data else "RGB"
    else:
        mode = image.mode if image.mode in ("L", "LA", "RGB", "RGBA") else "L" if image.mode == "1" else "RGB"
    samples = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    planes = tiff.Planes(samples[..., :-1], samples[..., -1]) if mode.endswith("A") else tiff.Planes(samples)
    return _from_planes(planes, channels)._replace(orientation=orientation)


def _from_planes(planes: tiff.Planes, channels: Channels) -> Stored:
    colour, count = upright(planes.colour, planes.orientation), planes.colour.shape[-1]
    alpha = None if planes.alpha is None else upright(planes.alpha, planes.orientation)[..., None]
    is_opaque = alpha is None or (alpha == tiff.opaque(alpha)).all()
    if channels is None:
        channels = "rgb" if count in (1, 3) and (is_opaque or not planes.alpha_may_be_data) else "all"
    if channels == "rgb":
        opacity = None if alpha is None or is_opaque else np.float32(alpha / tiff.opaque(alpha)).clip(0, 1)
        remarks = {remark for remark, holds in ((PARTIAL, count > 3), (TRANSPARENT, not is_opaque)) if holds}
        return Stored(colour[..., :3], remarks, True, opacity, planes.inverted, planes.orientation)
    every = colour if alpha is None else np.dstack([colour, alpha])
    if channels != "all" and max(channels) >= every.shape[-1]:
        raise ValueError(f"--channels asks for channel {max(channels)}, and it has 0 to {every.shape[-1] - 1}")
    chosen = every if channels == "all" else every[..., channels]
    return Stored(chosen, set(), inverted=planes.inverted, orientation=planes.orientation)


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """EXIF's orientations 5 to 8 are 1 to 4 with the rows and columns exchanged."""
    flips = dict(enumerate([(), (1,), (0, 1), (0,)] * 2, 1)).get(orientation, ())
    return np.flip(pixels.swapaxes(0, 1) if 4 < orientation < 9 else pixels, flips)
