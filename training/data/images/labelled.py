"""Lists of labelled images: from class folders, a table of paths and labels, or tensorflow-datasets."""

import collections
import dataclasses
import functools
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from training.data import tfds
from training.data.images import finding, images
from training.data.labels import composed
from training.data.reading import LABEL, Reading, note_merged, splits_called, words_of
from training.data.splits import TRAIN, Splits
from training.data.tables.table import Column, Table
from training.errors import UserError, listed
from training.output import console

PATH = Column(
    ("path", "file", "image", "filename", "filepath", "image path", "image name", "image file", "image id", "img"),
    "--path-column",
)
_LAYOUT = "a folder of class folders, or a table of paths and labels"
IMAGE_WORDS = {"image", "img", "raw", "input", "frame", "scan", "photo", "picture", "original", "slice"}
MASK_WORDS = {"mask", "label", "annotation", "segmentation", "seg", "gt", "truth", "groundtruth", "trimap"}
_Folders = tuple[str, ...]  # those between the root and a file


@dataclasses.dataclass(frozen=True, order=True)
class Item:
    label: str
    path: Path
    group: str = ""

    @property
    def source(self) -> str:
        return str(self.path.absolute())

    @functools.cached_property
    def sha256(self) -> str:
        return sha256_of(self.path)


