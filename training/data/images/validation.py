"""A pass over every listed image before training, so that no bad file turns up hours into it."""

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import rich.progress

from training.data import labels, threads
from training.data.images import images
from training.data.images.contrast import Contrast
from training.data.images.labelled import Item, Listing
from training.errors import UserError, listed
from training.output import console


class File(NamedTuple):
    item: Item
    size: tuple[int, int]  # height and width, upright
    sha256: str
    is_deep: bool
    is_partial: bool


@dataclasses.dataclass(frozen=True)
class Dataset:
    train: list[File]
    held_out: list[File]

    @property
    def class_names(self) -> list[str]:
        return sorted({file.item.label for file in self.train})

    def digest(self) -> str:
        """Identifies the files, their labels, their order and their split, wherever they lie."""
        splits = [[(file.item.label, file.sha256) for file in files] for files in (self.train, self.held_out)]
        return hashlib.sha256(ascii(splits).encode()).hexdigest()


def prepare(listing: Listing, contrast: Contrast, share: float, seed: int) -> Dataset:
    """Check the classes and the files, and hold out `share` of each class if the data has no split of its own."""
    classes = sorted({item.label for item in listing.train})
    if len(classes) < 2:
        found = f"only the class {classes[0]!r}" if classes else "no images"
        raise UserError(f"The training set has {found}. Give --data the folder or table that holds all the classes.")
    labels.require_known((item.label for item in listing.held_out), classes, "images")
    files = inspect([*listing.train, *listing.held_out], contrast)
    train, held_out = files[: len(listing.train)], files[len(listing.train) :]
    data = Dataset(train, held_out) if held_out else split(train, share, seed)
    if not data.held_out:
        raise UserError("No class has two different images, so none can be held out. Check the labels in --data.")
    if unscored := sorted({*classes} - {file.item.label for file in data.held_out}):
        console.print(f"Note: {len(unscored)} of the classes have no held-out image, such as {unscored[0]}.")
    trained = {file.sha256 for file in data.train}
    if copies := [file.item.path for file in data.held_out if file.sha256 in trained]:
        console.print(f"Note: {len(copies)} of the held-out files are copies of training files, such as {copies[0]}.")
    return data


def inspect(items: Sequence[Item], contrast: Contrast) -> list[File]:
    """Decode each file whole, since a truncated one has a sound header, and name all that fail."""

    def look(item: Item) -> File | str:
        try:
            pixels, is_deep, is_partial = images.read(item.path, contrast)
        except UserError as error:
            return str(error)
        with item.path.open("rb") as file:
            return File(item, pixels.shape[:2], hashlib.file_digest(file, "sha256").hexdigest(), is_deep, is_partial)

    looks = threads.map_ahead(look, items)
    quiet = not console.is_terminal
    results = list(rich.progress.track(looks, "checking", len(items), console=console, transient=True, disable=quiet))
    if faults := [result for result in results if isinstance(result, str)]:
        raise UserError(f"{len(faults)} of the {len(items):,} images cannot be used:{listed(faults, most=100)}")
    files = [result for result in results if isinstance(result, File)]
    if deep := sum(file.is_deep for file in files):
        rule = (
            "from {:g} to {:g}".format(*contrast.levels) if contrast.levels else "each by its own range (see --levels)"
        )
        console.print(f"Note: {deep} of the images have more than 8 bits, and are scaled {rule}.")
    if partial := [file.item.path for file in files if file.is_partial]:
        console.print(
            f"Note: {len(partial)} of the files have pages or channels that are not read, such as {partial[0]}."
        )
    return files


def split(files: Sequence[File], share: float, seed: int) -> Dataset:
    """Hold out `share` of each class: at least one image, and never all. Copies of a file stay together."""
    return Dataset(*labels.split(files, [(file.item.label, file.sha256) for file in files], share, seed))
