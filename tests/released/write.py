"""Writes the files that this folder lacks, and no others: `python -m tests.released.write`. See README.md."""

import contextlib
import json
import lzma
import math
import shutil
import tempfile
from pathlib import Path

import keras
import numpy as np
import tifffile
from PIL import Image

import training
from tests import pretrained_bert
from tests.released import cases

PERIOD = 61  # a large weight repeats this many numbers, so that ResNet-50 compresses
DENSENET = {"model": "densenet_cifar", "depth": 10, "growth_rate": 2, "dropout": 0.3}
RUNS = {  # each stops inside its second epoch
    "cifar10": {**DENSENET, "batch_size": 8, "epochs": 4, "max_steps": 4},
    "images": {**DENSENET, "batch_size": 4, "epochs": 3, "max_steps": 4, "accumulate": 2, "learning_rate": 0.01}
    | {"image_size": "native", "flip": "both", "class_weights": "balanced", "checkpoint": "speed"},
    "text": {"weights": "bert", "batch_size": 6, "epochs": 3, "max_steps": 5, "learning_rate": 0.01}
    | {"validation": 0.2, "checkpoint": "memory"},
    "cyclegan": {"filters": 2, "depth": 1, "dropout": 0.3, "crop_size": 24, "pool_size": 2, "epochs": 3}
    | {"max_steps": 4},
    "study": {**DENSENET, "batch_size": 4, "epochs": 4, "max_steps": 6, "learning_rate": 0.01, "image_size": 16}
    | {"group_column": "patient", "test": 0.2, "channels": "all", "augment": "flip,turn", "patience": 3},
    "reviews": {"weights": "bert", "batch_size": 4, "epochs": 3, "max_steps": 5, "learning_rate": 0.01}
    | {"validation": 0.2, "test": 0.2},
}


def randomise(model, random):
    """No two weights are alike, and none keeps the zeros or ones that it starts with."""
    for weight in (each for each in model.weights if "float" in each.dtype):
        shape = tuple(weight.shape)
        repeats = model.name == "resnet50"
        values = np.resize(random.integers(-64, 65, PERIOD) / 40, shape) if repeats else random.normal(size=shape)
        if len(shape) > 1:
            coherence = max(shape[-2] / PERIOD, 1) if repeats else 1
            weight.assign((values - values.mean()) / math.sqrt(math.prod(shape[:-1]) * coherence))
        else:
            weight.assign(np.exp(0.2 * values) if weight.name in ("gamma", "moving_variance") else 0.2 * values)


def made_up_inputs(shapes, random):
    if not isinstance(shapes, dict):
        shape = (len(shapes), *shapes[0]) if isinstance(shapes, list) else shapes
        return {"x": random.uniform(-1, 1, shape).astype(np.float32)}
    if "tokens" in shapes:
        return {"tokens": random.integers(0, 1024, shapes["tokens"], np.int32)}
    shape = shapes["token_ids"]
    arrays = random.integers(0, 20, shape), random.integers(0, 2, shape), np.arange(shape[1]) < [[shape[1]], [41]]
    return {name: array.astype(np.int32) for name, array in zip(shapes, arrays, strict=True)}


