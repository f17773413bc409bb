"""Data sets from tensorflow-datasets, which is imported only when one is needed."""

import contextlib
import csv
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from training.errors import UserError
from training.output import console

_PNG = b"\x89PNG"


def is_data_dir(folder: Path) -> bool:
    """Whether `folder` is empty, or is one in which tensorflow-datasets keeps its data."""
    marks = ("downloads", "*/*/dataset_info.json", "*/*/*/dataset_info.json")
    return folder.is_dir() and (not any(folder.glob("[!.]*")) or any(any(folder.glob(mark)) for mark in marks))


@contextlib.contextmanager
def prepared(name: str, folder: Path | None) -> Iterator[Any]:
    """Yield the builder of data set `name`, downloaded if need be, and explain any failure to read from it."""
    tfds = library()
    import tensorflow as tf

    try:
        builder = tfds.builder(name, data_dir=folder)
        if not builder.is_prepared():
            console.print(f"Downloading {name} to {builder.data_dir}.")
            with _one_at_a_time(builder), contextlib.redirect_stdout(sys.stderr):  # standard output is for the report
                builder = tfds.builder(name, data_dir=folder)  # another rank may have prepared it meanwhile
                builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # the network, checksums, extraction and the disk share no class of error
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise UserError(
            f"Could not download and prepare {name}: {cause}\n"
            "Check the connection and try again, or fetch the data another way and name it with --data."
        ) from error
    try:
        yield builder
    except (tf.errors.DataLossError, tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
        raise UserError(
            f"A file in {builder.data_dir} is missing or truncated. Delete that folder to have it prepared again."
        ) from error


def path_or_name(data: str | None, layout: str) -> Path | str:
    """`--data` as a path that exists, or as NAME[/CONFIG][:VERSION] of the library's data sets. No server is asked."""
    if not data:
        raise UserError(f"Give --data {layout}; or a tensorflow-datasets name.")
    if (path := Path(data).expanduser()).exists():
        return path
    match = re.fullmatch(r"([a-z][a-z0-9_]*)(/[\w.-]+)?(:[\d.*]+)?", data)
    if not (match and match[1] in library().list_builders(with_community_datasets=False)):
        raise UserError(f"{data} does not exist, and is not a name in tensorflow-datasets. Give --data {layout}.")
    return data


def as_files(name: str, write: Callable[[Any, Path], None]) -> Path:
    """The folder into which `write` puts the images of data set `name`, on first use.

    Its own records can only be read in order, and a resumed run must start in the middle of a shuffled epoch.
    """
    with prepared(name, None) as builder:
        folder = Path(builder.data_dir_root, "as_files", builder.info.full_name)
        with contextlib.nullcontext() if folder.exists() else _one_at_a_time(builder):
            if not folder.exists():
                console.print(f"Writing the images of {name} to {folder}.")
                folder.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as scratch:
                    (partial := Path(scratch, "files")).mkdir()
                    write(builder, partial)
                    partial.replace(folder)
    return folder


def _one_at_a_time(builder: Any) -> filelock.BaseFileLock:
    """A lock, because all ranks of a run start together and would each prepare the data."""
    return filelock.FileLock(Path(builder.data_dir_root, ".zoo.lock"))


def write_domains(builder: Any, folder: Path) -> None:
    """As trainA, trainB, testA and testB."""
    if not {"trainA", "trainB"} <= builder.info.splits.keys() or "image" not in builder.info.features:
        raise UserError(f"{builder.name} has no splits trainA and trainB. Choose one such as cycle_gan/horse2zebra.")
    encoded = {"image": library().decode.SkipDecoding()}
    for split in builder.info.splits:
        (folder / split).mkdir()
        for index, example in enumerate(builder.as_dataset(split=split, decoders=encoded)):
            _write_image(folder / split, f"{index:08}", example["image"].numpy())


def _write_image(folder: Path, stem: str, content: bytes) -> str:
    name = f"{stem}.{'png' if content.startswith(_PNG) else 'jpg'}"
    (folder / name).write_bytes(content)
    return name


def write_labelled(builder: Any, folder: Path) -> None:
    """With labels.csv, a table of their paths, labels and splits."""
    features, kinds = dict(builder.info.features.items()), library().features
    image, label = (key if isinstance(key, str) else "" for key in (builder.info.supervised_keys or ("", ""))[:2])
    if not isinstance(features.get(label), kinds.ClassLabel) or not isinstance(features.get(image), kinds.Image):
        image, label = "image", "label"
    has_labels = isinstance(features.get(image), kinds.Image) and isinstance(features.get(label), kinds.ClassLabel)
    if not has_labels or "train" not in builder.info.splits:
        raise UserError(f"{builder.name} has no train split of images with one label each. Choose another --data.")
    names, encoded = features[label].names, {image: library().decode.SkipDecoding()}
    with (folder / "labels.csv").open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file)
        rows.writerow(["path", "label", "split"])
        for split in sorted(builder.info.splits.keys() & {"train", "validation", "test"}):
            for index, example in enumerate(builder.as_dataset(split=split, decoders=encoded)):
                if (number := int(example[label])) >= 0:  # a test split may have its labels withheld
                    name = _write_image(folder, f"{split}-{index:08}", example[image].numpy())
                    rows.writerow([name, names[number], split])


def labelled_texts(
    name: str, keys: Sequence[str], firsts: Sequence[str], label: str | None
) -> dict[str, list[tuple[tuple[str, ...], str]]]:
    """The (texts, label) of data set `name`, by split. Unless `keys` says, a feature in `firsts` starts a pair."""
    with prepared(name, None) as builder:
        features, kinds = builder.info.features, library().features
        of_text = [key for key in features.keys() if isinstance(features[key], kinds.Text)]  # noqa: SIM118 (no mapping)
        of_class = [key for key in features.keys() if isinstance(features[key], kinds.ClassLabel)]  # noqa: SIM118
        keys = keys or sorted(of_text, key=lambda key: key not in firsts)
        label = label or ("label" if "label" in of_class or len(of_class) != 1 else of_class[0])
        if not 0 < len(keys) < 3 or not {*keys} <= {*of_text} or label not in of_class:
            raise UserError(
                f"{name} has the texts {of_text} and the class labels {of_class}. Choose one or two texts and a label "
                "with --text-column, --pair-column and --label-column."
            )
        names, splits = features[label].names, {}
        for split in sorted(builder.info.splits.keys() & {"train", "validation", "validation_matched", "test"}):
            examples = [
                (tuple(each[key].decode(errors="replace") for key in keys), names[each[label]])
                for each in builder.as_dataset(split=split).as_numpy_iterator()
                if each[label] >= 0  # a test split may have its labels withheld
            ]
            if examples:
                splits[split.removesuffix("_matched")] = examples
    return splits


def library() -> Any:
    """tensorflow_datasets, set to contact no server but the one that a data set comes from."""
    os.environ.setdefault("NO_GCE_CHECK", "true")  # or TensorFlow asks Google Cloud's metadata server who it is
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True  # or the builder looks in a cloud bucket before the disk
    if not console.is_terminal:
        tfds.disable_progress_bar()
    return tfds
