"""Training runs on real data, through the same path as `zoo train`. Their folders are under runs/benchmarks."""

import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import training
from benchmarks.pages import Row
from benchmarks.section import Part, section

CIFAR = "the folder that CIFAR-10's official binary archive unpacks to"


def trained(recipe: str, name: str, **settings: Any) -> training.Run:
    """The finished run of this name, which goes on from its snapshot if it has one."""
    run = training.Run(Path("runs", "benchmarks", name))
    training.train(recipe, out=run.folder, resume=run.has_snapshot(), **settings)
    return run


def by_epoch(run: training.Run, split: str) -> list[Row]:
    prefix = {"Validation": "val", "Test": "test"}[split]
    return [
        {
            "Epoch": int(row["epoch"]),
            "Training loss": f"{row['loss']:.3f}",
            f"{split} loss": f"{row[f'{prefix}_loss']:.3f}",
            f"{split} accuracy": f"{row[f'{prefix}_accuracy']:.2%}",
        }
        for row in run.metrics()
    ]


@section("cifar10", data=CIFAR)
def cifar10(data: Path) -> Iterator[Part]:
    """DenseNet-BC-40 on CIFAR-10, with `checkpoint=True`.

    One run of `zoo train cifar10 --model densenet_cifar --depth 40 --epochs 3`, on all 50,000 training images, scored
    on the 10,000 test images. The data is by Krizhevsky, Nair and Hinton (2009). The paper trains for 300 epochs, so
    this only shows that the recipe learns. The recipe's settings were chosen while looking at these test images, so the
    accuracy may be optimistic.
    """
    settings = {"model": "densenet_cifar", "depth": 40, "epochs": 3}
    yield "run", lambda: by_epoch(trained("cifar10", "bc40", data=data, **settings), "Test")


@section(
    "blood-cells",
    data="the white blood cell images of Zheng, Wang, Wang and Liu (Micron, 2018), a folder for each class",
)
def blood_cells(data: Path) -> Iterator[Part]:
    """Fine-tuning ResNet-50 on white blood cells.

    One run of `zoo train images --weights timm/resnet50.a1_in1k --image-size 96 --epochs 10 --patience 3 --test 0.2`,
    and then `zoo evaluate`. The 299 images are in four unbalanced classes. A fifth of them chose the best epoch, and
    that fifth was also looked at when the recipe's defaults were set. The scores below are of another fifth, the test
    split, which chose nothing and was scored once.

    So few images make these rough figures. The data names no patients, so cells of one person may be on both sides.
    """

    def measure() -> list[Row]:
        settings = {"weights": "timm/resnet50.a1_in1k", "image_size": 96, "epochs": 10, "patience": 3, "test": 0.2}
        report = training.evaluate(trained("images", "blood-cells", data=data, **settings).folder)
        whole = {"class": f"All, at epoch {report['epoch']}", "images": report["images"], "auc": report["auc"]}
        rows = [*report["classes"], {**whole, "accuracy": report["test_accuracy"]}]
        scores = {"precision": "Precision", "recall": "Recall", "auc": "AUC", "accuracy": "Accuracy"}
        return [
            {"Class": row["class"], "Test images": row["images"]}
            | {title: "" if row.get(key) is None else f"{row[key]:.3f}" for key, title in scores.items()}
            for row in rows
        ]

    yield "run", measure


@section("horse2zebra", data="a folder with horse2zebra's trainA, trainB, testA and testB")
def horse2zebra(data: Path) -> Iterator[Part]:
    """A small CycleGAN on horse2zebra, with `checkpoint=True`.

    One run of `zoo train cyclegan --crop-size 64 --filters 32 --depth 2 --epochs 12`, on 120 training and 10 test
    photos of each animal (Zhu, Park, Isola and Efros, 2017). Losses are weighted, and summed over both directions. The
    photos may not be redistributed, so the samples are not here.

    ![The losses of each epoch](horse2zebra.png)
    """

    def measure() -> list[Row]:
        run = trained("cyclegan", "horse2zebra", data=data, crop_size=64, filters=32, depth=2, epochs=12)
        shutil.copy(run.curves_path, Path("results", "horse2zebra.png"))
        first, epochs = run.steps()[:10], run.metrics()
        rows = {"first 10 steps": {name: statistics.mean(step[name] for step in first) for name in first[0]}}
        rows |= {f"epoch {number}": epochs[number - 1] for number in (1, 2, 4, 8, 12)}
        names = {"cycle_loss": "Cycle", "test_cycle_loss": "Test cycle", "identity_loss": "Identity"}
        names |= {"adversarial_loss": "Adversarial", "discriminator_loss": "Discriminators"}
        return [
            {"Mean of": label, **{names[name]: f"{row[name]:.2f}" if name in row else "" for name in names}}
            for label, row in rows.items()
        ]

    yield "run", measure


@section("sst-2", data="GLUE's SST-2 folder")
def sst2(data: Path) -> Iterator[Part]:
    """Fine-tuning `bert_tiny` on SST-2, with `checkpoint=True`.

    One run of `zoo train text --model bert_tiny --epochs 1 --batch-size 64`, from `google/bert_uncased_L-2_H-128_A-2`,
    on 67,349 phrases, scored on the 872 sentences of the dev set. The data is by Socher et al. (2013) and Pang and Lee
    (2005).
    """
    settings = {"model": "bert_tiny", "epochs": 1, "batch_size": 64}
    yield "run", lambda: by_epoch(trained("text", "sst-2", data=data, **settings), "Validation")
