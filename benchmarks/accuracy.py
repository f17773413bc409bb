"""Training runs on real data, through the same path as `zoo train`. Their folders are under runs/benchmarks."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import training
from benchmarks import prepare_tfds
from benchmarks.page import Part, Row, page

BC40 = {"model": "densenet_cifar", "depth": 40, "epochs": 3}
CIFAR = "the folder that CIFAR-10's official binary archive unpacks to"


def trained(recipe: str, name: str, **settings: Any) -> training.Run:
    """The finished run of this name, which goes on from its snapshot if it has one."""
    run = training.Run(Path("runs", "benchmarks", name))
    training.train(recipe, out=run.folder, resume=run.snapshot_path.exists(), **settings)
    return run


def by_epoch(run: training.Run) -> list[Row]:
    return [
        {
            "Epoch": int(row["epoch"]),
            "Training loss": f"{row['loss']:.3f}",
            "Held-out loss": f"{row['test_loss']:.3f}",
            "Held-out accuracy": f"{row['test_accuracy']:.2%}",
        }
        for row in run.metrics()
    ]


@page("cifar10", data=CIFAR)
def cifar10(data: Path) -> Iterator[Part]:
    """DenseNet-BC-40 on CIFAR-10, with `checkpoint=True`.

    One run of `zoo train cifar10 --model densenet_cifar --depth 40 --epochs 3`, on all 50,000 training images, scored
    on the 10,000 test images. The data is by Krizhevsky, Nair and Hinton (2009).
    """
    yield "run", lambda: by_epoch(trained("cifar10", "bc40", data=data, **BC40))


@page("cifar10-losses", data=CIFAR)
def first_losses(data: Path) -> Iterator[Part]:
    """The first 20 losses of DenseNet-BC-40 on CIFAR-10.

    The settings of [the full run](cifar10.md), with and without recomputation, and with the data read through
    tensorflow-datasets from a copy that its own builder prepared from the same files.
    """

    def measure() -> list[Row]:
        losses = {}
        with tempfile.TemporaryDirectory() as folder:
            prepare_tfds.prepare(data, prepared := Path(folder, "tfds"))
            variants = {"False": (False, data), "True": (True, data), "True, tensorflow-datasets": (True, prepared)}
            for name, (policy, source) in variants.items():
                training.train("cifar10", out=Path(folder, name), data=source, checkpoint=policy, max_steps=20, **BC40)
                losses[f"checkpoint={name}"] = training.Run(Path(folder, name)).steps()
        return [{"Step": i + 1, **{name: f"{rows[i]['loss']:.6f}" for name, rows in losses.items()}} for i in range(20)]

    yield "losses", measure
