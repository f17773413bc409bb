"""Regenerate pages of results/. Run it on a quiet machine, from the root of the repository.

With KERAS_BACKEND=jax it has the pages of that backend.
"""

import argparse
import math
import os
import sys
from pathlib import Path

os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"  # read once, as TensorFlow starts
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a page's other processes need the GPU too

import keras

from benchmarks import page
from benchmarks.pages import through_time  # noqa: F401 (it adds a page on either backend)

if keras.backend.backend() == "jax":
    from benchmarks.pages import on_jax  # noqa: F401 (it adds pages)
else:
    from benchmarks.pages import (  # noqa: F401
        accuracy,
        any_model,
        cyclegan,
        first_step,
        gpu,
        language_models,
        large_images,
        meter,
        peers,
        pretrained,
        release,
        scaling,
        segmentation,
        slices,
        timeline,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="+", choices=sorted(page.PAGES), metavar="NAME", help=", ".join(page.PAGES))
    parser.add_argument("--data", type=Path, help="the data of a page that needs some; the page says what")
    parser.add_argument("--resume", action="store_true", help="keep the rows that an earlier run finished")
    parser.add_argument("--minutes", type=float, default=math.inf, help="begin no further rows after this time")
    arguments = parser.parse_args()
    for name in arguments.names:
        chosen = page.PAGES[name]
        if chosen.data and not (arguments.data and arguments.data.exists()):
            sys.exit(f"error: {name} needs --data, naming {chosen.data}.")
        print(chosen.write(arguments.data, arguments.resume, arguments.minutes))


if __name__ == "__main__":  # not in a process that a page spawns
    main()
