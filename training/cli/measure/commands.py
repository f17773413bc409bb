"""The flags of the measuring commands. TensorFlow is imported only when one of them runs."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import tyro
from tyro.conf import Positional

from training import cluster, environment
from training.errors import UserError
from training.flags import Checkpoint, ImageSize, JsonFlag, ModelFlags, Precision, Xla, is_amount


def _value_optional(parse: Callable[[str], Any], bare: str, metavar: str) -> Any:
    """A flag that means `bare` when no value follows it."""

    def read(words: list[str]) -> Any:
        if len(words) > 1:
            raise ValueError(f"expected at most one value, not {' '.join(words)!r}")
        return parse(words[0] if words else bare)

    return tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar=metavar,
        instance_from_str=read,
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
    )


def _parse_xla(text: str) -> str:
    if text not in get_args(Xla):
        raise ValueError(f"expected auto, on, off or nothing, not {text!r}")
    return text


@dataclasses.dataclass(frozen=True, kw_only=True)
class List(JsonFlag):
    """Print the names that MODEL can be."""

    def execute(self) -> None:
        from training.cli.measure import listing

        listing.run(self.json)


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnModel(JsonFlag, ModelFlags):
    model: Positional[Annotated[str, tyro.conf.arg(metavar="MODEL")]]
    """A name from `zoo list`, or a .keras file."""
    image_size: ImageSize = None
    """Height and width of the input. Without it, the model's own."""
    length: int | None = None
    """Tokens in each example, for a model of sequences. Without it, 128 for BERT."""
    classes: int | None = None
    """Outputs of the classifier. Without it, the model's own."""
    precision: Precision | None = None
    """The type to compute in. Without it, float32, or a file's own."""
    xla: Annotated[Xla, _value_optional(_parse_xla, "on", "[{auto,on,off}]")] = "auto"
    """Whether to compile the step with XLA. Alone it means on; auto does on a GPU."""
    memory: Annotated[str | None, tyro.conf.arg(metavar="AMOUNT")] = None
    """What the largest batch must fit in, such as 12GiB. Without it, what the device has free."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compare(OnModel):
    """Measure a model's memory, time and gradients under each policy."""

    batch_size: int = 32
    """Examples in the measured step."""
    plot: Annotated[Path | None, _value_optional(Path, "compare.png", "[FILE]")] = None
    """Also try a range of budgets, and draw memory against time in FILE, or in compare.png."""

    def execute(self) -> None:
        if self.batch_size < 1:
            raise UserError(f"--batch-size must be a whole number above 0, not {self.batch_size}.")
        environment.meter()
        environment.expect_a_cap()
        from training.cli.measure import compare

        compare.run(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaxBatch(OnModel):
    """Find the largest batch that trains in a given memory. Under horovodrun, the global one."""

    checkpoint: Checkpoint = True
    """What to recompute: true, false, speed, memory, or layer names with commas between them."""
    optimizer: str | None = None
    """A Keras optimizer's name. Without it, a file's own, or else adam."""
    confirm: bool = True
    """Take real steps at that size. Without them it is a prediction, which can be for a larger machine."""

    def execute(self) -> None:
        if is_amount(self.checkpoint):
            raise UserError(
                "A budget is a plan for one batch size. Give the amount to --memory, and a named policy here."
            )
        if cluster.launched_by():
            environment.meter()  # the ranks' joint steps are measured in their own processes
        from training.cli.measure import max_batch

        max_batch.run(self)
