"""Settings put into effect in Keras and the zoo, with their failures turned into messages."""

from typing import Any

import keras
import numpy as np

import zoo
from training.cluster import Cluster, capacity
from training.errors import UserError, explained
from training.flags import Precision, Xla, is_amount
from training.output import console
from training.settings import Settings
from zoo.memory import StepSpec, devices, why_no_xla

WEIGHT_DECAY = 0.01


def with_policy(model: keras.Model, policy: Any, batch_size: int, spec: StepSpec) -> keras.Model:
    """`model` under `--checkpoint`. An amount of memory is a budget for this step, at one replica's batch size."""
    with explained(f"--checkpoint {policy}: " if is_amount(policy) else "--checkpoint: "):
        return zoo.checkpoint(model, zoo.Budget(policy, batch_size, **vars(spec)) if is_amount(policy) else policy)


def streamed(model: keras.Model, tile: int | None) -> keras.Model:
    """`model` under `--tile`."""
    with explained(f"--tile {tile}: "):
        return model if tile is None else zoo.stream(model, tile=tile)


def batch_size(
    settings: Settings, plain: keras.Model, spec: StepSpec, cluster: Cluster, examples: int, usual: int = 1
) -> int:
    """`--batch-size` as a number. Without the flag it is `usual`."""
    if isinstance(size := settings.batch_size or usual, str):
        size = capacity.largest_alone(with_policy(plain, settings.checkpoint, 1, spec), spec, cluster, examples)
    if size > examples:
        console.print(f"A batch of {size} exceeds the training set, so the batch is the whole set.")
    replicas, size = cluster.size, min(size, examples)
    if examples < replicas:
        raise UserError(f"{examples} training examples cannot be shared among {replicas} replicas. Use fewer.")
    even = min(-(-size // replicas), examples // replicas) * replicas
    if even != size:
        console.print(f"Note: the batch is {even} rather than {size}, so that {replicas} replicas can share it evenly.")
    return even


def random_pixels(count: int, size: tuple[int, ...], channels: int = 3) -> np.ndarray:
    """A batch of images of this height and width, as the readers give it, for the meter."""
    return np.random.default_rng(0).integers(256, size=(count, *size[:2], channels), dtype=np.uint8)


def adamw(precision: Precision, **options: Any) -> keras.Optimizer:
    adam = keras.optimizers.AdamW(weight_decay=WEIGHT_DECAY, **options)
    adam.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return with_loss_scaling(adam, precision)


def with_loss_scaling(optimizer: keras.Optimizer, precision: Precision) -> keras.Optimizer:
    """float16 alone needs it: bfloat16 has the range of float32."""
    return keras.optimizers.LossScaleOptimizer(optimizer) if precision == "float16" else optimizer


def uses_xla(xla: Xla, model: keras.Model) -> bool:
    """`--xla` for this model. "auto" decides as Keras does."""
    if devices.compiles(False):  # JAX has no other way
        return True
    if xla == "off" or (xla == "auto" and not devices.targets_gpu()):
        return False
    if (reason := why_no_xla(model)) and xla == "on":
        raise UserError(f"--xla on: {model.name!r} cannot be compiled, because {reason}. Use --xla off.")
    return reason is None


def replicated(model: keras.Model, settings: Settings, cluster: Cluster) -> bool:
    """Apply `--sync-norm`, and return whether the model then trains under XLA."""
    if synchronizes := settings.sync_norm and cluster.size > 1:
        zoo.distribute.synchronize_norms(model)
    return uses_xla(settings.xla, model) and not synchronizes
