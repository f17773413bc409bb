"""NVIDIA's cards as XLA's compiler needs them described, so that it can plan a step for one that is not there."""

import functools
from typing import Any, NamedTuple

from jax.experimental import topologies

from zoo.backend.jax.fused import CUDNN

# Choosing among kernels means running them, which a described card cannot do.
WITHOUT_RUNNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Card(NamedTuple):
    capability: tuple[int, int]
    cores: int
    gibibytes: int  # that a process can use, which is a little less than the card is sold with
    gigabytes_per_second: int
    cache_mebibytes: int
    gigahertz: float


# From NVIDIA's data sheets and architecture papers. The A100, H100 and H200 are the SXM modules.
CARDS = {
    "T4": Card((7, 5), 40, 15, 320, 4, 1.59),
    "L4": Card((8, 9), 58, 22, 300, 48, 2.04),
    "A10": Card((8, 6), 72, 22, 600, 6, 1.695),
    "RTX3090": Card((8, 6), 82, 23, 936, 6, 1.695),
    "RTX4090": Card((8, 9), 128, 23, 1008, 72, 2.52),
    "A100-40GB": Card((8, 0), 108, 39, 1555, 40, 1.41),
    "L40S": Card((8, 9), 142, 44, 864, 96, 2.52),
    "A100-80GB": Card((8, 0), 108, 79, 2039, 40, 1.41),
    "H100": Card((9, 0), 132, 79, 3352, 50, 1.98),
    "H200": Card((9, 0), 132, 139, 4800, 50, 1.98),
}
# For each compute capability, from CUDA's programming guide: a core's float units, threads and KiB of shared memory.
_CORES = {
    (7, 5): (64, 1024, 64),
    (8, 0): (64, 2048, 164),
    (8, 6): (128, 1536, 100),
    (8, 9): (128, 1536, 100),
    (9, 0): (128, 2048, 228),
}


def named(name: str) -> str:
    """The card's name as `CARDS` has it."""
    known = {each.lower(): each for each in CARDS}
    if not isinstance(name, str) or (key := name.replace(" ", "").lower()) not in known:
        raise ValueError(f"There is no card {name!r}. The cards are {', '.join(CARDS)}.")
    return known[key]


@functools.cache
def device(name: str) -> Any:
    """One that can be compiled for, and runs nothing."""
    card = CARDS[name]
    units, threads, shared = _CORES[card.capability]
    fields = {  # of XLA's `GpuDeviceInfoProto`
        "cuda_compute_capability": "{{ major: {} minor: {} }}".format(*card.capability),
        "core_count": card.cores,
        "fpus_per_core": units,
        "threads_per_core_limit": threads,
        "shared_memory_per_core": shared * 2**10,
        "shared_memory_per_block_optin": (shared - (card.capability >= (8, 0))) * 2**10,
        "l2_cache_size": card.cache_mebibytes * 2**20,
        "clock_rate_ghz": card.gigahertz,
        "memory_bandwidth": card.gigabytes_per_second * 10**9,
        "device_memory_size": card.gibibytes * 2**30,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "shared_memory_per_block": 48 * 2**10,
    }
    config = (
        f"gpu_device_info {{ {' '.join(f'{key}: {value}' for key, value in fields.items())} }} "
        f'platform_name: "CUDA" device_description_str: "{name}" '
        f"dnn_version_info {{ major: {CUDNN[0]} minor: {CUDNN[1]} }} runtime_version {{ major: 12 minor: 8 }}"
    )
    try:
        return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]
    except NotImplementedError as error:
        raise ValueError(
            f"A plan for the {name} needs XLA's GPU compiler, which runs on Linux. Install this package with its "
            "`cards` extra, and on a machine without a GPU set JAX_PLATFORMS=cpu before you import Keras."
        ) from error
