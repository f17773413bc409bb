"""What XLA's GPU compiler plans for the StableHLO on standard input, as a line of JSON: `compile.py CARD...`.

This is for steps that TensorFlow traced, and runs where JAX is. A step of JAX's own needs only `card=`.
"""

import json
import sys

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

from zoo.backend.jax import cards, programs, work


def planned(module: str, card: str) -> dict[str, float]:
    device, options = cards.device(card), compiler.get_compile_options(num_replicas=1, num_partitions=1)
    options.env_option_overrides = list(cards.WITHOUT_RUNNING.items())
    with mlir.make_ir_context():
        executable = device.client.compile(ir.Module.parse(module), xla_client.DeviceList((device,)), options)
    found = work.of(executable.hlo_modules()[0].to_string())
    return {"bytes": programs.total_bytes(executable.get_compiled_memory_stats()), **vars(found)}


if __name__ == "__main__":
    given = sys.stdin.read()
    print(json.dumps({"plans": {card: planned(given, card) for card in sys.argv[1:]}, "jax": jax.__version__}))
