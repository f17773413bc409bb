"""XLA's compiler, for a real device or for a card that is only described."""

from typing import Any

import jax
from jax._src import compiler
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax.experimental import topologies

# From NVIDIA's data sheets, under the names of XLA's `GpuDeviceInfoProto`.
_EVERY_CARD = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
}
CARDS: dict[str, dict[str, object]] = {
    "H100": {
        "cuda_compute_capability": "{ major: 9 }",
        "core_count": 132,
        "fpus_per_core": 128,
        "threads_per_core_limit": 2048,
        "shared_memory_per_core": 228 * 2**10,
        "shared_memory_per_block_optin": 227 * 2**10,
        "l2_cache_size": 50 * 2**20,
        "clock_rate_ghz": 1.98,
        "memory_bandwidth": 3352 * 10**9,
        "device_memory_size": 79 * 2**30,
    },
    "T4": {
        "cuda_compute_capability": "{ major: 7 minor: 5 }",
        "core_count": 40,
        "fpus_per_core": 64,
        "threads_per_core_limit": 1024,
        "shared_memory_per_core": 64 * 2**10,
        "shared_memory_per_block_optin": 64 * 2**10,
        "l2_cache_size": 4 * 2**20,
        "clock_rate_ghz": 1.59,
        "memory_bandwidth": 320 * 10**9,
        "device_memory_size": 15 * 2**30,
    },
}
# Choosing among kernels means running them, which a described card cannot do.
_WITHOUT_RUNNING = [("xla_gpu_autotune_level", 0), ("xla_gpu_enable_triton_gemm", False)]


def described(card: str) -> Any:
    fields = " ".join(f"{name}: {value}" for name, value in (_EVERY_CARD | CARDS[card]).items())
    libraries = "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 8 }"
    config = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" device_description_str: "{card}" {libraries}'
    return topologies.get_topology_desc(platform="cuda", target_config=config, topology="1x1x1").devices[0]


def compiled(module: str, device: Any) -> Any:
    """An executable that is loaded, unless the device is only described."""
    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    is_real = device in jax.devices()
    options.env_option_overrides = [] if is_real else _WITHOUT_RUNNING
    with mlir.make_ir_context():
        build = device.client.compile_and_load if is_real else device.client.compile
        return build(ir.Module.parse(module), xla_client.DeviceList((device,)), options)


def planned_bytes(executable: Any) -> int:
    """The arguments, the results and the one buffer in which XLA lays out everything else."""
    plan = executable.get_compiled_memory_stats()
    return plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes - plan.alias_size_in_bytes
