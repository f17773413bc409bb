"""What a TIFF holds, and the pixels of those that Pillow would refuse or cut down to 8 bits."""

import math
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_ALPHA = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_COLOURS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.RGB: 3}


class Planes(NamedTuple):
    colour: np.ndarray  # (height, width, 1 to 3), as stored
    alpha: np.ndarray | None = None  # (height, width)
    inverted: bool = False  # whether the lowest value is white
    orientation: int = 1  # as in EXIF


class Picture:
    """The file's first full-size image: one page, or a page for each channel as ImageJ and OME-TIFF store them."""

    def __init__(self, file: tifffile.TiffFile) -> None:
        if not len(file.pages):
            raise ValueError("it is truncated")
        series = next((each for each in file.series if not each.keyframe.is_reduced), file.series[0])
        self.page: Any = series.keyframe
        self._pages: list[Any] = [self.page]
        if "C" in series.axes and self.page.samplesperpixel == 1 and len(series) > 1:
            stride = math.prod(series.shape[series.axes.index("C") + 1 :]) // self.page.size
            self._pages = [series[channel * stride] for channel in range(min(series.sizes["channel"], 3))]
        self._has_alpha = bool(self.page.extrasamples) and self.page.extrasamples[-1] in _ALPHA
        self._channels = self.page.samplesperpixel - self._has_alpha
        self.is_partial = len(file.pages) > len(self._pages) or (self._channels > 3 and self.needs_planes)

    @property
    def needs_planes(self) -> bool:
        """Whether it is gray, RGB or channels, and more than the 8-bit picture that Pillow reads well."""
        if len(self._pages) > 1:
            return True
        if self.page.photometric not in _COLOURS:
            return False
        return self.page.dtype not in (np.uint8, np.bool_) or self._channels != _COLOURS[self.page.photometric]

    def planes(self) -> Planes:
        # A page's normal shape is (separate samples, depth, height, width, interleaved samples).
        arrays = [page.asarray(squeeze=False, maxworkers=1)[:, 0] for page in self._pages]
        samples = np.concatenate([plane for array in arrays for plane in array], axis=-1)
        colour, alpha = (samples[..., :-1], samples[..., -1]) if self._has_alpha else (samples, None)
        inverted = self.page.photometric == PHOTOMETRIC.MINISWHITE
        return Planes(colour[..., :3], alpha, inverted, int(self.page.tags.valueof("Orientation", 1)))
