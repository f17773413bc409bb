"""Regenerate sections of results/. Run it on a quiet machine, from the root of the repository.

With KERAS_BACKEND=jax it has the sections of that backend.
"""

import argparse
import math
import os
import sys
from pathlib import Path

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # read once, as TensorFlow starts
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a section's other processes need the GPU too

import keras

from benchmarks.section import SECTIONS

if keras.backend.backend() == "jax":
    from benchmarks.sections import on_jax  # noqa: F401 (it adds sections)
else:
    from benchmarks.sections import (  # noqa: F401
        accuracy,
        any_model,
        first_step,
        gpu,
        language_models,
        large_images,
        meter,
        peers,
        pretrained,
        scaling,
        segmentation,
        slices,
        through_time,
        timeline,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="+", choices=sorted(SECTIONS), metavar="NAME", help=", ".join(SECTIONS))
    parser.add_argument("--data", type=Path, help="the data of a section that needs some; its foot says what")
    parser.add_argument("--resume", action="store_true", help="keep the rows that an earlier run finished")
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no further rows after this time")
    arguments = parser.parse_args()
    for name in arguments.names:
        chosen = SECTIONS[name]
        if chosen.data and not (arguments.data and arguments.data.exists()):
            sys.exit(f"error: {name} needs --data, naming {chosen.data}.")
        print(chosen.write(arguments.data, arguments.resume, arguments.minutes))


if __name__ == "__main__":  # not in a process that a section spawns
    main()
