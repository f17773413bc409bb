"""Small data in every official CIFAR layout, and one finished run that many tests read."""

import collections
import functools
import http.server
import os
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

import training
from training.data.images.feed import Examples

TINY_RUN = {"model": "densenet_cifar", "depth": 10, "growth_rate": 4, "dropout": 0.1, "batch_size": 16, "epochs": 3}

Cifar = collections.namedtuple("Cifar", ["train", "test", "class_names"])


@functools.cache
def synthetic(name):
    """100 training and 30 test images: noise around a colour for each class, so that a few steps learn something."""
    classes = {"cifar10": 10, "cifar100": 100}[name]
    random = np.random.default_rng(0)
    labels = np.arange(130, dtype=np.int32) % classes
    labels = random.permutation(labels) if classes == 10 else labels  # every class must be among the training images
    colours = random.integers(0, 216, (classes, 1, 1, 3))
    images = (colours[labels] + random.integers(0, 40, (130, 32, 32, 3))).astype(np.uint8)
    names = [f"class{label}" for label in range(classes)]
    return Cifar(Examples(images[:100], labels[:100]), Examples(images[100:], labels[100:]), names)


def write_layout(parent, name="cifar10", layout="binary"):
    """Write the synthetic data as the official archive unpacks, and return the folder."""
    data, ten = synthetic(name), name == "cifar10"
    binary, python = (
        ("cifar-10-batches-bin", "cifar-10-batches-py") if ten else ("cifar-100-binary", "cifar-100-python")
    )
    folder = parent / (binary if layout == "binary" else python)
    folder.mkdir(parents=True)
    batches = {"train": data.train, "test": data.test}
    if ten:
        fifths = zip(*(np.split(array, 5) for array in data.train), strict=True)
        batches = {f"data_batch_{number}": fifth for number, fifth in enumerate(fifths, 1)} | {"test_batch": data.test}
    for file, (images, labels) in batches.items():
        planes = images.transpose(0, 3, 1, 2).reshape(len(labels), -1)
        if layout == "binary":
            columns = [labels, planes] if ten else [labels // 5, labels, planes]
            (folder / f"{file}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
        else:
            batch = {b"data": planes, b"labels" if ten else b"fine_labels": labels.tolist()}
            (folder / file).write_bytes(pickle.dumps(batch, protocol=2))
    if layout == "binary":
        (folder / ("batches.meta.txt" if ten else "fine_label_names.txt")).write_text("\n".join(data.class_names))
        if not ten:
            (folder / "coarse_label_names.txt").write_text("\n".join(f"group{label}" for label in range(20)))
    else:
        meta = {b"label_names" if ten else b"fine_label_names": [name.encode() for name in data.class_names]}
        (folder / ("batches.meta" if ten else "meta")).write_bytes(pickle.dumps(meta, protocol=2))
    return folder


def write_classes(root, counts, sizes=((16, 16),), seed=0):
    """Class folders of noise around red, green or blue, in these (height, width) by turns. Returns `root`."""
    random = np.random.default_rng(seed)
    for channel, (name, count) in enumerate(counts.items()):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(0, 100, (*sizes[index % len(sizes)], 3)) + 150 * np.eye(3)[channel % 3]
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


@pytest.fixture(name="write_classes", scope="session")
def write_classes_fixture():
    return write_classes


@pytest.fixture(name="synthetic", scope="session")
def synthetic_fixture():
    return synthetic


@pytest.fixture(name="write_layout", scope="session")
def write_layout_fixture():
    return write_layout


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The settings of a run of 3 epochs of 7 steps, with dropout."""
    return {**TINY_RUN, "data": str(write_layout(tmp_path_factory.mktemp("data")))}


@pytest.fixture(scope="session")
def tiny_command(tiny):
    return ["train", "cifar10", *(f"--{name}={value}" for name, value in tiny.items())]


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    """The tiny run, uninterrupted. Tests that write use `copied`."""
    run = training.Run(tmp_path_factory.mktemp("finished"))
    training.train("cifar10", out=run.folder, tensorboard=True, **tiny)
    return run


@pytest.fixture
def copied(finished, tmp_path):
    return training.Run(shutil.copytree(finished.folder, tmp_path / "run"))


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder on a loopback server, from which the real tensorflow-datasets builders download NAME.tar.gz."""
    from tensorflow_datasets.image_classification import cifar as builders

    folder = tmp_path / "served"
    folder.mkdir()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "default"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        for builder in (builders.Cifar10, builders.Cifar100):
            url = f"http://127.0.0.1:{server.server_port}/{builder.name}.tar.gz"
            monkeypatch.setattr(builder, "_cifar_info", builder._cifar_info.fget(builder)._replace(url=url))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder
        server.shutdown()


@pytest.fixture
def start_zoo():
    """Start the command in a process of its own, which does not outlive the test."""
    processes = []

    def start(*words, **environment):
        command = [sys.executable, "-m", "training", *map(str, words)]
        its_own = ["TF_CPP_MIN_LOG_LEVEL", *["TF_ENABLE_ONEDNN_OPTS"] * ("TF_CPU_BFC_MEM_LIMIT_IN_MB" in environment)]
        inherited = {name: value for name, value in os.environ.items() if name not in its_own}
        pipe = subprocess.PIPE
        processes.append(subprocess.Popen(command, env=inherited | environment, stdout=pipe, stderr=pipe, text=True))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
