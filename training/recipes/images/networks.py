"""A network for the user's classes, from the zoo, `keras.applications` or a .keras file. Each gives logits."""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np

import zoo
from training import models
from training.errors import UserError
from training.recipes.common import heads
from training.run import Run
from training.settings import Images
from zoo.blocks import batch_norms, sublayers

NORM_MOMENTUM = 0.9  # at Keras's 0.99, the moving statistics lag far behind in a run of a few hundred steps


def create(settings: Images, shape: tuple[Any, ...], classes: int) -> keras.Model:
    """The plain model, for images of `shape`. A file has its own height and width."""
    if settings.model.endswith(".keras"):
        return _from_file(settings, classes, shape[2])
    if shape[2] == 3 or settings.weights is None:
        return _built(settings, shape, classes, settings.weights)
    model = _built(settings, shape, classes, None)
    _adapt(_built(settings, (*shape[:2], 3), classes, settings.weights), model, settings.model)
    return model


def _adapt(pretrained: keras.Model, model: keras.Model, name: str) -> None:
    """Copy weights for RGB. As in timm, the first kernel is summed for one channel, and else repeated and scaled."""
    (first, *rest), count = pretrained.get_weights(), model.input_shape[-1]
    if first.ndim != 4 or [*map(type, sublayers(pretrained))] != [*map(type, sublayers(model))]:
        raise UserError(f"The weights of {name} scale three colours. Give --channels three, or use another --model.")
    adapted = first.sum(axis=2, keepdims=True) if count == 1 else first[:, :, np.arange(count) % 3] * 3 / count
    model.set_weights([adapted, *rest])


def _built(settings: Images, shape: tuple[int | None, ...], classes: int, weights: str | None) -> keras.Model:
    options: dict[str, Any] = {"input_shape": shape, "weights": weights, **settings.model_options()}
    if settings.model in models.applications():
        return _from_applications(settings, classes, options)
    options |= {"classes": classes, "classifier_activation": None, "norm_momentum": NORM_MOMENTUM}
    return models.create_model(settings.model, settings.precision, **options)


def is_pretrained(settings: Images, model: keras.Model) -> bool:
    """A .keras file counts as pretrained, unless its batch norm has never seen a batch."""
    if not settings.model.endswith(".keras"):
        return settings.weights is not None
    return not batch_norms(model) or any(np.any(layer.moving_mean) for layer in batch_norms(model))


def input_scale(settings: Images, model: keras.Model, count: int) -> dict[str, Any]:
    """The `mean`, `std` and `channels` of `Preprocessing` that the model expects, for images of `count` channels."""
    if settings.model.endswith(".keras"):
        scale = _scale_of_file(Path(settings.model))
    elif settings.model in zoo.list_models():
        own = zoo.preprocessing(settings.model, settings.weights)
        scale = {"mean": list(own.mean), "std": list(own.std), "channels": "rgb"}
    else:
        scale = _scale_of_application(settings.model)
    taken = model.input_shape[-1]
    if count != 3 or taken == 1:
        scale["channels"] = "gray" if taken < count else "rgb"  # which leaves them in their order
    for name in ("mean", "std"):
        if len(scale[name]) not in (1, taken):
            scale[name] = [float(np.mean(scale[name]))]
        if given := getattr(settings, name):
            if len(given) not in (1, taken):
                kind = "gray images" if taken == 1 else f"{taken} channels"
                raise UserError(f"{settings.model} takes {kind}. Give --{name} one number, or one for each channel.")
            scale[name] = given[::-1] if scale["channels"] == "bgr" else given
    return scale


def _from_applications(settings: Images, classes: int, options: dict[str, Any]) -> keras.Model:
    dropout = options.pop("dropout", None)
    if settings.weights not in (None, "imagenet") and not Path(settings.weights or "").is_file():
        raise UserError(f"--weights of {settings.model} must be imagenet or a file, and {settings.weights} is neither.")
    try:
        body = models.create_model(settings.model, settings.precision, include_top=False, **options)
    except Exception as error:
        if type(error) is not Exception:  # Keras gives a failed download no class of its own
            raise
        raise UserError(f"{error}\nCheck the connection, or fetch that file and name it with --weights.") from error
    return heads.with_head(body, classes, dropout=dropout)


def _scale_of_application(name: str) -> dict[str, Any]:
    """Each family's `preprocess_input` is a shift and a scale, perhaps after a swap to BGR. Two colours reveal it."""
    preprocess = sys.modules[models.applications()[name].__module__].preprocess_input
    black, white, red = np.asarray(preprocess(np.array([[[[0, 0, 0], [255, 255, 255], [255, 0, 0]]]], float)))[0, 0]
    std = 255 / (white - black)
    channels = "bgr" if red[0] == black[0] else "rgb"
    return {"mean": (0 - black * std).round(4).tolist(), "std": std.round(4).tolist(), "channels": channels}


def _from_file(settings: Images, classes: int, count: int) -> keras.Model:
    if settings.weights is not None:
        raise UserError("A .keras file brings its own weights. Leave --weights out.")
    model = models.create_model(settings.model, settings.precision, checkpoint=False, **settings.model_options())
    inputs, outputs = getattr(model, "inputs", []), getattr(model, "outputs", [])
    counts, kind = ((1, 3), "gray or RGB images") if count == 3 else ((count,), f"images of {count} channels")
    takes_images = len(inputs) == 1 and len(inputs[0].shape) == 4 and inputs[0].shape[-1] in counts
    if not takes_images or len(outputs) != 1 or len(outputs[0].shape) not in (2, 4):
        raise UserError(
            f"{settings.model} must be a Functional or Sequential model from one batch of {kind} "
            "(channels last) to one batch of class scores or features."
        )
    return heads.with_new_top(model, classes) or heads.with_head(model, classes)


def _scale_of_file(path: Path) -> dict[str, Any]:
    """A run's model gets that run's scaling. Any other gets 0-255 pixels, as a model with Rescaling expects."""
    run = Run(path.parent)
    resolved = run.config().resolved if path in (run.model_path, run.best_path) and run.has_snapshot() else {}
    return {name: resolved.get(name, usual) for name, usual in (("mean", [0.0]), ("std", [1.0]), ("channels", "rgb"))}