def sha256_of(path: Path) -> str:
    with images.naming(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load(data: str | None, reading: Reading) -> Splits[Item]:
    """List the images of the folder, table or tensorflow-datasets name `data`, without opening any.

    Each split is sorted, so that every source of the same files gives the same run.
    """
    source = tfds.path_or_name(data, _LAYOUT)
    if isinstance(source, str) or source.is_dir():
        reading.require_no_columns(source)
    if isinstance(source, str):
        splits = _from_table(tfds.as_files(source, tfds.write_labelled) / "labels.csv", Reading())
    else:
        splits = _from_folders(source, reading) if source.is_dir() else _from_table(source, reading)
    return Splits.of({name: sorted(items, key=_place) for name, items in reading.settled(splits, source).parts.items()})


def _place(item: Item) -> tuple[str, list[str]]:
    return item.label, [composed(part) for part in item.path.parts]


def _refuse_masks(root: Path, paths: set[Path]) -> None:
    """Masks would be learnt as a class, or as examples of one. Only beside images: `mask` and `no_mask` are classes."""
    pairs = [(path.with_stem(path.stem[:-5]), path) for path in paths if path.stem[1:].lower().endswith("_mask")]
    pairs = [pair for pair in pairs if pair[0] in paths]
    of_images, of_masks = dict[Path, Path](), dict[Path, Path]()  # by their parents
    for folder in sorted({root / each for path in paths for each in path.relative_to(root).parents[:-1]}):
        if (words := {word.removesuffix("s") for word in words_of(folder.name)}) & (IMAGE_WORDS | MASK_WORDS):
            (of_masks if words & MASK_WORDS else of_images)[folder.parent] = folder
    if pairs := sorted(pairs) or [(of_images[parent], of_masks[parent]) for parent in of_masks if parent in of_images]:
        raise UserError(
            f"{pairs[0][1]} looks like the segmentation masks of {pairs[0][0]}, and a classifier needs one label for "
            "each image. Use `zoo train segmentation`; or move the masks away and put each class in a folder; "
            "or rename it, if it is a class."
        )


def _from_folders(root: Path, reading: Reading) -> dict[str, list[Item]]:
    paths = {path: path.relative_to(root).parts[:-1] for path in finding.images_in(root)}
    places = _places(root, {*paths.values()})
    splits, loose = collections.defaultdict(list), []
    for path, folders in paths.items():
        split, inner = places[folders]
        if not inner:
            loose.append(path)
        elif split:
            splits[split].append(Item(composed(os.fsencode(inner[0]).decode(errors="replace")), path))
    if not splits:
        raise UserError(
            f"The images in {root} are not in class folders. "
            "Put each class in a folder of its name, or give --data a CSV of paths and labels."
        )
    if reading.begins_run:
        _refuse_masks(root, {item.path for items in splits.values() for item in items})
    if loose:
        console.print(f"Skipping {len(loose)} of the images as in no class folder, such as {loose[0]}.")
    return splits


def _places(root: Path, found: set[_Folders]) -> dict[_Folders, tuple[str | None, _Folders]]:
    """For each place of images: its split, and its folders without the split's. The first of those is the class."""
    deep = [folders for folders in found if folders[1:]]
    tops = _splits_among((folders[0] for folders in found if folders), loosely=bool(deep))
    # Otherwise, among folders that name no split, it is a class that is called train.
    if TRAIN in tops.values() and (all(tops.values()) or any(tops[folders[0]] for folders in deep)):
        _tell(tops, root)
        doubled = {each for each in deep if each[0] == each[1] and each[2:]}  # by unzipping
        return {each: (tops[each[0]] if each else None, each[1 + (each in doubled) :]) for each in found}
    if len(tops) < 2:
        return {each: (TRAIN, each) for each in found}
    inside = {top: _splits_among((each[1] for each in deep if each[0] == top), loosely=True) for top in tops}
    is_split = all(TRAIN in own.values() for own in inside.values()) and any(
        {TRAIN} < {*own.values()} - {None} for own in inside.values()
    )  # as CLASS/train and CLASS/test
    below = [{each[1 + is_split] for each in deep if each[0] == top and each[1 + is_split :]} for top in tops]
    if len(below[0]) > 1 and all(own == below[0] for own in below):
        console.print(
            f"Note: the classes are {', '.join(sorted(tops)[:5])}, and each holds {', '.join(sorted(below[0])[:5])}. "
            "If those are the classes, put them in folders called train, val and test, and give --data their parent."
        )
    if not is_split:
        return {each: (TRAIN, each) for each in found}
    for top, own in inside.items():
        _tell(own, root / top)
    return {each: (inside[each[0]][each[1]] if each[1:] else TRAIN, each[:1]) for each in found}


def _splits_among(names: Iterable[str], loosely: bool = False) -> dict[str, str | None]:
    """Names such as seg_train count only among folders that are all named so, since train_station may be a class."""
    loose = splits_called(names, loosely)
    prefixes = {name.lower().partition("train")[0] for name, split in loose.items() if split == TRAIN} - {""}
    is_family = all(loose.values()) or any(all(name.lower().startswith(each) for name in loose) for each in prefixes)
    return loose if is_family and len({*loose.values()} - {None}) > 1 else splits_called(loose)


def _tell(splits: dict[str, str | None], folder: Path) -> None:
    note_merged(splits, folder)
    if others := [name for name, split in splits.items() if not split]:
        console.print(f"Skipping {', '.join(others)} in {folder}: not called train, val or test.")


def _from_table(path: Path, reading: Reading) -> dict[str, list[Item]]:
    columns = {"path": PATH.called(reading.path), "label": LABEL.called(reading.label)}
    finder, problems = finding.Finder(path.parent), []
    entries: dict[Path, tuple[str, Item, int]] = {}
    for line, cells, _ in reading.rows(Table(path, reading.encoding), columns):
        try:
            item = Item(cells["label"], finder.find(cells["path"]), cells["group"])
        except UserError as error:
            problems.append(f"line {line}: {error}")
            continue
        if (first := entries.setdefault(item.path, (cells["split"], item, line)))[:2] != (cells["split"], item):
            problems.append(f"line {line}: {cells['path']} has another label or split or group on line {first[2]}")
    if problems:
        raise UserError(f"Mend or delete these rows of {path}, whose paths start from its folder:{listed(problems)}")
    splits = collections.defaultdict(list)
    for split, item, _ in entries.values():
        splits[split].append(item)
    return splits
