"""What `zoo train images` works out when a run begins, and the model that follows from it."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np

import zoo
from training.cluster import ALONE, Cluster
from training.data import labels
from training.data.images import images, inspection, shapes
from training.data.images.contrast import Contrast
from training.data.images.inspection import Looks
from training.data.images.labelled import Item
from training.data.splits import Splits
from training.errors import UserError
from training.output import console
from training.recipes.common import classifier, runtime
from training.recipes.common.preprocessing import Preprocessing
from training.recipes.common.schedule import adam_scale
from training.recipes.images import networks
from training.settings import Images
from zoo.blocks import batch_norms
from zoo.memory import StepSpec

SIDE = 224
BATCH_SIZE, BATCH_PIXELS = 16, 2**22  # the default batch has at most this many images, and pixels
SMALL_BATCH = 16  # the statistics of fewer images are noisier than those that pretrained weights bring
SCRATCH_RATE, MAX_FINE_TUNING_RATE = 1e-3, 3e-3  # peak rates, for 16 images a step


def prepare(
    settings: Images, data: Splits[Item], found: Looks, resolved: dict[str, Any], cluster: Cluster = ALONE
) -> tuple[keras.Model, StepSpec, dict[str, Any]]:
    """The model without its policy, its step, and the run's `resolved`: the one given, or a new one."""
    wanted = settings.image_size or [SIDE, SIDE]
    names = labels.class_names(item.label for item in data.train)
    names, count = resolved.get("class_names", names), next(iter(found.values())).shape[2]
    sizes = np.array([found[item.path].shape[:2] for item in (*data.train, *data.held_out)])
    all_shapes = shapes.covering(sizes) if isinstance(wanted, str) else [wanted]
    size = (None, None) if isinstance(wanted, str) else (wanted[0], wanted[1])
    model = networks.create(settings, (*size, count), len(names))
    if settings.image_size is None and None not in model.input_shape[1:3]:
        all_shapes = [list(model.input_shape[1:3])]

    if not resolved:
        _check_shapes(settings, model, all_shapes, sizes)
        levels = settings.levels or inspection.levels_of((item.path for item in data.train), found, settings.channels)
        are_bytes = not any(images.DEEP in look.remarks for look in found.values())  # then the batches are too
        scale = networks.input_scale(settings, model, count)
        contrast = Contrast(None if levels == "image" else levels, rounded=are_bytes)
        scale |= {"contrast": contrast, "read_channels": settings.channels, "channel_count": count}
        preprocessing = Preprocessing(**scale, shapes=all_shapes, resize=not isinstance(wanted, str))
    else:
        preprocessing = Preprocessing.of(resolved)
    shape = (*preprocessing.shapes[-1], model.input_shape[-1])
    spec = classifier.step_spec(
        classifier.class_weights(settings.class_weights, data.train, names),
        input_shape=shape,
        optimizer=runtime.adamw(settings.precision),
        xla=runtime.replicated(model, settings, cluster),
        preprocess=preprocessing.standardize,
        raw_batch=lambda size: runtime.random_pixels(size, shape, count).astype(preprocessing.dtype),
        accumulate=settings.accumulate,
    )
    if not resolved:
        resolved = _step_settings(settings, model, spec, cluster, len(data.train))
        resolved |= {**dataclasses.asdict(preprocessing), "class_names": names}
    for layer in [] if settings.model.endswith(".keras") else batch_norms(model):
        layer.momentum = resolved["norm_momentum"]
    if resolved["freeze_norm"]:  # otherwise nothing changes, so a file's own frozen layers stay frozen
        zoo.blocks.freeze_norms(model)
    if not model.trainable_weights:
        raise UserError(f"Every layer of {settings.model} is frozen. Save it again with some of them trainable.")
    return runtime.streamed(model, settings.tile), spec, resolved


def _step_settings(
    settings: Images, model: keras.Model, spec: StepSpec, cluster: Cluster, examples: int
) -> dict[str, Any]:
    pretrained = networks.is_pretrained(settings, model)
    each = min(max(BATCH_PIXELS // math.prod(spec.input_shape[:2]), 1), BATCH_SIZE)
    usual = min(each * cluster.size, examples)
    size, frozen = settings.batch_size or usual, settings.freeze_norm
    if frozen is None:
        apart = 1 if settings.sync_norm else cluster.size
        small = size == "max" or min(size, examples) / apart < SMALL_BATCH  # the search needs this before it has a size
        frozen = bool(pretrained and small and batch_norms(model))
        if frozen:
            reason = f"the batch {'may be' if size == 'max' else 'is'} small"
            console.print(f"Batch norm is frozen at its pretrained statistics, since {reason} (see --freeze-norm).")
    searched = model
    if size == "max":
        searched = runtime.streamed(zoo.blocks.freeze_norms(model) if frozen else model, settings.tile)
    size = runtime.batch_size(settings, searched, spec, cluster, examples, usual)

    rate = _fine_tuning_rate(model, frozen) if pretrained else SCRATCH_RATE
    scale = adam_scale(min(size * settings.accumulate, examples) / BATCH_SIZE)
    # Half-way through even a short run, a hundredth is left of the statistics that batch norm started with.
    momentum = min(networks.NORM_MOMENTUM, 0.01 ** (2 / (settings.epochs * math.ceil(examples / size))))
    rate = settings.learning_rate or rate * scale
    return {"batch_size": size, "freeze_norm": frozen, "learning_rate": rate, "norm_momentum": momentum}


def _fine_tuning_rate(model: keras.Model, frozen: bool) -> float:
    """A learning rate in proportion to the size of the typical kernel's weights.

    Adam moves each weight by about the rate, whatever its size, and the sizes of pretrained weights depend on how they
    were trained: no one rate suits them all. Without batch statistics to rescale it, a network tolerates less.
    """
    sizes = [np.sqrt(np.mean(np.square(weight.numpy()))) for weight in model.weights if weight.ndim > 1]
    rescaled = not frozen and any(layer.trainable for layer in batch_norms(model))
    return min(float(np.median(sizes)) * (0.01 if rescaled else 0.002), MAX_FINE_TUNING_RATE)


def _check_shapes(settings: Images, model: keras.Model, all_shapes: list[list[int]], sizes: np.ndarray) -> None:
    own, native = model.input_shape[1:3], settings.image_size == "native"
    if any(side not in (None, wanted) for shape in all_shapes for side, wanted in zip(own, shape, strict=True)):
        raise UserError(f"{settings.model} takes images of {own[0]}×{own[1]} only. Leave --image-size out.")
    height, width = all_shapes[0]
    if None in own:
        try:
            model.compute_output_spec(keras.KerasTensor((1, height, width, model.input_shape[-1])))
        except ValueError as error:
            raise UserError(
                f"{height}×{width} is too small for {settings.model}. Give a larger --image-size."
            ) from error
    if native and len(np.unique(sizes, axis=0)) > len(all_shapes):
        console.print(f"Note: the images have many sizes, so each is padded to one of {len(all_shapes)}.")
    stretch = np.abs(np.log(sizes[:, 0] / sizes[:, 1] * width / height))
    if not native and (count := int((stretch > math.log(1.5)).sum())):
        console.print(
            f"Note: resizing to {height}×{width} (height × width) changes the proportions of {count} of the images "
            "by more than half. --image-size native keeps them."
        )
