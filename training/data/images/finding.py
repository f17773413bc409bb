"""Finding image files: in folders, and by the cells of a table."""

import collections
import functools
import glob
import os
from collections.abc import Sequence, Set
from pathlib import Path, PureWindowsPath

from training.data.images.images import FORMATS
from training.data.labels import composed
from training.errors import UserError
from training.output import console

SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
_STRAY = {"thumbs.db", "desktop.ini", "__macosx", "@eadir"}


def find(inputs: Sequence[Path], suffixes: Set[str] = SUFFIXES) -> list[Path]:
    """The files among `inputs`, and the images at any depth in its folders."""
    if missing := [path for path in inputs if not path.exists()]:
        raise UserError(f"{missing[0]} does not exist. Name image files or folders of them.")
    return [found for path in inputs for found in (images_in(path, suffixes) if path.is_dir() else [path])]


def images_in(folder: Path, suffixes: Set[str] = SUFFIXES) -> list[Path]:
    """The images at any depth in `folder`, with a note on its other files."""
    images, others = files_in(folder, suffixes)
    if not images:
        formats = [*FORMATS, *sorted(suffixes - SUFFIXES)]
        raise UserError(f"{folder} holds no images. These are read: {', '.join(formats)}.")
    if others:
        console.print(f"Skipping {len(others)} of the files in {folder} as not images, such as {others[0].name}.")
    return images


def files_in(folder: Path, suffixes: Set[str]) -> tuple[list[Path], list[Path]]:
    """The images and the other files at any depth in `folder`, without those that operating systems leave."""
    # Unlike Path.rglob, glob follows linked folders and leaves out hidden names.
    names = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    paths = (folder / name for name in names if _STRAY.isdisjoint(Path(name.lower()).parts))
    files = sorted(path for path in paths if not path.is_dir())
    images = [path for path in files if parted(path)[1].lower() in suffixes]
    return images, sorted({*files} - {*images})


def parted(path: Path) -> tuple[str, str]:
    """A file's name without its suffix, and the suffix, which may be .nii.gz."""
    suffix = "".join(path.suffixes[-2:]) if path.suffix.lower() == ".gz" else path.suffix
    return path.name.removesuffix(suffix), suffix


class Finder:
    """Finds the file that a cell means, also if the table was written on another system or names the file alone."""

    def __init__(self, folder: Path, suffixes: Set[str] = SUFFIXES) -> None:
        self._folder, self._suffixes = folder, suffixes

    def find(self, cell: str) -> Path:
        if len(found := self._matches(cell)) != 1:
            raise UserError(f"{cell} could be {found[0]} or {found[1]}" if found else f"{cell} does not exist")
        return found[0]

    def _matches(self, cell: str) -> list[Path]:
        if os.path.isfile(exact := self._folder / os.path.expanduser(cell)):  # noqa: PTH111, PTH113 (these never raise)
            return [Path(os.path.normpath(exact))]
        written = PureWindowsPath(composed(cell).casefold())  # which takes either kind of slash
        found = []
        for path in self._by_name.get(written.name, []):
            ours = PureWindowsPath(composed(str(path.relative_to(self._folder))).casefold()).parent.parts
            # A path from another machine ends with ours. A relative one may leave out our first folders.
            longer, shorter = (written.parent.parts, ours) if written.anchor else (ours, written.parent.parts)
            if not shorter or longer[-len(shorter) :] == shorter:
                found.append(path)
        return found

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found = collections.defaultdict(list)
        for path in files_in(self._folder, self._suffixes)[0]:
            for name in (path.name, parted(path)[0]):
                found[composed(name).casefold()].append(path)
        return found
