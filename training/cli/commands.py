"""The flags of each command. A command is called by its class's name in kebab case."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional, Suppress

from training import flags
from training.errors import UserError
from training.flags import Precision, Switch
from training.settings import Cifar10, Cifar100, CycleGan, Images, Segmentation, Text


@dataclasses.dataclass(frozen=True, kw_only=True)
class JsonFlag:
    json: Switch = False
    """Print the report as JSON."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class List(JsonFlag):
    """Print the names that MODEL can be."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnModel(JsonFlag, flags.ModelFlags):
    model: Positional[Annotated[str, tyro.conf.arg(metavar="MODEL")]]
    """A name from `zoo list`, or a .keras file."""
    image_size: flags.ImageSize = None
    """Height and width of the input. Without it, the model's own."""
    length: int | None = None
    """Tokens in each example, for a model of sequences. Without it, 128 for BERT."""
    classes: int | None = None
    """Outputs of the classifier. Without it, the model's own."""
    precision: Precision | None = None
    """The type to compute in. Without it, float32, or a file's own."""
    xla: flags.XlaOrBare = "auto"
    """Whether to compile the step with XLA. Alone it means on; auto does on a GPU."""
    memory: Annotated[str | None, tyro.conf.arg(metavar="AMOUNT")] = None
    """What the largest batch must fit in, such as 12GiB. Without it, what the device has free."""
    card: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Run nothing, and give the compiler's plan for a card such as T4 or H100. It uses JAX."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compare(OnModel):
    """Measure a model's memory, time and gradients under each policy."""

    batch_size: int = 32
    """Examples in the measured step."""
    plot: flags.PlotFile = None
    """Also try a range of budgets, and draw memory against time in FILE, or in compare.png."""

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"--batch-size must be a whole number above 0, not {self.batch_size}.")
        if self.card and self.plot:
            raise UserError("--plot draws times, and a plan for a --card has none.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxBatch(OnModel):
    """Find the largest batch that trains in a given memory. Under horovodrun, the global one."""

    checkpoint: flags.Checkpoint = True
    """What to recompute: true, false, speed, memory, or layer names with commas between them."""
    optimizer: str | None = None
    """A Keras optimizer's name. Without it, a file's own, or else adam."""
    confirm: bool = True
    """Take real steps at that size. Without them it is a prediction, which can be for a larger machine."""

    def __post_init__(self) -> None:
        if flags.is_amount(self.checkpoint):
            raise UserError(
                "A budget is a plan for one batch size. Give the amount to --memory, and a named policy here."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(JsonFlag):
    """Train a model, or resume a run."""

    settings: Cifar10 | Cifar100 | Images | Segmentation | Text | Annotated[CycleGan, tyro.conf.subcommand("cyclegan")]
    out: Path | None = None
    """The run folder. Without it, runs/RECIPE."""
    resume: Switch = False
    """Go on with the run in --out, whose settings need not be given again."""
    typed: Suppress[frozenset[str]] = frozenset()
    """The words of the command line. On resuming, a flag that was not typed takes the run's value, not its default."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnRun(JsonFlag):
    run: Positional[Annotated[Path, tyro.conf.arg(metavar="RUN")]]
    """The run folder."""
    model: flags.ModelChoice | None = None
    """best.keras or model.keras. Without it, the best if a validation split chose one."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _OnData(_OnRun):
    encoding: str | None = None
    """The encoding of a table that is not UTF-8, such as windows-1250. The run's own table needs none."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evaluate(_OnData):
    """Score a run's model on held-out data, overall and by class."""

    data: Path | None = None
    """Where the data is, if it has moved; or other labelled data to score."""
    split: flags.SplitChoice | None = None
    """Which examples to score. Without it, the test split, or else the validation split."""
    plot: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """Where to draw the confusion matrix, or three cases. Without it, RUN/confusion.png or RUN/cases.png."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(_OnData):
    """Classify images or text with a run's model, or segment or translate images, and print a CSV table."""

    inputs: Positional[Annotated[list[str], tyro.conf.arg(metavar="INPUT [INPUT ...]")]]
    """Image files, or folders or tables of them; or sentences, .txt files and tables."""
    out: Path | None = None
    """Write the table to this new file instead, in the encoding that Excel expects. For segmentation and a CycleGAN,
    the folder for the results, which is otherwise RUN/masks or RUN/translations/DIRECTION."""
    direction: flags.Direction | None = None
    """For a CycleGAN, which way to translate. Without it, the run's own."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export(_OnRun):
    """Write a run's model as a SavedModel that takes raw images, or tokens."""

    out: Path | None = None
    """The folder to write. Without it, RUN/saved_model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tables(JsonFlag):
    """Write the tables of what fits in a given memory. Run it again to go on where it stopped."""

    memory: Annotated[str, tyro.conf.arg(metavar="AMOUNT")] = "12GiB"
    """What each training step must fit in."""
    card: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Run nothing, and search the compiler's plans for a card such as T4 or H100. It uses JAX."""
    out: Path = Path("results")
    """The folder for the CSV file, the Markdown page and the plot."""
    only: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME[:POLICY] [...]")] = ()
    """Just the rows whose names begin so, such as bert-base or resnet50:true."""
    precision: Precision | None = None
    """Just this type."""
    quick: Switch = False
    """Only predict, in float32 and without the deepest network. It compiles and runs no step."""
    confirm: Literal["auto", "all", "none"] = "auto"
    """Which sizes to run within the memory; auto is all on a GPU, and six headline ones on a CPU."""
    times: bool = True
    """Time a small step for each float32 cell that has no time yet."""
    fresh: Switch = False
    """Work the chosen cells out again, even if this device has done them."""


Command = List | Compare | MaxBatch | Train | Evaluate | Predict | Export | Tables
