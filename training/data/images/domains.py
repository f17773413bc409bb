"""Two unpaired sets of images, A and B: listing them, and batches of crops."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from training.data import tfds, threads
from training.data.images import finding, images
from training.data.images.contrast import Contrast
from training.data.images.labelled import Item
from training.data.reading import split_called
from training.data.sampler import AUGMENTATION, Share, shuffled
from training.data.splits import TRAIN, Splits
from training.errors import UserError
from training.flags import Channels
from training.output import console

DOMAINS = "AB"
_LAYOUT = "a folder that holds trainA and trainB, and perhaps testA and testB"


def load(data: str | None) -> Splits[Item]:
    """The images of the folder or tensorflow-datasets name `data`, each labelled with its domain."""
    if isinstance(root := tfds.path_or_name(data, _LAYOUT), str):
        root = tfds.as_files(root, tfds.write_domains)
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. Give --data {_LAYOUT}.")
    splits: dict[str, list[Item]] = collections.defaultdict(list)
    places, others = set(), []
    for path in finding.images_in(root):
        if found := _place(path.relative_to(root).parts[:-1]):
            places.add(found)
            splits[found[1]].append(Item(found[2], path))
        else:
            others.append(path)
    if len(sets := sorted({inside for inside, _, _ in places})) > 1:
        raise UserError(f"{root} holds several data sets, such as {sets[0] or '.'} and {sets[1]}. Give --data one.")
    for domain in DOMAINS:
        if not any(item.label == domain for item in splits.get(TRAIN, ())):
            raise UserError(f"{root} has no images in train{domain}. Give --data {_LAYOUT}.")
    if others:
        console.print(f"Skipping {len(others)} of the images as in neither domain, such as {others[0]}.")
    return Splits.of({name: sorted(items) for name, items in splits.items()})


def _place(folders: Sequence[str]) -> tuple[str, str, str] | None:
    """The folder of the data set, the split and the domain; from trainA, train_a or train/A at any depth."""
    for at in range(len(folders)):
        for name in (folders[at], "/".join(folders[at : at + 2])):
            match = re.fullmatch(r"([^/]+?)[-_ /]?([ab])", name.lower())
            if match and (split := split_called(match[1])):
                return "/".join(folders[:at]), split, match[2].upper()
    return None


def paths_of(items: Sequence[Item], domain: str) -> list[Path]:
    return [item.path for item in items if item.label == domain]


@dataclasses.dataclass(frozen=True)
class Cropper:
    """Resizes a file to `load_size`, or if that is "native" only as far as a crop needs, and crops it."""

    load_size: list[int] | str
    crop_size: list[int]
    channels: Channels = None
    contrast: Contrast = dataclasses.field(default_factory=Contrast)

    def __call__(self, path: Path, where: Sequence[float] = (0.5, 0.5)) -> np.ndarray:
        """`where` goes from 0 to 1, down and across."""
        pixels = images.read(path, self.contrast, self.channels).pixels
        if isinstance(size := self.load_size, str):
            growth = max(1, *np.divide(self.crop_size, pixels.shape[:2]))
            size = [round(side * growth) for side in pixels.shape[:2]]
        pixels = np.asarray(Image.fromarray(pixels).resize((size[1], size[0]), Image.Resampling.BICUBIC))
        top, left = ((np.subtract(size, self.crop_size) + 1) * where).astype(int)
        return pixels[top : top + self.crop_size[0], left : left + self.crop_size[1]]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Each domain is gone through in a random order, and again in another when it ends: the pairs are never fixed."""

    paths: Sequence[Sequence[Path]]  # for each domain
    crops: Sequence[Cropper]
    batch_size: int
    share: Share
    seed: int
    flip_axes: Sequence[int]

    def from_step(self, first: int) -> Iterator[list[np.ndarray]]:
        """A batch of each domain for this step and each later one. They depend on the step alone."""
        rows = self.share.rows(self.batch_size)
        wanted = (
            (domain, step * self.batch_size + int(row))
            for step in itertools.count(first)
            for domain in range(len(self.paths))
            for row in rows
        )
        loaded = threads.map_ahead(self._image, wanted)
        while True:
            yield [np.stack([next(loaded) for _ in rows]) for _ in self.paths]

    def _image(self, place: tuple[int, int]) -> np.ndarray:
        domain, position = place
        lap, index = divmod(position, len(self.paths[domain]))
        path = self.paths[domain][shuffled(len(self.paths[domain]), self.seed, domain, lap)[index]]
        *where, vertical, horizontal = np.random.default_rng([self.seed, AUGMENTATION, domain, position]).random(4)
        axes = tuple(axis for axis in self.flip_axes if (vertical, horizontal)[axis] < 0.5)
        return np.flip(self.crops[domain](path, where), axes)
