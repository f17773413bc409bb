"""What XLA's GPU compiler plans for a step, as a line of JSON. It needs no GPU, and runs nothing."""

import argparse
import importlib.metadata
import json
import math
import os
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

from benchmarks.with_jax import compiler, peers, work
from benchmarks.with_jax.steps import Step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", help="an exported step's file, or the name of a network under jax.checkpoint")
    parser.add_argument("--cards", nargs="+", choices=compiler.CARDS, default=list(compiler.CARDS))
    parser.add_argument("--shape", nargs="+", type=int, help="of the batch, for a network of JAX's")
    given = parser.parse_args()
    step = peers.step(given.step, given.shape, True, "cuda") if given.shape else Step.read(Path(given.step))
    plans = {}
    for card in given.cards:
        executable = compiler.compiled(step.module, compiler.described(card))
        found = work.of(executable.hlo_modules()[0].to_string())
        plans[card] = {"bytes": compiler.planned_bytes(executable), **vars(found)}
    values = sum(math.prod(argument.shape) for argument in step.arguments)
    print(json.dumps({"plans": plans, "values": values, "jax": importlib.metadata.version("jax")}))


if __name__ == "__main__":
    main()
