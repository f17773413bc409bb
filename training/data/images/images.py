"""The one reader of users' image files."""

import logging
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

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
CRUSHED = "have a channel that keeps only a few gray levels (--levels each scales each channel by itself)"
PARTIAL = "have pages or channels that are not read (see --channels)"
TRANSPARENT = "are partly transparent, and are read over white (see --channels)"

AS_RELEASED: Any = "first page"  # like "rgb", but an array of (height, width, 5) is its first row, as in version 0.1.0
_PICTURE = (None, "rgb", AS_RELEASED)
_CHOOSE = "Train with --channels all, or a list such as --channels 0,1,2,"
_FEW_LEVELS = 8
_PNG_DEPTH = 24  # the offset of the byte that holds the bits in a sample

# Pillow has these settings only for the whole process, and threads could not safely take turns to change them.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
warnings.filterwarnings("ignore", module=r"PIL\.")  # about odd tags, and sizes that are refused below
for _decoder in ("tifffile", "imagecodecs"):  # they log each oddity in a file; those that matter end in an error
    logging.getLogger(_decoder).addHandler(logging.NullHandler())


class Decoded(NamedTuple):
    pixels: np.ndarray  # (height, width, channels) uint8, upright
    remarks: set[str]


def read(path: Path, contrast: Contrast, channels: Channels = None) -> Decoded:
    """Threads may call it at once.

    `channels` is "all", or a list of the file's own. "rgb" makes a picture: the first three channels, with white where
    it is transparent. None does too, but refuses a file that may not be such a picture.
    """
    try:
        with path.open("rb") as file:
            header = file.read(_PNG_DEPTH + 1)
        if header.startswith(tiff.MAGIC):
            return _read_tiff(path, contrast, channels)
        with Image.open(path, formats=FORMATS) as image:
            _check_size(*image.size)
            if image.format == "PNG" and header[_PNG_DEPTH] == 16:
                return _from_planes(_png_planes(path, image), contrast, channels)
            return _from_pillow(image, channels)
    except UnidentifiedImageError as error:
        raise UserError(f"{path} is not a readable image. Convert it to one of: {', '.join(FORMATS)}.") from error
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is far over the limit of {MAX_PIXELS:,} pixels. Crop it, or leave it out.") from error
    except (MemoryError, UserError):
        raise
    except Exception as error:  # each decoder reports damage in its own way
        cause = getattr(error, "strerror", None) or str(error).rstrip(".") or type(error).__name__
        raise UserError(f"{path} cannot be read: {cause}. Replace it, or leave it out.") from error


def _check_size(width: int, height: int, unpacked: int = 0) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(f"its {width}×{height} pixels are over the limit of {MAX_PIXELS:,}")
    if unpacked > MAX_BYTES:
        raise ValueError(
            f"it unpacks to {unpacked / 2**30:.1f} GiB, which is over the limit of {MAX_BYTES // 2**30} GiB"
        )


def _read_tiff(path: Path, contrast: Contrast, channels: Channels) -> Decoded:
    with tifffile.TiffFile(path) as file:
        picture = tiff.Picture(file, as_channels=channels not in _PICTURE, by_rows=channels != AS_RELEASED)
        _check_size(picture.page.imagewidth, picture.page.imagelength, picture.unpacked_bytes)
        in_doubt = channels is None and picture.has_doubtful_alpha
        planes = picture.planes() if in_doubt or not picture.suits_pillow else None
    if channels is None and picture.is_by_rows:
        raise UserError(f"{path} does not say which of its axes holds the channels. {_CHOOSE} to take the last one.")
    if in_doubt and planes and planes.alpha is not None and (planes.alpha < _opaque(planes.alpha)).any():
        raise UserError(
            f"The last channel of {path} is marked as transparency, and may be data. {_CHOOSE} if it is data, "
            "or with --channels rgb if it is not."
        )
    if planes:
        decoded = _from_planes(planes, contrast, channels)
    else:
        with Image.open(path, formats=FORMATS) as image:
            image.seek(picture.page.index)
            decoded = _from_pillow(image, channels)
    return decoded._replace(remarks=decoded.remarks | {PARTIAL}) if picture.has_more_pages else decoded


