"""CIFAR-10 and CIFAR-100 from the official files, or from tensorflow-datasets. All give the same images."""

import gzip
import hashlib
import math
import tarfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import webencodings

from training.data import tfds
from training.data.images import plain_pickle
from training.data.images.feed import Examples
from training.data.splits import Splits
from training.errors import UserError
from training.output import console

SHAPE = (32, 32, 3)

_CLASSES = {"cifar10": 10, "cifar100": 100}
_OFFICIAL_COUNTS = (50_000, 10_000)
_MAX_BYTES = 2**31
_PIXELS = math.prod(SHAPE)
_FETCH_AGAIN = "Download it again from https://www.cs.toronto.edu/~kriz/cifar.html."


class Record(NamedTuple):
    image: np.ndarray
    number: int  # of its class
    class_names: list[str]
    source: str
    sha256: str
    group: str = ""

    @property
    def label(self) -> str:
        return self.class_names[self.number]


def stacked(records: Sequence[Record]) -> Examples:
    return Examples(np.stack([each.image for each in records]), np.array([each.number for each in records], np.int32))


class _Layout(NamedTuple):
    """One of the official downloads."""

    archive: str
    folder: str
    files: tuple[str, ...]  # those for training, then the one for testing, then that of the names


_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_BINARY_BATCHES = tuple(f"{batch}.bin" for batch in _BATCHES)
_LAYOUTS = {
    "cifar10": (
        _Layout("cifar-10-binary.tar.gz", "cifar-10-batches-bin", (*_BINARY_BATCHES, "batches.meta.txt")),
        _Layout("cifar-10-python.tar.gz", "cifar-10-batches-py", (*_BATCHES, "batches.meta")),
    ),
    "cifar100": (
        _Layout("cifar-100-binary.tar.gz", "cifar-100-binary", ("train.bin", "test.bin", "fine_label_names.txt")),
        _Layout("cifar-100-python.tar.gz", "cifar-100-python", ("train", "test", "meta")),
    ),
}


def load(name: str, data: str | None) -> Splits[Record]:
    """Read "cifar10" or "cifar100" from the folder or archive `data`, or from tensorflow-datasets."""
    path = None if data is None else Path(data).expanduser()
    if path and not path.exists():
        raise UserError(f"{path} does not exist. Check --data, or make that folder to have {name} downloaded into it.")
    if path and (found := _find_official(name, path)):
        cifar = _from_official(name, *found)
    elif not path or tfds.is_data_dir(path):
        cifar = _from_tfds(name, path)
    else:
        raise UserError(
            f"{path} holds no {name}. Give --data {' or '.join(layout.archive for layout in _LAYOUTS[name])}, "
            "the folder that either unpacks to, or an empty folder to download into."
        )
    if (counts := (len(cifar.train), len(cifar.test))) != _OFFICIAL_COUNTS:
        console.print(f"Note: this is not the official {name}, with {counts[0]} training and {counts[1]} test images.")
    return cifar


def _records(examples: Examples, names: list[str], file: str) -> list[Record]:
    return [
        Record(image, int(label), names, f"{file}, image {at}", hashlib.sha256(image.tobytes()).hexdigest())
        for at, (image, label) in enumerate(zip(*examples, strict=True))
    ]


def _find_official(name: str, path: Path) -> tuple[Path, _Layout, dict[str, bytes]] | None:
    """The first place at or in `path` with any file of an official layout, and those files' contents."""
    layouts = _LAYOUTS[name]
    wanted = {file for layout in layouts for file in layout.files}
    for place in (path, *(path / each.folder for each in layouts), *(path / each.archive for each in layouts)):
        if place.is_file():
            files = _read_archive(place, wanted)
        else:
            files = {file: (place / file).read_bytes() for file in wanted if (place / file).is_file()}
        if files:
            return place, max(layouts, key=lambda layout: len(files.keys() & layout.files)), files
    return None


def _read_archive(path: Path, wanted: set[str]) -> dict[str, bytes]:
    """Members by their base names. Nothing is extracted to disk."""
    files = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if member.offset_data + member.size > _MAX_BYTES:
                    raise UserError(f"{path} unpacks to over {_MAX_BYTES // 2**30} GiB, unlike CIFAR. Check --data.")
                if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                    files[name] = file.read()
            while archive.fileobj.read(1 << 20):  # gzip checks its CRC only at the very end
                pass
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(
            f"{path} is truncated, or is not a tar archive. Give --data a whole archive or the folder it unpacks to."
        ) from error
    return files


def _from_official(name: str, place: Path, layout: _Layout, files: dict[str, bytes]) -> Splits[Record]:
    if missing := [file for file in layout.files if file not in files]:
        raise UserError(f"{place} lacks {', '.join(missing)}. {_FETCH_AGAIN}")

    def read(file: str, parse: Callable[[str, bytes, int], Any]) -> Any:
        try:
            return parse(file, files.pop(file), _CLASSES[name])
        except (ValueError, TypeError) as error:
            raise UserError(f"{place / file} is truncated or damaged: {error}. {_FETCH_AGAIN}") from error

    names = read(layout.files[-1], _class_names)
    *train, test = (_records(read(file, _examples), names, Path(file).stem) for file in layout.files[:-1])
    return Splits([record for part in train for record in part], [], test)


def _examples(file: str, content: bytes, classes: int) -> Examples:
    if file.endswith(".bin"):
        size = _PIXELS + (2 if classes == 100 else 1)  # CIFAR-100 puts a coarse label before the fine one
        if len(content) % size:
            raise ValueError(f"its {len(content):,} bytes are not a whole number of {size:,}-byte records")
        records = np.frombuffer(content, np.uint8).reshape(-1, size)
        pixels, labels = records[:, -_PIXELS:], records[:, -_PIXELS - 1]
    else:
        batch = plain_pickle.loads(content)
        pixels, labels = np.asarray(batch.get("data")), np.asarray(batch.get("fine_labels", batch.get("labels")))
    if labels.ndim != 1 or not len(labels) or pixels.shape != (len(labels), _PIXELS) or pixels.dtype != np.uint8:
        raise ValueError("it holds no labelled 32×32 images")
    if not np.isin(labels, range(classes)).all():
        raise ValueError(f"it has labels outside 0 to {classes - 1}")
    planes = pixels.reshape(-1, SHAPE[2], *SHAPE[:2])
    return Examples(np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels.astype(np.int32))


def _class_names(file: str, content: bytes, classes: int) -> list[str]:
    if file.endswith(".txt"):
        names = webencodings.decode(content, "utf-8", errors="strict")[0].split()
    else:
        meta = plain_pickle.loads(content)
        stored = meta.get("fine_label_names", meta.get("label_names", []))
        names = [name.decode() if isinstance(name, bytes) else str(name) for name in stored]
    if len(names) != classes:
        raise ValueError(f"it names {len(names)} classes, not {classes}")
    return names


def _from_tfds(name: str, folder: Path | None) -> Splits[Record]:
    with tfds.prepared(name, folder) as builder:
        names, splits = list(builder.info.features["label"].names), {}
        for split in ("train", "test"):
            columns = builder.as_dataset(split=split, batch_size=-1)
            order = np.argsort(columns["id"].numpy())  # it stores them shuffled; the ids give the official order
            examples = Examples(*(columns[key].numpy()[order] for key in ("image", "label")))
            splits[split] = _records(examples, names, split)
        return Splits.of(splits)
