"""ResNet-50's memory and time, and its pretrained weights."""

import csv
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np
from PIL import Image

import zoo
from benchmarks.page import Part, Row, mib, page
from benchmarks.pytorch import with_torch
from benchmarks.race import against_stock

WEIGHTS = "timm/resnet50.a1_in1k"
POLICIES: list[bool | str] = ["speed", True, "memory"]


@page("resnet50")
def resnet50() -> Iterator[Part]:
    """ResNet-50 at 224×224, batch 16.

    Against `keras.applications.ResNet50`, which strides earlier in a block and so does about 6% less arithmetic. The
    method is that of [DenseNet-BC-100](densenet-bc100.md). Under XLA, only the peaks are taken.
    """

    def in_graph() -> list[Row]:
        stock = keras.applications.ResNet50(weights=None)
        return against_stock(stock, zoo.resnet50(), POLICIES, 16, xla=False, tracing=True)

    def under_xla(policy: bool | str) -> list[Row]:
        peak = zoo.profile(zoo.resnet50(checkpoint=policy), 16, xla=True, steps=1).peak_bytes
        return [{"Mode": "XLA", "Model": f"checkpoint={policy!r}", "Peak, MiB": mib(peak)}]

    yield "graph", in_graph
    yield from ((f"xla-{policy}", functools.partial(under_xla, policy)) for policy in POLICIES)


@page("resnet50-pretrained", data="a folder of ImageNet photos, with their file names and class indices in labels.tsv")
def pretrained(data: Path) -> Iterator[Part]:
    """Pretrained ResNet-50 against timm.

    `timm/resnet50.a1_in1k` in each library, each with its own preprocessing of the same files. The difference is the
    largest among the 1,000 logits. The photos are from ImageNet, by way of EliSchwartz/imagenet-sample-images: a
    sanity check, not a measure of accuracy. timm runs in the Python that `TORCH_PYTHON` names, or else in this one.
    """

    def measure() -> list[Row]:
        with (data / "labels.tsv").open() as file:
            labels = {row[0]: int(row[1]) for row in csv.reader(file, delimiter="\t") if row[1].isdecimal()}
        paths = [data / name for name in labels]
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "logits.npy")
            versions = with_torch.run("timm_logits.py", WEIGHTS, out, *paths)
            theirs = np.load(out)
        prepare, model = (
            zoo.preprocessing("resnet50", WEIGHTS),
            zoo.resnet50(weights=WEIGHTS, classifier_activation=None),
        )
        ours = model(prepare(np.stack([prepare.crop(Image.open(path)) for path in paths]))).numpy()
        difference = f"Difference from {versions}"
        return [
            {"Photo": name, "Label": label, "Predicted": int(a.argmax()), difference: f"{abs(a - b).max():.1e}"}
            for (name, label), a, b in zip(labels.items(), ours, theirs, strict=True)
        ]

    yield "photos", measure
