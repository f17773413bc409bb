"""`predict` and `export` for a CycleGAN run."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast, get_args

import keras
import tensorflow as tf
from PIL import Image

import zoo
from training import models
from training.cluster import capacity
from training.data.images import finding, images
from training.data.images.contrast import Contrast
from training.data.images.domains import Cropper
from training.errors import UserError
from training.flags import Direction
from training.recipes.common.preprocessing import stretch
from training.run import Config, replacing
from training.settings import CycleGan
from zoo.memory import machine
from zoo.models.cyclegan import host_bytes
from zoo.units import format_bytes

DIRECTIONS: tuple[str, ...] = get_args(Direction)


def generator(gan: Any, direction: str) -> keras.Model:
    return gan.generator_ab if direction[0] == "A" else gan.generator_ba


def croppers(settings: CycleGan, resolved: dict[str, Any]) -> dict[str, Cropper]:
    """For each domain, with its own levels."""
    levels = resolved["levels"]
    return {domain: Cropper(*settings.sizes(), settings.channels, Contrast(levels[domain])) for domain in levels}


def require_three(path: Path, shape: tuple[int, ...]) -> None:
    if shape[2] != 3:
        raise UserError(f"{path} has {shape[2]} channels, and a CycleGAN takes 3. Train with --channels 0,1,2 or rgb.")


def to_floats(pixels: Any) -> Any:
    return tf.cast(pixels, tf.float32) / 127.5 - 1


def to_bytes(values: Any) -> Any:
    return tf.cast(tf.round((values + 1) * 127.5), tf.uint8)


def predict(
    config: Config, model_path: Path, inputs: Sequence[str], direction: str | None, out: Path | None
) -> list[dict[str, Any]]:
    """Write each image's translation as a PNG file of the same size, under a name that is not taken."""
    settings = cast(CycleGan, config.settings)
    direction = direction or settings.direction
    if direction not in DIRECTIONS:
        raise UserError(f"--direction must be AtoB or BtoA, not {direction!r}.")
    folder = model_path.parent / "translations" / direction if out is None else out
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder for the translations.")
    paths = finding.find([Path(given).expanduser() for given in inputs])
    model, rows = generator(models.of_run(model_path), direction), []
    contrast = Contrast(config.resolved["levels"][direction[0]])
    for path in paths:
        row: dict[str, Any] = {"path": str(path), "translation": None, "error": None}
        try:
            picture = _translated(model, path, images.read(path, contrast, settings.channels).pixels)
            folder.mkdir(parents=True, exist_ok=True)
            names = (f"{path.stem}{f'-{number}' if number > 1 else ''}.png" for number in itertools.count(1))
            target = next(folder / name for name in names if not (folder / name).exists())
            with replacing(target) as partial:
                picture.save(partial)
            row["translation"] = str(target)
        except UserError as error:  # one bad file must not cost the other results
            row["error"] = str(error)
        rows.append(row)
    return rows


def _translated(model: keras.Model, path: Path, pixels: Any) -> Image.Image:
    require_three(path, pixels.shape)
    needed, free = host_bytes(model, pixels.shape[0] * pixels.shape[1]), machine.free_host_memory()
    if needed > free:
        raise UserError(f"{path} needs {format_bytes(needed)} of host memory, and {format_bytes(free)} is free.")
    with capacity.explaining_memory():
        with tf.device("CPU"):
            image = to_floats(pixels).numpy()
        translation = zoo.translate(model, image)
        with tf.device("CPU"):
            return Image.fromarray(to_bytes(translation).numpy())


def export(config: Config, model_path: Path, target: Path) -> None:
    gan, settings = models.of_run(model_path), cast(CycleGan, config.settings)

    def serve(direction: str, images: Any) -> dict[str, Any]:
        if images.dtype.is_floating:
            images = stretch(images, Contrast(config.resolved["levels"][direction[0]]), 3)
        return {"translations": to_bytes(generator(gan, direction)(to_floats(images), training=False))}

    archive = keras.export.ExportArchive()
    for direction in DIRECTIONS:
        archive.track(generator(gan, direction))
    pixels, levels = tf.TensorSpec([None, None, None, 3], tf.uint8, "images"), tf.TensorSpec([None] * 4, name="images")
    for name, direction in {"serve": settings.direction, "a_to_b": "AtoB", "b_to_a": "BtoA"}.items():
        for suffix, spec in (("", pixels), ("_levels", levels)):
            archive.add_endpoint(name + suffix, tf.function(functools.partial(serve, direction)), [spec])
    archive.write_out(str(target), verbose=False)
