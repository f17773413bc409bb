"""The settings of each recipe. Flags, help and config.json all come from these classes."""

import dataclasses
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self, get_args

import tyro

from training import flags
from training.errors import UserError
from training.flags import BatchSize, Checkpoint, ModelFlags, OptionalBatchSize, Precision, Xla, flag

# These change where a run reads, when it stops, and its memory and time, but not its results.
_MAY_CHANGE = {"data", "path_column", "text_column", "pair_column", "label_column", "checkpoint", "tile", "xla"}
_MAY_CHANGE |= {"max_steps", "snapshot_minutes", "tensorboard", "distribute", "compression", "direction"}
_LOAD, _CROP = 286, 256  # CycleGAN's sizes


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(ModelFlags):
    """What every recipe takes."""

    recipe: ClassVar[str]
    module: ClassVar[str]  # named, not imported, since it needs TensorFlow

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None
    """A folder or archive of data. Without it, tensorflow-datasets downloads the data."""
    model: str = "densenet121"
    """The architecture, by its name in the zoo."""
    checkpoint: Checkpoint = True
    """What to recompute: true, false, speed, memory, a budget such as 6GiB, or layer names with commas between
    them. It changes memory and time only."""
    batch_size: OptionalBatchSize = None
    """Examples in a step, over all replicas; max finds the most that fit."""
    learning_rate: float | None = None
    """The peak rate. Without it, the recipe's rate is scaled to the batch size."""
    epochs: int = 300
    """The length of the run, to which the schedule is scaled."""
    max_steps: int | None = None
    """Stop at this step, without altering the schedule."""
    precision: Precision = "float32"
    """The type to compute in. Weights stay float32."""
    xla: Xla = "auto"
    """Whether to compile the step with XLA; auto does on a GPU."""
    distribute: flags.Distribute = "none"
    """Share each batch among horovodrun's ranks, this machine's GPUs, or the workers in TF_CONFIG."""
    sync_norm: bool = False
    """Take batch norm's moments over all replicas. It rules out XLA."""
    compression: flags.Compression = "none"
    """The type in which replicas exchange their gradients."""
    seed: int = 0
    """Fixes the initial weights, dropout, data order and augmentation."""
    snapshot_minutes: float = 10.0
    """Time between snapshots. One is also written after each epoch."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""

    def __post_init__(self) -> None:
        for name, (holds, expected) in self._rules().items():
            if not holds:
                raise UserError(f"{flag(name)} must be {expected}, not {getattr(self, name)!r}.")
        if self.sync_norm and self.xla == "on" and self.distribute != "none":
            raise UserError("--sync-norm cannot be compiled by XLA. Leave out --xla on.")
        if self.batch_size == "max" and flags.is_amount(self.checkpoint):
            raise UserError(
                "A --checkpoint budget is planned for one batch size, so it cannot go with --batch-size max. "
                "Give a number, which `zoo max-batch --memory` can find."
            )

    def _rules(self) -> dict[str, tuple[bool, str]]:
        """For each setting, whether it is valid and what it should be."""
        rate, size = self.learning_rate, self.batch_size
        return {
            "batch_size": (size in (None, "max") or _is_count(size), "max or a whole number above 0"),
            "learning_rate": (rate is None or 0 < rate < math.inf, "a number above 0"),
            "epochs": (_is_count(self.epochs), "a whole number above 0"),
            "max_steps": (self.max_steps is None or _is_count(self.max_steps), "a whole number above 0"),
            "precision": (self.precision in get_args(Precision), "float32, float16 or bfloat16"),
            "xla": (self.xla in get_args(Xla), "auto, on or off"),
            "distribute": (self.distribute in get_args(flags.Distribute), "none, horovod, mirrored or multiworker"),
            "compression": (self.compression in get_args(flags.Compression), "none or float16"),
            "seed": (isinstance(self.seed, int) and 0 <= self.seed < 2**32, f"a whole number from 0 to {2**32 - 1}"),
            "snapshot_minutes": (self.snapshot_minutes >= 0, "0 or more"),
        }

    def updated(self, given: Mapping[str, Any]) -> Self:
        """These settings with the given ones in their place."""
        known = dataclasses.asdict(self)
        if unknown := given.keys() - known.keys():
            raise UserError(f"{self.recipe} has no setting {min(unknown)!r}. It has: {', '.join(known)}.")
        return dataclasses.replace(self, **{name: _stored(name, value) for name, value in given.items()})

    def resumed(self, given: Mapping[str, Any]) -> Self:
        """Like `updated`, but refuses a change that would alter the results."""
        settings = self.updated(given)
        for name in sorted(given.keys() - _MAY_CHANGE):
            before, now = getattr(self, name), getattr(settings, name)
            if before != now:
                started = f"without {flag(name)}" if before is None else f"with {flag(name)} {before}"
                raise UserError(
                    f"The run was started {started}, and {now} would change its results. "
                    "Leave the flag out, or start a new run in another --out."
                )
        return settings


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cifar10(Settings):
    """Train a DenseNet on CIFAR-10 with the paper's recipe."""

    recipe = "cifar10"
    module = "training.recipes.cifar"

    batch_size: BatchSize = 64
    """Examples in a step, over all replicas; max finds the most that fit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cifar100(Cifar10):
    """Train a DenseNet on CIFAR-100 with the paper's recipe."""

    recipe = "cifar100"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Images(Settings):
    """Train or fine-tune a classifier on your own images."""

    recipe = "images"
    module = "training.recipes.images.recipe"

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH|NAME")] = None
    """A folder of class folders, a CSV of paths and labels, or a tensorflow-datasets name."""
    model: str = "resnet50"
    """A name in the zoo or in keras.applications, or a .keras file."""
    batch_size: OptionalBatchSize = None
    """Images in a batch, over all replicas; max finds the most that fit. Without it, 16 each, or fewer if large."""
    epochs: int = 10
    """The length of the run, to which the schedule is scaled."""
    weights: str | None = None
    """Pretrained weights, such as timm/resnet50.a1_in1k, imagenet or a file."""
    image_size: flags.ImageSize = None
    """The height and width to resize to; native resizes nothing. Without it, a .keras file's own, or 224."""
    tile: int | None = None
    """Run the early layers on tiles of this many pixels a side, for images too large to fit whole."""
    accumulate: int = 1
    """Batches whose gradients are averaged in each step."""
    freeze_norm: flags.OptionalBoolean = None
    """Whether batch norm is frozen. Without it, it is for pretrained weights with small batches or --tile."""
    validation: float = 0.2
    """The share of each class to hold out, if the data has no split of its own."""
    class_weights: flags.ClassWeights = None
    """How much each class counts in the loss; balanced makes up for unequal numbers of images."""
    flip: flags.Flip = "horizontal"
    """The random mirroring of training images."""
    levels: flags.Numbers = None
    """The values of 16-bit and float images that are black and white, as in 0,4095. Without it, each image's own."""
    mean: flags.Numbers = None
    """What to subtract from 0-255 pixels: one number, or one for each channel. Without it, the model's own."""
    std: flags.Numbers = None
    """What to divide by after that."""
    path_column: str | None = None
    """The heading of the paths in a CSV, if it is not one like path, file or image."""
    label_column: str | None = None
    """The heading of the labels in a CSV, if it is not one like label or class."""

    def _rules(self) -> dict[str, tuple[bool, str]]:
        weights, levels = self.class_weights, self.levels or [0, 1]
        by_class = isinstance(weights, dict) and all(0 < weight < math.inf for weight in weights.values())
        return super()._rules() | {
            "tile": (self.tile is None or _is_count(self.tile), "a whole number above 0"),
            "accumulate": (_is_count(self.accumulate), "a whole number above 0"),
            "validation": (0 < self.validation < 1, "a share between 0 and 1"),
            "class_weights": (by_class or weights in (None, "balanced"), "balanced, or weights above 0 by class"),
            "flip": (self.flip in get_args(flags.Flip), "none, horizontal or both"),
            "levels": (len(levels) == 2 and -math.inf < levels[0] < levels[1] < math.inf, "a lower and a higher value"),
            "mean": (_per_channel(self.mean, above=-math.inf), "one number or three"),
            "std": (_per_channel(self.std, above=0), "one number or three, above 0"),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Text(Settings):
    """Fine-tune BERT to classify sentences, or pairs of them."""

    recipe = "text"
    module = "training.recipes.text"

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH|NAME")] = None
    """A GLUE folder, a CSV, TSV or JSON Lines file, or a tensorflow-datasets name."""
    model: str = "bert"
    """bert_tiny, bert_base or bert_large; or bert, which has the size of its weights."""
    batch_size: BatchSize = 32
    """Examples in a step, over all replicas; max finds the most that fit."""
    epochs: int = 3
    """The length of the run, to which the schedule is scaled."""
    weights: str | None = None
    """A Hugging Face name or a folder. Without it, Google's uncased weights of the model's size."""
    length: int | None = None
    """Tokens at which text is cut. Without it, as many as the model has positions for."""
    validation: float = 0.1
    """The share of each class to hold out, if the data has no split of its own."""
    text_column: str | None = None
    """The heading of the text, if it is not one like text, sentence or premise."""
    pair_column: str | None = None
    """The heading of a second text, if it is not one like sentence2 or hypothesis."""
    label_column: str | None = None
    """The heading of the labels, if it is not one like label or class."""

    def _rules(self) -> dict[str, tuple[bool, str]]:
        return super()._rules() | {
            "length": (self.length is None or (_is_count(self.length) and self.length > 4), "a whole number above 4"),
            "validation": (0 < self.validation < 1, "a share between 0 and 1"),
        }


@dataclasses.dataclass(frozen=True, kw_only=True)
class CycleGan(Settings):
    """Learn to translate between two unpaired sets of images."""

    recipe = "cyclegan"
    module = "training.recipes.cyclegan.recipe"

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH|NAME")] = None
    """A folder with trainA, trainB, testA and testB, or a tensorflow-datasets name such as cycle_gan/horse2zebra."""
    model: str = "cyclegan"
    """The architecture. --filters and --depth set its size."""
    batch_size: OptionalBatchSize = None
    """Images of each domain in a step, over all replicas; max finds the most that fit. Without it, 1 each."""
    epochs: int = 200
    """The length of the run. The learning rate is flat for the first half, and then falls."""
    load_size: flags.ImageSize = None
    """What images are resized to before cropping; native resizes nothing. Without it, 286/256 of the crop."""
    crop_size: flags.ImageSize = None
    """The size of the random crops that are trained on. Without it, 256, or less if --load-size is."""
    flip: flags.Flip = "horizontal"
    """The random mirroring of training images."""
    filters: int = 64
    """Channels of each network's first convolution."""
    lambda_cycle: float = 10.0
    """The weight of the cycle loss."""
    lambda_identity: float = 0.5
    """The weight of the identity loss, as a share of the cycle loss's. It helps to keep colours."""
    pool_size: int = 50
    """Earlier translations that each discriminator is shown again."""
    direction: flags.Direction = "AtoB"
    """The direction that predict and export take unless told otherwise. Both are always trained."""

    def sizes(self) -> tuple[list[int] | str, list[int]]:
        """What images are resized to, and then cropped to."""
        load = self.load_size
        if isinstance(self.crop_size, list):
            crop = self.crop_size
        elif isinstance(load, list) and min(load) < _CROP:
            crop = [round(min(load) * _CROP / _LOAD)] * 2
        else:
            crop = [_CROP, _CROP]
        return load or [round(side * _LOAD / _CROP) for side in crop], crop

    def _rules(self) -> dict[str, tuple[bool, str]]:
        load, crop = self.sizes()
        holds_crop = isinstance(load, str) or all(side >= part for side, part in zip(load, crop, strict=True))
        return super()._rules() | {
            "load_size": (holds_crop, "at least --crop-size"),
            "crop_size": (self.crop_size != "native" and min(crop) >= 24, "24 or more"),
            "flip": (self.flip in get_args(flags.Flip), "none, horizontal or both"),
            "filters": (_is_count(self.filters), "a whole number above 0"),
            "lambda_cycle": (0 <= self.lambda_cycle < math.inf, "0 or more"),
            "lambda_identity": (0 <= self.lambda_identity < math.inf, "0 or more"),
            "pool_size": (self.pool_size == 0 or _is_count(self.pool_size), "a whole number, 0 or more"),
            "direction": (self.direction in get_args(flags.Direction), "AtoB or BtoA"),
        }


RECIPES: dict[str, type[Settings]] = {each.recipe: each for each in (Cifar10, Cifar100, Images, Text, CycleGan)}


def settings_for(recipe: str, given: Mapping[str, Any]) -> Settings:
    """The recipe's defaults with the given settings in their place."""
    if recipe not in RECIPES:
        raise UserError(f"There is no recipe {recipe!r}. Choose one of: {', '.join(RECIPES)}.")
    return RECIPES[recipe]().updated(given)


def _stored(name: str, value: Any) -> Any:
    """The one form in which config.json holds a value, however a Python caller wrote it."""
    if value is None or (name, value) == ("weights", "imagenet"):  # a name, even beside a folder called so
        return value
    if name in ("data", "model", "weights"):  # a path is made absolute, so that the run resumes from any folder
        path = Path(value).expanduser()
        is_path = path.is_file() if name == "model" else path.exists()  # a run folder may have its model's name
        return str(path.absolute()) if is_path else os.fspath(value)
    if name in ("image_size", "load_size", "crop_size"):
        try:
            return flags.parse_image_size("x".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
        except ValueError as error:
            raise UserError(f"{flag(name)}: {error}.") from None
    return list(value) if isinstance(value, tuple) else value


def _per_channel(numbers: list[float] | None, above: float) -> bool:
    return numbers is None or (len(numbers) in (1, 3) and all(above < number < math.inf for number in numbers))


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