def write_model(name, case, random):
    model, recorded = case.build(), made_up_inputs(case.inputs, random)
    inputs = cases.inputs_of(case, recorded)
    if name == "cyclegan":  # so that its optimizer has state
        model.fit(*inputs, verbose=0)
    elif name == "policy_true":
        model.compile("adam", "mse")
        model.train_on_batch(inputs, np.zeros((len(inputs), 10)))
    randomise(model, random)
    model.save_weights(cases.MODEL_FILES / f"{name}.weights.h5")
    if case.has_config:
        model.save(cases.MODEL_FILES / f"{name}.keras")
    for path in list(cases.MODEL_FILES.glob(f"{name}.*")):
        path.with_name(f"{path.name}.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
    recorded |= {f"output{index}": each for index, each in enumerate(cases.outputs(model, inputs))}
    if name == "cyclegan":
        recorded["scores"] = cases.scores(model, inputs)
    if case.has_gradients:
        recorded["gradients"] = np.concatenate([each.ravel() for each in cases.gradients(model, inputs)])
    np.savez_compressed(cases.MODEL_FILES / f"{name}.npz", **recorded)


def picture(height, width, random):
    """Squares of 4×4 pixels in random colours."""
    return random.integers(0, 256, (height, width, 3), np.uint8).repeat(4, 0).repeat(4, 1)[:height, :width]


def write_study(data, random):
    """A sheet of 12 patients with two files each, in 16 bits and four channels."""
    rows = ["file,label,patient"]
    for index in range(24):
        pixels = random.integers(100, 900 + 2000 * (index // 2 % 2), (4, 4, 4), np.uint16).repeat(4, 1).repeat(4, 2)
        tifffile.imwrite(data / f"{index}.tif", pixels, photometric="minisblack", metadata={"axes": "CYX"})
        rows.append(f"{index}.tif,{('healthy', 'infected')[index // 2 % 2]},P{index // 2}")
    (data / "cells.csv").write_text("\n".join([*rows, ""]), encoding="utf-8")
    return data / "cells.csv"


def write_data(name, random):
    """Write it into the working folder, and return its path."""
    data, recipe = Path("data"), cases.RECIPES[name]
    if recipe == "text":
        pretrained_bert.write(Path("bert"), hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.3)
        words = ["good", "bad", "films", "a", "the", "Café", "unknown"]
        rows = [f"{' '.join(random.choice(words, count))},{('down', 'up')[count % 2]}" for count in range(2, 22)]
        data.with_suffix(".csv").write_text("\n".join(["text,label", *rows, ""]), encoding="utf-8")
        return data.with_suffix(".csv")
    data.mkdir()
    if name == "study":
        return write_study(data, random)
    if recipe == "cifar10":
        for batch in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
            records = [
                bytes([label]) + picture(32, 32, random).transpose(2, 0, 1).tobytes()
                for label in random.integers(0, 10, 4)
            ]
            (data / f"{batch}.bin").write_bytes(b"".join(records))
        (data / "batches.meta.txt").write_text("".join(f"class{label}\n" for label in range(10)))
        return data
    counts, sizes = {
        "images": ({"cat": 10, "dog": 5, "eel": 5}, ((12, 12), (10, 16))),
        "cyclegan": ({"trainA": 2, "trainB": 3, "testA": 1, "testB": 1}, ((30, 41), (50, 26))),
    }[recipe]
    for folder, count in counts.items():
        (data / folder).mkdir()
        for index in range(count):
            Image.fromarray(picture(*sizes[index % 2], random)).save(data / folder / f"{index}.png")
    return data


def write_run(name, random):
    folder, recipe = cases.STOPPED_RUNS / name, cases.RECIPES[name]
    folder.mkdir()
    with contextlib.chdir(folder):
        training.train(recipe, out="run", data=write_data(name, random), **RUNS[name])
    # The command stores absolute paths. Making them relative is the only edit to what it wrote.
    for file in [folder / "run" / "config.json", *(folder / "run").glob("*.csv")]:
        file.write_bytes(file.read_bytes().replace(f"{folder.resolve()}/".encode(), b""))
    (folder / "run" / ".lock").unlink(missing_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(folder, Path(scratch, "copy"))):
        stopped = training.evaluate("run")
        training.train(recipe, out="run", resume=True, max_steps=99)
        result = {"stopped": stopped, "steps": training.Run("run").steps(), "metrics": training.Run("run").metrics()}
    (folder / "result.json").write_text(json.dumps(result, indent=1) + "\n")


def main():
    random = np.random.default_rng(0)
    for name, case in cases.CASES.items():
        if not (cases.MODEL_FILES / f"{name}.npz").exists():
            keras.utils.set_random_seed(0)
            write_model(name, case, random)
    for name in cases.RECIPES:
        if not (cases.STOPPED_RUNS / name).exists():
            write_run(name, random)


if __name__ == "__main__":
    main()
