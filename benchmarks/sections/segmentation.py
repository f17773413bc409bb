"""`zoo train segmentation`: what it learns from real scans, and how large a scan it takes whole."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

import training
from benchmarks.gpu import export, plans
from benchmarks.pages import Row
from benchmarks.section import VERSIONS, Part, mib, section
from benchmarks.sections.accuracy import trained
from training.recipes.common import runtime
from training.recipes.segmentation import loss, network
from training.settings import Segmentation
from zoo import checkpoint

_PUBLISHED = {
    "MONAI's DynUNet, fold 0": (0.9007, 0.8835),
    "MONAI's DynUNet, five folds": (0.8983, 0.8816),
    "nnU-Net, five folds": (0.8975, 0.8807),
}


@section("hippocampus", data="the Decathlon's Task04_Hippocampus folder, with that cases.csv in it")
def hippocampus(data: Path) -> Iterator[Part]:
    """Segmenting the hippocampus in MRI.

    One run of `zoo train segmentation --data DATA/cases.csv --filters 8 --epochs 6 --validation 0.1`, and then
    `zoo evaluate`. The 260 volumes are task 4 of the Medical Segmentation Decathlon, from Vanderbilt University Medical
    Center (CC-BY-SA 4.0). `cases.csv` has the columns `image`, `mask` and `split`. Its 52 test cases are the published
    fold 0: the first of scikit-learn's `KFold(5, shuffle=True, random_state=12345)` over the sorted names.

    Of the other 208 cases, 21 chose the best epoch, and were looked at when the number of epochs was set. The test
    cases chose nothing. The second row is scikit-learn's `f1_score` of the files that `zoo predict` writes.

    The published figures are from MONAI's DynUNet tutorial, and the methods differ. Theirs are validation scores.
    DynUNet trains on patches of all 208 cases for 500 epochs on a GPU, with deep supervision, and is scored with
    test-time augmentation. This network has a quarter of the usual width, takes 1,122 steps of one whole volume, and
    predicts once. The data names no patients, so a person's two hippocampi may be on both sides, here as there.
    """

    def row(method: str, scores: Any) -> Row:
        cells = zip(("Anterior", "Posterior", "Mean"), (*scores, np.mean(scores)), strict=True)
        return {"Dice of": method, **{name: f"{score:.4f}" for name, score in cells}}

    def measure() -> list[Row]:
        from sklearn.metrics import f1_score  # one of the development tools

        run = trained("segmentation", "hippocampus", data=data / "cases.csv", filters=8, epochs=6, validation=0.1)
        report, checked = training.evaluate(run.folder), []
        with tempfile.TemporaryDirectory() as out:
            for each in training.predict(run.folder, *(case["case"] for case in report["by_case"]), out=out):
                files = data / "labelsTr" / Path(each["mask"]).name, each["mask"]
                true, predicted = (_voxels(file).ravel() for file in files)
                checked.append(f1_score(true, predicted, labels=[1, 2], average=None))
        ours = row(f"This recipe, fold 0, at epoch {report['epoch']}", [each["dice"] for each in report["classes"]])
        theirs = row("The same, by scikit-learn", np.mean(checked, axis=0))
        theirs[VERSIONS] = f"scikit-learn {version('scikit-learn')}"
        return [ours, theirs, *(row(f"Published: {name}", scores) for name, scores in _PUBLISHED.items())]

    yield "run", measure


def _voxels(path: Path | str) -> np.ndarray:
    image: Any = nibabel.load(path)
    return np.asarray(image.dataobj).astype(int)


CT, SMALL, CAP_MIB = (512, 512, 128), (96, 96, 64), 400


@section("whole-volumes")
def whole_volumes() -> Iterator[Part]:
    """A CT volume, trained whole.

    Each row is the step of `zoo train segmentation` on one volume with three classes: the U-Net of depth 4, Dice with
    cross-entropy, and AdamW, with the weights and the optimizer's state.

    **The rows for the H100 are a compiler's plan, not a run.** They count no workspace for convolutions. The other rows
    are the command itself on a CPU, with a hard cap on its allocator. It takes a step on made-up NIfTI files, scores a
    second volume, and saves the run. Making the plain model's plan takes more than 12 GiB of the host's memory.
    """

    def row(where: str, shape: tuple[int, ...], flags: dict[str, Any], result: str) -> Row:
        words = " ".join(f"--{name} {value}" for name, value in flags.items())
        return {"On": where, "Volume": "×".join(map(str, shape)), "Flags": f"`{words}`", "Result": result}

    def planned(flags: dict[str, Any]) -> list[Row]:
        settings = Segmentation().updated({name: value for name, value in flags.items() if name != "checkpoint"})

        def build() -> Any:
            plain = network.create(settings, 3, 1, [1 / 3] * 3, network.MAX_DEPTH)
            return checkpoint(runtime.streamed(plain, settings.tile), flags["checkpoint"] != "false" and "memory")

        spec = vars(loss.step_spec((*CT, 1), [1] * 3, optimizer=runtime.adamw(settings.precision)))
        found = plans.of_step(export.exported(build, 1, **{key: spec[key] for key in spec.keys() - {"xla"}}))
        result = row("An H100's plan", CT, flags, f"{mib(found['plans']['H100']['bytes'])} MiB")
        return [{**result, VERSIONS: f"the GPU compiler of JAX {found['jax']}"}]

    def capped(flags: dict[str, Any]) -> list[Row]:
        with tempfile.TemporaryDirectory() as folder:
            _write_volumes(Path(folder, "data"))
            words = [f"--{name}={value}" for name, value in flags.items()]
            command = [sys.executable, "-m", "training", "train", "segmentation", *words, "--epochs=1"]
            command += [f"--data={folder}/data", f"--out={folder}/run"]
            cap = {"TF_CPU_BFC_MEM_LIMIT_IN_MB": str(CAP_MIB)}
            ended = subprocess.run(command, env=os.environ | cap, capture_output=True, text=True)
        if ended.returncode and "error: Out of memory" not in ended.stderr:
            raise RuntimeError(ended.stderr)
        return [row(f"A CPU, capped at {CAP_MIB} MiB", SMALL, flags, "out of memory" if ended.returncode else "trains")]

    plain: dict[str, Any] = {"checkpoint": "false"}
    tiled: dict[str, Any] = {"checkpoint": "memory", "tile": 64}
    for name, flags in {"plain": plain, "tiled": tiled, "half": tiled | {"precision": "bfloat16"}}.items():
        yield name, functools.partial(planned, flags)
    for name, flags in {"plain-capped": plain, "tiled-capped": tiled | {"tile": 32}}.items():
        yield name, functools.partial(capped, {"filters": 8, **flags})


def _write_volumes(folder: Path) -> None:
    for seed in range(2):
        values = np.random.default_rng(seed).normal(0, 300, SMALL).astype(np.int16)
        for part, voxels in (("images", values), ("masks", np.digitize(values, [100, 400]).astype(np.uint8))):
            (folder / part).mkdir(parents=True, exist_ok=True)
            nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(folder / part / f"{seed}.nii")
