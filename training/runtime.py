"""Settings put into effect in Keras and the zoo, with their failures turned into messages."""

import contextlib
import zipfile
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

import zoo
from training.errors import UserError
from training.flags import Precision, Xla
from training.run import Run


def create_model(name: str, precision: Precision, **options: Any) -> keras.Model:
    """`zoo.create` in the given precision. Layers keep their dtype policy, so the global one is put back."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")
    try:
        return zoo.create(name, **options)
    except ValueError as error:
        raise UserError(str(error)) from error
    finally:
        keras.config.set_dtype_policy(before)


def load_model(run: Run) -> keras.Model:
    """The run's model for inference, which has nothing to recompute."""
    if not run.model_path.exists():
        raise UserError(f"{run.folder} has no model.keras yet. `zoo train` writes it with each snapshot.")
    try:
        return zoo.checkpoint(keras.models.load_model(run.model_path, compile=False, safe_mode=True), False)
    except (ValueError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{run.model_path} cannot be loaded. `zoo train --resume` writes it again.") from error


def with_loss_scaling(optimizer: keras.Optimizer, precision: Precision) -> keras.Optimizer:
    """float16 alone needs it: bfloat16 has the range of float32."""
    return keras.optimizers.LossScaleOptimizer(optimizer) if precision == "float16" else optimizer


def uses_xla(xla: Xla) -> bool:
    return bool(tf.config.list_logical_devices("GPU")) if xla == "auto" else xla == "on"


@contextlib.contextmanager
def explaining_memory(way_out: str) -> Iterator[None]:
    """Turn running out of memory into a message that ends with `way_out`."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise UserError(f"Out of memory. {way_out}") from error
