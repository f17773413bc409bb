"""What a TIFF holds, and the pixels of those that Pillow would refuse or cut down to 8 bits."""

import math
import re
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA, 999)  # the last is Corel Draw's
_COLOURS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.RGB: 3}
_PILLOWS_CODECS = {*range(1, 9), COMPRESSION.PACKBITS, COMPRESSION.DEFLATE}  # 1 to 8: none, fax, LZW, JPEG and zlib


class Planes(NamedTuple):
    colour: np.ndarray  # (height, width, channels), as stored
    alpha: np.ndarray | None = None  # (height, width)
    alpha_may_be_data: bool = False
    inverted: bool = False  # whether the lowest value is white
    orientation: int = 1  # as in EXIF


def opaque(alpha: np.ndarray) -> int:
    return 1 if alpha.dtype.kind in "fb" else np.iinfo(alpha.dtype).max


class Picture:
    """The file's first full-size image: one page, or a page for each channel as ImageJ and OME-TIFF store them.

    With `as_channels`, the pages of a plain stack are the channels, whatever the file calls them.
    """

    def __init__(self, file: tifffile.TiffFile, as_channels: bool = False) -> None:
        if not len(file.pages):
            raise ValueError("it is truncated")
        # These formats can spread an image over several files, which tifffile would gather. Each file stands alone.
        file.is_mmstack = file.is_ndtiff = False
        if len({*re.findall(r'UUID(?:="|(?: [^>]*)?>)([\w:-]+)', file.ome_metadata or "")}) > 1:
            file.is_ome = False
        self._series = series = next((each for each in file.series if not each.keyframe.is_reduced), file.series[0])
        self.page: Any = series.keyframe
        # tifffile writes an array of (height, width, 5) as a page for each row.
        self.is_by_rows = series.axes == "QYX" and series.shape[2] < min(series.shape[:2])
        axis = 0 if self.is_by_rows or (as_channels and series.axes[1:] == "YX") else series.axes.find("C")
        self._numbers = [0]
        if axis >= 0 and self.page.samplesperpixel == 1 and len(series) > 1:
            stride = math.prod(series.shape[axis + 1 :]) // self.page.size
            self._numbers = [channel * stride for channel in range(series.shape[axis])]
        self._has_alpha = bool(self.page.extrasamples) and self.page.extrasamples[-1] in _ALPHA
        # It also marks the last of four channels as transparency, unless it is told otherwise.
        self.has_doubtful_alpha = self._has_alpha and (self.page.bitspersample > 8 or file.is_shaped or file.is_ome)
        alike = sum(each.size for each in file.series if each.keyframe.shape == self.page.shape)  # so no thumbnails
        self.has_more_planes = alike > self.page.size * len(self._numbers)
        self.unpacked_bytes = self.page.nbytes * len(self._numbers)
        is_known = self.page.compression in _PILLOWS_CODECS and not (file.is_bigtiff and file.byteorder == ">")
        self.suits_pillow = is_known and not self._has_planes()

    def _has_planes(self) -> bool:
        """Whether it is gray, RGB or channels, and more than the 8-bit picture that Pillow reads well."""
        if self._numbers[1:] or self.page.photometric not in _COLOURS:
            return bool(self._numbers[1:])
        channels = self.page.samplesperpixel - (self._has_alpha and self.page.photometric == PHOTOMETRIC.RGB)
        return self.page.dtype not in (np.uint8, np.bool_) or channels != _COLOURS[self.page.photometric]

    def planes(self) -> Planes:
        # A page's normal shape is (separate samples, depth, height, width, interleaved samples).
        pages: list[Any] = [self._series[number] for number in self._numbers] if self._numbers[1:] else [self.page]
        arrays = [page.asarray(squeeze=False, maxworkers=1)[:, 0] for page in pages]
        samples = np.concatenate([plane for array in arrays for plane in array], axis=-1)
        if self.is_by_rows and self._numbers[1:]:
            samples = samples.transpose(2, 0, 1)
        colour, last = samples[..., :-1], samples[..., -1]
        is_filler = len(self.page.extrasamples) == 1 and (last == opaque(last)).all()  # whatever its mark says
        colour, alpha = (colour, last) if self._has_alpha or is_filler else (samples, None)
        inverted, turn = self.page.photometric == PHOTOMETRIC.MINISWHITE, self.page.tags.valueof("Orientation", 1)
        return Planes(self._as_light(colour), alpha, self.has_doubtful_alpha, inverted, int(turn))

    def _as_light(self, colour: np.ndarray) -> np.ndarray:
        """From a palette's numbers, from inks, or from fewer than 8 bits."""
        if self.page.photometric == PHOTOMETRIC.PALETTE and not self._numbers[1:]:  # ImageJ has one just for display
            return (self.page.colormap.T >> 8).astype(np.uint8)[colour[..., 0].astype(int)]
        if self.page.photometric == PHOTOMETRIC.SEPARATED and colour.dtype == np.uint8 and colour.shape[-1] == 4:
            return np.asarray(Image.frombytes("CMYK", colour.shape[1::-1], colour.tobytes()).convert("RGB"))
        if self.page.bitspersample < 8:
            return colour.astype(np.uint8) * (255 // (2**self.page.bitspersample - 1))
        return colour
