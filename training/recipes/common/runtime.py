"""Settings put into effect in Keras and the zoo, with their failures turned into messages."""

import contextlib
import dataclasses
import functools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import keras
import tensorflow as tf

import zoo
from training.cluster import ALONE, Cluster, capacity
from training.errors import UserError, explained
from training.flags import Precision, Xla, is_amount
from training.output import console
from training.run import Config, Run
from training.settings import Settings
from zoo.memory import machine

_Example = TypeVar("_Example")

WEIGHT_DECAY = 0.01
FREE_THE_DEVICE = "Stop other work on the device, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU."


@dataclasses.dataclass(frozen=True)
class Step:
    """What a training step's memory depends on, besides the model and the batch size."""

    input_shape: tuple[int, ...]
    optimizer: keras.Optimizer
    xla: bool
    cluster: Cluster = ALONE

    def options(self) -> dict[str, Any]:
        """As the meter and a budget take it."""
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return {"input_shape": self.input_shape, "optimizer": self.optimizer, "loss": loss, "xla": self.xla}


def with_policy(model: keras.Model, policy: Any, batch_size: int, step: Step) -> keras.Model:
    """`model` under `--checkpoint`. An amount of memory is a budget for this very step."""
    with explained(f"--checkpoint {policy}: " if is_amount(policy) else "--checkpoint: "):
        if is_amount(policy):
            policy = zoo.Budget(policy, batch_size=max(batch_size // step.cluster.size, 1), **step.options())
        return zoo.checkpoint(model, policy)


def streamed(model: keras.Model, tile: int | None) -> keras.Model:
    """`model` under `--tile`."""
    with explained(f"--tile {tile}: "):
        return model if tile is None else zoo.stream(model, tile=tile)


def largest_batch(model: keras.Model, step: Step, examples: int) -> int:
    """`--batch-size max`, for a model that gives logits and a training set of this size."""
    console.print("Searching for the largest batch that fits.")
    search = functools.partial(zoo.max_batch_size, model, capacity.for_search(model, step.cluster), **step.options())
    try:
        if search(confirm=False).batch_size >= 2 * examples:  # trials of such a batch would be slow, and of no use
            console.print(f"The whole training set of {examples:,} is predicted to fit twice over, so it is the batch.")
            return examples
        report = search(log=console.print)
    except ValueError as error:
        raise UserError(f"--batch-size max: {error}") from error
    if not report.batch_size:
        raise UserError(str(report))
    return report.batch_size


def batch_size(asked: int | str, plain: keras.Model, policy: Any, step: Step, examples: int) -> int:
    """`--batch-size` as a number."""
    size = largest_batch(with_policy(plain, policy, 1, step), step, examples) if isinstance(asked, str) else asked
    if size > examples:
        console.print(f"A batch of {size} exceeds the training set, so the batch is the whole set.")
    replicas, size = step.cluster.size, min(size, examples)
    if examples < replicas:
        raise UserError(f"{examples} training examples cannot be shared among {replicas} replicas. Use fewer.")
    even = min(-(-size // replicas), examples // replicas) * replicas
    if even != size:
        console.print(f"Note: the batch is {even} rather than {size}, so that {replicas} replicas can share it evenly.")
    return even


def load_model(run: Run) -> keras.Model:
    """The run's model for inference. It has nothing to recompute, but keeps its tiles."""
    if not run.model_path.exists():
        raise UserError(f"{run.folder} has no model.keras yet. `zoo train` writes it with each snapshot.")
    try:
        with explaining_memory(FREE_THE_DEVICE):
            return zoo.checkpoint(keras.models.load_model(run.model_path, compile=False, safe_mode=True), False)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{run.model_path} cannot be loaded. `zoo train --resume` writes it again.") from error


def require_same_data(resolved: dict[str, Any] | None, data: Any, noun: str) -> None:
    """A run resumes only on the data that it began with."""
    if resolved is not None and resolved["data_sha256"] != data.digest():
        raise UserError(f"These are not the {noun} that the run was started on. Give --data the original ones.")


def held_out_again(
    everything: list[_Example], again: Any, config: Config, data: str | None, noun: str
) -> list[_Example]:
    """What `evaluate` scores of data without a split, which `again` is under the run's own: that part, or else all."""
    if again.digest() == config.resolved["data_sha256"]:
        return again.held_out
    if Path(data or "").resolve() == Path(config.settings.data or "").resolve():
        raise UserError(
            f"{data} has changed since the run began, so its held-out {noun} cannot be told from the others. "
            f"Give --data the original {noun}, or new ones only."
        )
    console.print(f"These are not the run's {noun}, so all {len(everything):,} are scored.")
    return everything


def adamw(precision: Precision, **options: Any) -> keras.Optimizer:
    adam = keras.optimizers.AdamW(weight_decay=WEIGHT_DECAY, **options)
    adam.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return with_loss_scaling(adam, precision)


def with_loss_scaling(optimizer: keras.Optimizer, precision: Precision) -> keras.Optimizer:
    """float16 alone needs it: bfloat16 has the range of float32."""
    return keras.optimizers.LossScaleOptimizer(optimizer) if precision == "float16" else optimizer


def uses_xla(xla: Xla) -> bool:
    return bool(tf.config.list_logical_devices("GPU")) if xla == "auto" else xla == "on"


def trains_with_xla(settings: Settings, cluster: Cluster) -> bool:
    return uses_xla(settings.xla) and not (settings.sync_norm and cluster.size > 1)


def synchronize(model: keras.Model, settings: Settings, cluster: Cluster) -> None:
    """Apply `--sync-norm`."""
    if settings.sync_norm and cluster.size > 1:
        zoo.distribute.synchronize_norms(model)


def warn_if_slow(precision: Precision) -> None:
    if reason := machine.slowness(precision):
        console.print(f"Warning: --precision {precision} saves memory here, but will be slow: {reason}.")


def summary(settings: Settings, xla: bool, cluster: Cluster, batch_size: int) -> str:
    """How the steps are computed, for the line with which a run begins."""
    own = f"checkpoint {settings.checkpoint}, {settings.precision}, XLA {'on' if xla else 'off'}"
    return ", ".join(filter(None, [own, cluster.describe(batch_size)]))


@contextlib.contextmanager
def explaining_memory(way_out: str) -> Iterator[None]:
    """Turn running out of memory into a message that ends with `way_out`."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise UserError(f"Out of memory. {way_out}") from error
