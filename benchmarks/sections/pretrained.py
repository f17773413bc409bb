"""Pretrained weights, against the libraries that they come from."""

import csv
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import zoo
from benchmarks.pages import Row
from benchmarks.pytorch import with_torch
from benchmarks.section import Part, section

WEIGHTS = "timm/resnet50.a1_in1k"
TINY = "google/bert_uncased_L-2_H-128_A-2"
PRETRAINED = (TINY, "google-bert/bert-base-uncased", "google-bert/bert-base-cased")
PAIRS = [
    ("Ångström's naïve café, unbelievably, served 1,024 crêpes in 東京!", "Nobody ate them."),
    ("It fits.", "The second sentence of this pair is the longer one, so the first row gets no padding at all here."),
    ("Short", "too"),
]


def from_transformers(weights: str) -> tuple[dict[str, np.ndarray], str]:
    """Its inputs and outputs for `PAIRS`, and its version."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "states.npz")
        versions = with_torch.run("transformers_states.py", weights, out, json.dumps(PAIRS))
        with np.load(out) as stored:
            return dict(stored), versions


@section("bert-pretrained")
def bert() -> Iterator[Part]:
    """Pretrained BERT against transformers.

    Three padded pairs of sentences, with accents, digits and Chinese characters, through each library's own tokenizer
    and model. `logits` are those of `masked_lm=True` and of `BertForMaskedLM`. The differences are the largest at any
    position, padding included. transformers runs in the Python that `TORCH_PYTHON` names, or else in this one.
    """

    def measure(weights: str) -> list[Row]:
        theirs, versions = from_transformers(weights)
        inputs = zoo.tokenizer(weights)(PAIRS)
        outputs = {**zoo.bert(weights=weights)(inputs), "logits": zoo.bert(weights=weights, masked_lm=True)(inputs)}
        same = all(np.array_equal(value, theirs[name]) for name, value in inputs.items())
        differences = {f"`{name}`": f"{abs(y.numpy() - theirs[name]).max():.1e}" for name, y in outputs.items()}
        return [{"Weights": weights, "Tokens": "equal" if same else "DIFFERENT", **differences, "Against": versions}]

    return ((str(index), functools.partial(measure, weights)) for index, weights in enumerate(PRETRAINED))


@section("resnet50-pretrained", data="a folder of ImageNet photos, with their names and class indices in labels.tsv")
def resnet(data: Path) -> Iterator[Part]:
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
