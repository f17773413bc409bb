"""The settings of each recipe. Flags, help and config.json all come from these classes."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
import tyro
import webencodings
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from training import flags
from training.errors import UserError
from training.flags import BatchSize, Checkpoint, ModelFlags, OptionalBatchSize, Precision, Xla, flag

# These change where a run reads, when it stops, its memory and time, or how replicas share its batches.
_MAY_CHANGE = {"data", "path_column", "text_column", "pair_column", "label_column", "checkpoint", "tile", "xla"}
_MAY_CHANGE |= {"max_steps", "snapshot_minutes", "tensorboard", "distribute", "compression", "direction"}
_MAY_CHANGE |= {"patience", "group_column", "split_column", "mask_column", "encoding"}
_PARSERS: dict[str, Callable[[str], Any]] = {"channels": flags.parse_channels, "augment": flags.parse_augment}
_PARSERS |= dict.fromkeys(("image_size", "load_size", "crop_size"), flags.parse_image_size)
_LOAD, _CROP = 286, 256  # CycleGAN's sizes
_CHECKS = pydantic.ConfigDict(allow_inf_nan=False, defer_build=True)
_Share = Annotated[float, Field(gt=0, lt=1)]


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Settings(ModelFlags):
    """What every recipe takes."""

    recipe: ClassVar[str]
    noun: ClassVar[str] = "images"  # for its examples, in messages
    module: ClassVar[str]  # the recipe's module, by name, because importing it imports TensorFlow

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None
    """A folder or archive of data. Without it, tensorflow-datasets downloads the data."""
    model: str = "densenet121"
    """The architecture, by its name in the zoo."""
    checkpoint: Checkpoint = True
    """What to recompute: true, false, speed, memory, a budget such as 6GiB, or layer names with commas between
    them. It changes memory and time only."""
    batch_size: OptionalBatchSize = None
    """Examples in a step, over all replicas; max finds the most that fit."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. Without it, the recipe's rate is scaled to the batch size."""
    epochs: PositiveInt = 300
    """The length of the run, to which the schedule is scaled."""
    max_steps: PositiveInt | None = None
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
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the initial weights, dropout, data order and augmentation."""
    snapshot_minutes: Annotated[float, Field(ge=0, allow_inf_nan=True)] = 10.0
    """Time between snapshots. One is also written after each epoch."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard."""

    @pydantic.model_validator(mode="wrap")
    @classmethod
    def _name_the_flag(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        try:
            return validate(given)
        except pydantic.ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            faults = (fault["msg"].removeprefix("Input should be ") for fault in error.errors() if name in fault["loc"])
            raise UserError(f"{flag(name)} must be {' or '.join(faults)}, not {given.kwargs[name]!r}.") from None

    def __post_init__(self) -> None:
        if self.sync_norm and self.xla == "on" and self.distribute != "none":
            raise UserError("--sync-norm cannot be compiled by XLA. Leave out --xla on.")
        if self.batch_size == "max" and flags.is_amount(self.checkpoint):
            raise UserError(
                "A --checkpoint budget is planned for one batch size, so it cannot go with --batch-size max. "
                "Give a number, which `zoo max-batch --memory` can find."
            )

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

    def changes_from(self, earlier: "Settings") -> list[str]:
        """Such as "--xla from off to on"."""
        before, now = ({name: "unset" if v is None else v for name, v in vars(s).items()} for s in (earlier, self))
        return [f"{flag(name)} from {before[name]} to {now[name]}" for name in now if before[name] != now[name]]


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Classifier(Settings):
    """What every recipe for a classifier takes."""

    usual_validation: ClassVar[float] = 0.1

    validation: _Share | None = None
    """The share of each class to hold out for choosing the best epoch, if the data has no validation split. Without it,
    0.2 of your own images and 0.1 of other data; but none beside a test split, unless there is --patience."""
    patience: PositiveInt | None = None
    """Stop once this many epochs in a row have not lowered the validation loss."""


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class OwnData(Classifier):
    """What the recipes for the user's own examples take."""

    test: _Share | None = None
    """The share of each class to keep for `zoo evaluate` alone, if the data has no test split."""
    group_column: str | None = None
    """The heading of a column whose examples must all be in one split. Without it, one such as patient is looked for;
    none ignores any."""
    split_column: str | None = None
    """The heading of a column that says train, val or test. Without it, one is looked for; none splits anew."""
    encoding: str | None = None
    """The encoding of a table that is not UTF-8, such as windows-1250 or shift_jis."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.encoding and not webencodings.lookup(self.encoding):
            raise UserError(f"There is no --encoding {self.encoding!r}. Give a name such as windows-1250 or shift_jis.")
        if (self.validation or self.usual_validation) + (self.test or 0) >= 1:
            raise UserError("--validation and --test together must be less than 1, to leave examples for training.")


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Labelled(OwnData):
    """What those take whose examples each have one label."""

    class_weights: flags.ClassWeights = None
    """How much each class counts in the loss; balanced makes up for unequal numbers of examples."""
    label_column: str | None = None
    """The heading of the labels in a table, if it is not one like label or class."""


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Cifar10(Classifier):
    """Train a DenseNet on CIFAR-10 with the paper's recipe."""

    recipe = "cifar10"
    module = "training.recipes.cifar"

    batch_size: BatchSize = 64
    """Examples in a step, over all replicas; max finds the most that fit."""


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Cifar100(Cifar10):
    """Train a DenseNet on CIFAR-100 with the paper's recipe."""

    recipe = "cifar100"


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Images(Labelled):
    """Train or fine-tune a classifier on your own images."""

    recipe = "images"
    module = "training.recipes.images.recipe"
    usual_validation = 0.2

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH|NAME")] = None
    """A folder of class folders, a table of paths and labels, or a tensorflow-datasets name."""
    model: str = "resnet50"
    """A name in the zoo or in keras.applications, or a .keras file."""
    batch_size: OptionalBatchSize = None
    """Images in a batch, over all replicas; max finds the most that fit. Without it, 16 each, or fewer if large."""
    epochs: PositiveInt = 10
    """The length of the run, to which the schedule is scaled."""
    weights: str | None = None
    """Pretrained weights, such as timm/resnet50.a1_in1k, imagenet or a file."""
    image_size: flags.ImageSize = None
    """The height and width to resize to; native resizes nothing. Without it, a .keras file's own, or 224."""
    tile: PositiveInt | None = None
    """Run the largest layers on tiles of this many pixels a side, for images too large to fit whole."""
    accumulate: PositiveInt = 1
    """Batches whose gradients are averaged in each step."""
    freeze_norm: flags.OptionalBoolean = None
    """Whether batch norm is frozen. Without it, it is for pretrained weights with small batches."""
    augment: flags.Augment = None
    """The random changes to training images: flips, quarter turns, crops and colour. Without it, flips."""
    flip: flags.Flip = "horizontal"
    """The random mirroring of training images."""
    channels: flags.Channels = None
    """The files' channels that the model gets, counted from 0. Without it, all of a stack, or a picture's colours."""
    levels: flags.Levels = None
    """The values of 16-bit and float images that are black and white: a pair such as 0,4095, or a pair for each
    channel. Without it, those of the training split. image takes each image's own, and each those of its channels."""
    mean: flags.Numbers = None
    """What to subtract from 0-255 pixels: one number, or one for each channel. Without it, the model's own."""
    std: flags.PositiveNumbers = None
    """What to divide by after that."""
    path_column: str | None = None
    """The heading of the paths in a table, if it is not one like path, file or image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = self.levels if isinstance(self.levels, list) else []
        if len(levels) % 2 or any(black >= white for black, white in zip(levels[::2], levels[1::2], strict=True)):
            raise UserError(f"--levels must be a lower and a higher value, or such pairs, not {self.levels!r}.")
        if self.flip == "none" and "flip" in (self.augment or ()):
            raise UserError("--flip none goes against --augment. Name only the other kinds there.")


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Segmentation(OwnData):
    """Train a U-Net to label each pixel or voxel of whole images and volumes."""

    recipe, noun = "segmentation", "cases"
    module = "training.recipes.segmentation.recipe"
    usual_validation = 0.2

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH")] = None
    """A folder with images and masks, a table with a column for each, or a folder of the Decathlon or of nnU-Net."""
    model: str = "unet"
    """unet, or a .keras file."""
    filters: PositiveInt | None = None
    """Channels of the U-Net's first stage. Without it, 32."""
    depth: PositiveInt | None = None
    """How often the U-Net halves the sides. Without it, 4, or less for small images."""
    batch_size: OptionalBatchSize = None
    """Cases in a batch, over all replicas; max finds the most that fit. Without it, 1 volume or up to 4 images each."""
    epochs: PositiveInt = 100
    """The length of the run, to which the schedule is scaled."""
    tile: PositiveInt | None = None
    """Run the largest layers on tiles of this many pixels or voxels a side, for cases too large to fit whole."""
    accumulate: PositiveInt = 1
    """Batches whose gradients are averaged in each step."""
    modality: flags.Modality | None = None
    """How intensities are normalised. Without it, dataset.json or the values decide for each channel."""
    spacing: flags.PositiveNumbers = None
    """The size of a voxel to resample to, in mm: one number, or one for each axis. Without it, the median. Where files
    have no spacing it counts their pixels, so 2 halves each side."""
    augment: flags.Augment = None
    """The random changes to training cases: mirroring, turns by any angle, a little shift, zoom and tilt (crop), and
    intensity (colour). Without it, crop,colour."""
    channels: flags.Channels = None
    """The files' channels that the model gets, counted from 0. Without it, all of them, or a picture's colours."""
    ignore: flags.Ignore = None
    """The value in the masks that counts for nothing. Without it, dataset.json's, or 255 among other indices."""
    path_column: str | None = None
    """The heading of the images in a table, if it is not one like image, path or file."""
    mask_column: str | None = None
    """The heading of the masks in a table, if it is not one like mask, label or segmentation."""


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
class Text(Labelled):
    """Fine-tune BERT to classify sentences, or pairs of them."""

    recipe, noun = "text", "examples"
    module = "training.recipes.text"

    data: Annotated[str | None, tyro.conf.arg(metavar="PATH|NAME")] = None
    """A GLUE folder, a table of texts and labels, or a tensorflow-datasets name."""
    model: str = "bert"
    """bert_tiny, bert_base or bert_large; or bert, which has the size of its weights."""
    batch_size: BatchSize = 32
    """Examples in a step, over all replicas; max finds the most that fit."""
    epochs: PositiveInt = 3
    """The length of the run, to which the schedule is scaled."""
    weights: str | None = None
    """A Hugging Face name or a folder. Without it, Google's uncased weights of the model's size."""
    length: Annotated[int, Field(gt=4)] | None = None
    """Tokens at which text is cut. Without it, as many as the model has positions for."""
    text_column: str | None = None
    """The heading of the text, if it is not one like text, sentence or premise."""
    pair_column: str | None = None
    """The heading of a second text, if it is not one like sentence2 or hypothesis."""


@pydantic.dataclasses.dataclass(frozen=True, kw_only=True, config=_CHECKS)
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
    epochs: PositiveInt = 200
    """The length of the run. The learning rate is flat for the first half, and then falls."""
    load_size: flags.ImageSize = None
    """What images are resized to before cropping; native resizes nothing. Without it, 286/256 of the crop."""
    crop_size: flags.ImageSize = None
    """The size of the random crops that are trained on. Without it, 256, or less if --load-size is."""
    flip: flags.Flip = "horizontal"
    """The random mirroring of training images."""
    tile: PositiveInt | None = None
    """Run the largest layers on tiles of this many pixels a side, for crops too large to fit whole."""
    channels: flags.Channels = None
    """Three of the files' channels, counted from 0, or rgb for a colour picture even of a stack."""
    filters: PositiveInt = 64
    """Channels of each network's first convolution."""
    lambda_cycle: NonNegativeFloat = 10.0
    """The weight of the cycle loss."""
    lambda_identity: NonNegativeFloat = 0.5
    """The weight of the identity loss, as a share of the cycle loss's. It helps to keep colours."""
    pool_size: NonNegativeInt = 50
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels == "all" or len(self.channels or "rgb") != 3:
            raise UserError(f"A CycleGAN takes three channels. Give --channels rgb or three, not {self.channels}.")
        load, crop = self.sizes()
        if isinstance(load, list) and any(side < part for side, part in zip(load, crop, strict=True)):
            raise UserError(f"--load-size must be at least --crop-size, not {self.load_size!r}.")
        if self.crop_size == "native" or min(crop) < 24:
            raise UserError(f"--crop-size must be 24 or more, not {self.crop_size!r}.")


RECIPES: dict[str, type[Settings]] = {
    each.recipe: each for each in (Cifar10, Cifar100, Images, Segmentation, Text, CycleGan)
}


def settings_for(recipe: str, given: Mapping[str, Any]) -> Settings:
    """The recipe's defaults with the given settings in their place."""
    if recipe not in RECIPES:
        raise UserError(f"There is no recipe {recipe!r}. Choose one of: {', '.join(RECIPES)}.")
    return RECIPES[recipe]().updated(given)


def _stored(name: str, value: Any) -> Any:
    """The one form in which config.json holds a value, however a Python caller wrote it."""
    if value is None or (name, value) == ("weights", "imagenet"):  # never a path, even if such a folder exists
        return value
    if name in ("data", "model", "weights"):  # a path is made absolute, so that the run resumes from any folder
        path = Path(value).expanduser()
        is_path = path.is_file() if name == "model" else path.exists()  # a run folder may have its model's name
        return str(path.absolute()) if is_path else os.fspath(value)
    if name in _PARSERS:
        text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        try:
            return _PARSERS[name](text or "none")
        except ValueError as error:
            raise UserError(f"{flag(name)}: {error}.") from None
    return list(value) if isinstance(value, tuple) else value
