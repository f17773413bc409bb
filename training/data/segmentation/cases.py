"""Lists of images with their masks: from folders, from a table, or as dataset.json gives them."""

import collections
import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from training.data.images import finding
from training.data.images.labelled import IMAGE_WORDS, MASK_WORDS, PATH, Item, sha256_of
from training.data.labels import composed
from training.data.reading import Reading, split_called, words_of
from training.data.segmentation import description
from training.data.segmentation.description import Description
from training.data.segmentation.scans import SUFFIXES
from training.data.splits import TEST, TRAIN, Splits
from training.data.tables.table import Column, Table
from training.errors import UserError, listed
from training.output import console

IMAGE = dataclasses.replace(PATH, headings=("image", "scan", "volume", "images", *PATH.headings))
MASK = Column(
    (
        *(
            word + end
            for end in ("", "s", " path", " file", " name")
            for word in ("mask", "label", "segmentation", "seg")
        ),
        "annotation",
        "gt",
        "ground truth",
    ),
    "--mask-column",
)
_LAYOUT = "a folder with images/ and masks/, a table with a column for each, or a folder with dataset.json"
_IMAGE_WORDS = IMAGE_WORDS | {"volume", "imaging"}
_MASK_WORDS = MASK_WORDS | {"ann", "lbl"}
_SPLIT_ENDINGS = {"tr": TRAIN, "ts": TEST}  # as in imagesTr
_WORD = "|".join(sorted(_IMAGE_WORDS | _MASK_WORDS))
_AFFIX = re.compile(rf"^(?:{_WORD})s?(?![a-z])[-_. ]*|[-_. ]*(?<![a-z])(?:{_WORD})s?$")
_Parts = dict[str, list["Case"]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case(Item):
    """Its `path` is its first image. It has no one label, so splits are drawn among all cases alike."""

    images: tuple[Path, ...]
    mask: Path

    @functools.cached_property
    def sha256(self) -> str:
        return digest(self.images)


def digest(paths: Iterable[Path]) -> str:
    first, *rest = each = [*map(sha256_of, paths)]
    return hashlib.sha256("".join(each).encode()).hexdigest() if rest else first


def described(data: str | None) -> Description:
    """By the dataset.json in the folder `data`, or beside the table."""
    return description.of(_folder(_source(data)))


def load(data: str | None, reading: Reading) -> Splits[Case]:
    """List the cases without opening any. Each split is sorted, so that every source of them gives the same run."""
    source = _source(data)
    if source.is_dir() or source.name == description.NAME:
        reading.require_no_columns(source)
        root, about = _folder(source), described(data)
        parts = _from_list(root, about) if about.listed else _from_folders(root, about)
    else:
        parts = _from_table(source, reading, described(data))
    parts = {split: sorted(own, key=lambda case: [*map(composed, case.path.parts)]) for split, own in parts.items()}
    return reading.settled(parts, source)


def by_case(paths: Iterable[Path], count: int) -> dict[Path, list[Path]]:
    """CASE_0000.png and CASE_0001.png under CASE.png, where a case has `count` such files. Others stand alone."""
    found = collections.defaultdict(list)
    for path in paths:
        name, suffix = finding.parted(path)
        is_channel = (match := re.fullmatch(r"(.+)_(\d{4})", name)) and int(match[2]) < count
        found[path.with_name(match[1] + suffix) if match and is_channel else path].append(path)
    return found


def channel_files(case: Path, count: int) -> list[Path]:
    name, suffix = finding.parted(case)
    return [case.with_name(f"{name}_{number:04}{suffix}") for number in range(count)]


def files_of(path: Path, count: int) -> list[Path]:
    """All the files of the case to which `path` belongs, whether they exist or not."""
    (case,) = by_case([path], count)
    return [path] if case == path else channel_files(case, count)


def files_per_case(about: Description) -> int:
    """0 if the files' names have no numbers of channels."""
    return max(len(about.channels), 1) if about.has_channel_files else 0


def _source(data: str | None) -> Path:
    if data is None or not Path(data).exists():
        raise UserError(f"{data} does not exist. " * (data is not None) + f"Give --data {_LAYOUT}.")
    return Path(data)


def _folder(source: Path) -> Path:
    return source if source.is_dir() else source.parent


def _case(images: Iterable[Path], mask: Path, group: str = "") -> Case:
    images = tuple(images)
    return Case("", images[0], group, images=images, mask=mask)


def _from_list(root: Path, about: Description) -> _Parts:
    finder, found, faults = finding.Finder(root, SUFFIXES), [], []
    for images, mask in about.listed:
        try:
            found.append(_case(map(finder.find, images), finder.find(mask)))
        except UserError as error:
            faults.append(str(error))
    if faults:
        raise UserError(f"Restore these files of {root / description.NAME}, or delete their entries:{listed(faults)}")
    has_tests = (root / "imagesTs").is_dir() and (root / "labelsTs").is_dir()
    tests = _from_folders(root, about, ("imagesTs", "labelsTs")).get(TEST, []) if has_tests else []
    return {TRAIN: [*dict.fromkeys(found)], TEST: tests}


def _from_table(path: Path, reading: Reading, about: Description) -> _Parts:
    columns = {"image": IMAGE.called(reading.path), "mask": MASK.called(reading.mask)}
    finder, faults, parts = finding.Finder(path.parent, SUFFIXES), [], collections.defaultdict(list)
    seen: dict[Path, tuple[str, Case, int]] = {}
    for line, cells, _ in reading.rows(Table(path, reading.encoding), columns, "mask"):
        try:
            images = files_of(finder.find(cells["image"]), files_per_case(about))
            case = _case(images, finder.find(cells["mask"]), cells["group"])
        except UserError as error:
            faults.append(f"line {line}: {error}")
            continue
        if (first := seen.setdefault(case.path, (cells["split"], case, line)))[:2] != (cells["split"], case):
            faults.append(f"line {line}: {cells['image']} has another mask or split or group on line {first[2]}")
    if faults:
        raise UserError(f"Mend or delete these rows of {path}, whose paths start from its folder:{listed(faults)}")
    for split, case, _ in seen.values():
        parts[split].append(case)
    return parts


def _from_folders(root: Path, about: Description, inside: Iterable[str] = ("",)) -> _Parts:
    paths = [path for folder in inside for path in finding.files_in(root / folder, SUFFIXES)[0]]
    count, skipped = files_per_case(about), []
    sides: dict[tuple[str, ...], dict[str, list[Path]]] = collections.defaultdict(lambda: {"image": [], "mask": []})
    places = {path: _place(path.relative_to(root)) for path in paths}
    roles = {role for role, _ in places.values()}
    for path, (role, folders) in places.items():
        name = composed(finding.parted(path)[0]).casefold()
        if "mask" not in roles and "mask" in map(_role, _AFFIX.findall(name)):
            role = "mask"
        if role is None and "image" in roles:
            skipped.append(path)
            continue
        if role != "mask":
            (path,) = by_case([path], count)
            name = composed(finding.parted(path)[0]).casefold()
        side = sides[*folders, _AFFIX.sub("", name)][role or "image"]
        side += [path] * (path not in side)
    if not all(any(pair[role] for pair in sides.values()) for role in ("image", "mask")):
        raise UserError(f"{root} does not hold both images and masks. Give --data {_LAYOUT}.")
    if skipped:
        console.print(f"Skipping {len(skipped):,} files as in no folder of images or masks, such as {skipped[0]}.")
    return _paired(sides, count, root)


def _paired(sides: dict[tuple[str, ...], dict[str, list[Path]]], count: int, root: Path) -> _Parts:
    parts, faults = collections.defaultdict(list), []
    has_test_masks = any(pair["mask"] for (split, *_), pair in sides.items() if split == TEST)
    for (split, *_), pair in sides.items():
        images, masks = pair["image"], pair["mask"]
        if split == TEST and not has_test_masks:  # as in a contest, which keeps them back
            continue
        if twins := next((own for own in (images, masks) if own[1:]), None):
            faults.append(f"{twins[0]} and {twins[1]} are named for the same case")
        elif not (images and masks):
            faults.append(f"{images[0]} has no mask" if images else f"{masks[0]} has no image")
        else:
            files = channel_files(images[0], count) if count and not images[0].exists() else images
            faults += [f"{file} is missing" for file in files if not file.exists()]
            parts[split].append(_case(files, masks[0]))
    if faults:
        raise UserError(f"Each image in {root} needs one mask of its name. Mend or remove these:{listed(faults)}")
    if unlabelled := len(sides) - sum(map(len, parts.values())):
        console.print(f"Skipping the {unlabelled:,} test images in {root} as having no masks.")
    return parts


def _place(path: Path) -> tuple[str | None, tuple[str, ...]]:
    """Whether its folders call it an image or a mask; and its split, followed by its other folders."""
    role, split, others = None, TRAIN, []
    for folder in path.parts[:-1]:
        words, own = words_of(folder), _role(folder)
        named = split_called(folder, loosely=bool(own)) or (_SPLIT_ENDINGS.get(words[-1]) if own else None)
        role, split = own or role, named or split
        if not (own or named):
            others.append(composed(folder).casefold())
        elif digits := "".join(re.findall(r"\d+", folder)):  # scan1/ and scan2/ may hold the same names
            others.append(digits)
    return role, (split, *others)


def _role(name: str) -> str | None:
    words = {word.removesuffix("s") for word in words_of(name)}
    return "mask" if words & _MASK_WORDS else "image" if words & _IMAGE_WORDS else None
