"""Lists of labelled images: from class folders, a table of paths and labels, or tensorflow-datasets."""

import collections
import dataclasses
import os
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from training.data import table, tfds
from training.data.images import images
from training.data.labels import LABEL_COLUMN, SPLIT_COLUMN, SPLITS, composed, held_out_split, refuse_respelt
from training.errors import UserError, listed
from training.output import console

PATH_COLUMN = table.Column(
    ("path", "file", "image", "filename", "filepath", "image path", "image name", "image file", "image id", "img"),
    "--path-column",
)
_LAYOUT = "a folder of class folders, or a CSV of paths and labels"


class Item(NamedTuple):
    label: str
    path: Path


@dataclasses.dataclass(frozen=True)
class Listing:
    """Both lists are sorted, so that every source of the same files gives the same run."""

    train: list[Item]
    held_out: list[Item]
    """The data's own validation split, or else its test split. Empty if it has neither."""


def load(data: str | None, path_column: str | None = None, label_column: str | None = None) -> Listing:
    """List the images of the folder, table or tensorflow-datasets name `data`, without opening any."""
    if data is None:
        raise UserError(f"Give --data {_LAYOUT}; or a tensorflow-datasets name.")
    path = Path(data).expanduser()
    if path.is_dir():
        splits = _from_folders(path)
    elif path.exists():
        splits = _from_table(path, path_column, label_column)
    elif tfds.is_name(data):
        splits = _from_table(tfds.as_image_files(data), None, None)
    else:
        raise UserError(f"{data} does not exist, and is not a name in tensorflow-datasets. Give --data {_LAYOUT}.")
    refuse_respelt({item.label for items in splits.values() for item in items}, data)
    held_out = splits.get(held_out_split(splits), [])
    return Listing(*(sorted(items, key=_place) for items in (splits.get("train", []), held_out)))


def _place(item: Item) -> tuple[str, list[str]]:
    return item.label, [composed(part) for part in item.path.parts]


def _from_folders(root: Path) -> dict[str, list[Item]]:
    paths = {path: path.relative_to(root).parts for path in images.images_in(root)}
    tops = {parts[0] for parts in paths.values() if len(parts) > 1}
    is_split = any(SPLITS.get(top.lower()) == "train" for top in tops)
    if is_split and (others := sorted(top for top in tops if top.lower() not in SPLITS)):
        if not any(len(parts) > 2 and parts[0].lower() in SPLITS for parts in paths.values()):
            is_split = False  # a class that is called train
        else:
            console.print(f"Skipping {', '.join(others)} in {root}: not called train, val or test.")

    splits, loose = collections.defaultdict(list), []
    for path, parts in paths.items():
        split, inner = (SPLITS.get(parts[0].lower()), parts[1:]) if is_split else ("train", parts)
        if len(inner) < 2:
            loose.append(path)
        elif split:
            splits[split].append(Item(composed(os.fsencode(inner[0]).decode(errors="replace")), path))
    if not splits:
        raise UserError(
            f"The images in {root} are not in class folders. "
            "Put each class in a folder of its name, or give --data a CSV of paths and labels."
        )
    if loose:
        console.print(f"Skipping {len(loose)} of the images as in no class folder, such as {loose[0]}.")
    return splits


def _from_table(path: Path, path_column: str | None, label_column: str | None) -> dict[str, list[Item]]:
    columns = {"path": PATH_COLUMN.called(path_column), "label": LABEL_COLUMN.called(label_column)}
    finder, problems = _Finder(path.parent), []
    entries: dict[Path, tuple[str, str, int]] = {}
    for line, cells in table.read(path, {**columns, "split": SPLIT_COLUMN}):
        split, label = SPLITS.get(cells.get("split", "train").lower()), composed(cells["label"])
        found = finder.find(cells["path"])
        if split is None:
            problems.append(f"line {line}: the split is {cells['split']!r}, and not train, val or test")
        elif len(found) != 1:
            fault = f"could be {found[0]} or {found[1]}" if found else "does not exist"
            problems.append(f"line {line}: {cells['path']} {fault}")
        elif (first := entries.setdefault(found[0], (split, label, line)))[:2] != (split, label):
            problems.append(f"line {line}: {cells['path']} has another label or split on line {first[2]}")
    if problems:
        raise UserError(f"Mend or delete these rows of {path}, whose paths start from its folder:{listed(problems)}")
    splits = collections.defaultdict(list)
    for file, (split, label, _) in entries.items():
        splits[split].append(Item(label, file))
    return splits


class _Finder:
    """Finds the file that a cell means, also if the table was written on another system or names the file alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._by_name: dict[str, list[Path]] | None = None

    def find(self, cell: str) -> list[Path]:
        if os.path.isfile(exact := self._folder / os.path.expanduser(cell)):  # noqa: PTH111, PTH113 (these never raise)
            return [Path(os.path.normpath(exact))]
        written = PureWindowsPath(composed(cell).casefold())  # which takes either kind of slash
        found = []
        for path in self._index().get(written.name, []):
            ours = PureWindowsPath(composed(str(path.relative_to(self._folder))).casefold()).parent.parts
            # A path from another machine ends with ours. A relative one may leave out our first folders.
            longer, shorter = (written.parent.parts, ours) if written.anchor else (ours, written.parent.parts)
            if not shorter or longer[-len(shorter) :] == shorter:
                found.append(path)
        return found

    def _index(self) -> dict[str, list[Path]]:
        if self._by_name is None:
            self._by_name = collections.defaultdict(list)
            for path in filter(images.is_image, images.files_in(self._folder)):
                for name in (path.name, path.stem):
                    self._by_name[composed(name).casefold()].append(path)
        return self._by_name
