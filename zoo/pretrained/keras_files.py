"""Weights in Keras's own formats, saved from our models or from those of `keras.applications`."""

import os
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import keras

from zoo.pretrained.transfer import leaves, transfer

SUFFIXES = (".keras", ".h5", ".hdf5", ".weights.json")
_UNREADABLE = (ValueError, KeyError, OSError, zipfile.BadZipFile)


def is_one(weights: str | os.PathLike[str]) -> bool:
    return str(weights).endswith(SUFFIXES)


def load(model: keras.Model, weights: str | os.PathLike[str] | None, application: str | None = None) -> None:
    """Load a builder's `weights=`. `application` names the same network in `keras.applications`, if it is there."""
    if weights is None:
        return None
    stock = getattr(keras.applications, application or "", None)
    if weights == "imagenet":
        if stock is None:
            raise ValueError(f"There are no ImageNet weights for {model.name}. Give a weights file, or None.")
        try:
            source = stock(weights="imagenet")
        except Exception as error:  # Keras reports a failed download as a bare Exception
            raise ValueError(f"Keras could not fetch the ImageNet weights: {error}. Give a weights file.") from error
        return _copy(source, model, "Keras's ImageNet model")
    path = Path(weights).expanduser()
    if not path.is_file() or not path.name.endswith(SUFFIXES):
        problem = "is not a Keras weights file (.weights.h5, .keras or .h5)" if path.exists() else "does not exist"
        raise ValueError(f"weights={str(weights)!r} {problem}.")
    try:
        return _read(model, path)
    except _UNREADABLE as error:
        cause = error
    for source in _candidates(stock, model, path) if stock else ():
        try:
            _read(source, path)
        except _UNREADABLE:
            continue
        return _copy(source, model, str(path))
    reason = " ".join(str(cause).split())[:300]
    raise ValueError(f"{path} is damaged, or does not fit {model.name} with these options: {reason}") from cause


def _read(model: keras.Model, path: Path) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
        model.load_weights(path)


def _candidates(stock: type, model: keras.Model, path: Path) -> Iterator[keras.Model]:
    """Keras's networks that the file may have come from. Only a network of the right shape can read it."""
    if not (h5py.is_hdf5(path) or zipfile.is_zipfile(path) or path.suffix == ".json"):
        return
    for channels in dict.fromkeys([model.input_shape[-1], 3]):
        for classes in (*dict.fromkeys([model.outputs[-1].shape[-1], 1000]), None):
            yield stock(weights=None, input_shape=(224, 224, channels), include_top=bool(classes), classes=classes)


def _copy(source: keras.Model, model: keras.Model, described: str) -> None:
    transfer(model, {layer.name: layer.get_weights() for layer in leaves(source)}, described)
