"""Write the steps of the GPU benchmark into a folder that runs where there is JAX and PyTorch, and no TensorFlow."""

import argparse
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import keras
import tensorflow as tf

from benchmarks.gpu.subjects import POLICIES, REMAT, STOCK, SUBJECTS, Subject

_BENCHMARKS = Path(__file__).parents[1]
_MAIN = """\
from pathlib import Path

from benchmarks.with_jax import run

run.main(Path(__file__).parent)
"""


def write(folder: Path, subjects: Mapping[str, Subject], tools: Sequence[str] = (STOCK, REMAT, *POLICIES)) -> None:
    code = folder / "benchmarks"
    shutil.copytree(
        _BENCHMARKS / "with_jax", code / "with_jax", ignore=shutil.ignore_patterns("__py*"), dirs_exist_ok=True
    )
    shutil.copy(_BENCHMARKS / "__init__.py", code)
    shutil.copy(_BENCHMARKS / "pytorch" / "torch_peers.py", folder)
    (folder / "__main__.py").write_text(_MAIN)
    index, versions = {}, f"TensorFlow {tf.__version__} and Keras {keras.__version__}"
    for name, subject in subjects.items():
        for tool in tools:
            print(f"Exporting {name}, {tool}.", flush=True)
            subject.step(tool).write(folder / name / f"{tool}.json.gz")
        shape = [subject.batch_size, *subject.shape]
        index[name] = {"title": subject.title, "shape": shape, "tools": list(tools), "versions": versions}
    (folder / "subjects.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu.bundle", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS), help="these networks")
    given = parser.parse_args()
    write(given.folder, {name: SUBJECTS[name] for name in given.only})
    print(f"Copy {given.folder} to the GPU's machine, and run `python {given.folder.name}` there.")