def _png_planes(path: Path, image: Image.Image) -> tiff.Planes:
    samples = np.atleast_3d(imagecodecs.png_decode(path.read_bytes()))
    colour, alpha = (samples, None) if samples.shape[-1] % 2 else (samples[..., :-1], samples[..., -1])
    return tiff.Planes(colour, alpha, orientation=image.getexif().get(ExifTags.Base.Orientation, 1))


def _from_pillow(image: Image.Image, channels: Channels) -> Decoded:
    ImageOps.exif_transpose(image, in_place=True)
    if channels in _PICTURE:
        return _as_rgb(image)
    stored = image if image.mode in ("L", "LA", "RGB", "RGBA") else image.convert("L" if image.mode == "1" else "RGB")
    return Decoded(_chosen(np.atleast_3d(np.asarray(stored)), channels), set())


def _from_planes(planes: tiff.Planes, contrast: Contrast, channels: Channels) -> Decoded:
    if channels in _PICTURE:
        stored, alpha = planes.colour[..., :3], planes.alpha
        remarks = {PARTIAL} if planes.colour.shape[-1] > 3 else set()
    else:
        every = planes.colour if planes.alpha is None else np.dstack([planes.colour, planes.alpha])
        stored, alpha, remarks = _chosen(every, channels), None, set()
    pixels = stored
    if stored.dtype != np.uint8:
        pixels = contrast.to_bytes(stored)
        remarks |= {DEEP, CRUSHED} if _is_crushed(stored, pixels) else {DEEP}
    pixels = 255 - pixels if planes.inverted else pixels
    if channels not in _PICTURE:
        return Decoded(_upright(pixels, planes.orientation), remarks)
    if pixels.shape[-1] == 2:  # red and green
        pixels = np.dstack([pixels, np.zeros_like(pixels[..., 0])])
    image = Image.fromarray(_upright(pixels[..., 0] if pixels.shape[-1] == 1 else pixels, planes.orientation))
    if alpha is not None:
        image.putalpha(Image.fromarray(_upright(Contrast([0, _opaque(alpha)]).to_bytes(alpha), planes.orientation)))
    picture = _as_rgb(image)
    return Decoded(picture.pixels, remarks | picture.remarks)


def _chosen(samples: np.ndarray, channels: Any) -> np.ndarray:
    if channels != "all" and max(channels) >= samples.shape[-1]:
        raise ValueError(f"--channels asks for channel {max(channels)}, and it has 0 to {samples.shape[-1] - 1}")
    return samples if channels == "all" else samples[..., channels]


def _is_crushed(stored: np.ndarray, pixels: np.ndarray) -> bool:
    """Whether a channel that had many gray levels keeps few. A thousand or so of its pixels decide."""
    step = max(math.isqrt(math.prod(stored.shape[:2]) // 1000), 1)
    before, after = (each[::step, ::step].reshape(-1, each.shape[-1]).T for each in (stored, pixels))
    return any(
        len(np.unique(b)) > 4 * _FEW_LEVELS and np.ptp(a) < _FEW_LEVELS for b, a in zip(before, after, strict=True)
    )


def _opaque(alpha: np.ndarray) -> int:
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """EXIF's orientations 5 to 8 are 1 to 4 with the rows and columns exchanged."""
    if orientation not in range(2, 9):
        return pixels
    return np.flip(
        pixels.swapaxes(0, 1) if orientation > 4 else pixels, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    )


def _as_rgb(image: Image.Image) -> Decoded:
    remarks = set()
    if image.has_transparency_data:
        image = image.convert("RGBA")
        remarks |= {TRANSPARENT} if np.asarray(image.getchannel("A")).min() < 255 else set()
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return Decoded(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), remarks)
