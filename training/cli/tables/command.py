"""The flags of `zoo tables`. TensorFlow is imported only when it runs."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

import tyro

from training import environment
from training.flags import JsonFlag, Precision, Switch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tables(JsonFlag):
    """Write the tables of what fits in a given memory. Run it again to go on where it stopped."""

    memory: Annotated[str, tyro.conf.arg(metavar="AMOUNT")] = "12GiB"
    """What each training step must fit in."""
    out: Path = Path("results")
    """The folder for the CSV file, the Markdown page and the plot."""
    only: Annotated[tuple[str, ...], tyro.conf.arg(metavar="NAME[:POLICY] [...]")] = ()
    """Just the rows whose names begin so, such as bert-base or resnet50:true."""
    precision: Precision | None = None
    """Just this type."""
    quick: Switch = False
    """Only predict, in float32 and without the deepest network. It runs no step, and takes minutes."""
    confirm: Literal["auto", "all", "none"] = "auto"
    """Which sizes to run within the memory; auto is all on a GPU, and five headline ones on a CPU."""
    times: bool = True
    """Time a small step for each float32 cell that has no time yet."""
    fresh: Switch = False
    """Work the chosen cells out again, even if this device has done them."""

    def execute(self) -> None:
        environment.meter()
        from training.cli.tables import runner

        runner.run(self)
