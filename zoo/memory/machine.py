"""The machine that measurements are taken on."""

import contextlib
import dataclasses
import os
import platform
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import keras
import psutil

from zoo.backend import allocator, devices, programs

_CAPABILITIES = {"float16": 7, "bfloat16": 8}  # from which NVIDIA's tensor cores take the type
_PROCESS_BYTES = 2**30  # about what a process needs outside the allocator: TensorFlow itself, and the graph


@dataclasses.dataclass(frozen=True)
class Machine:
    """What a figure depends on besides the model.

    >>> Machine.current().device in ("CPU", "GPU")
    True
    """

    device: str
    device_name: str
    cores: int
    tensorflow: str | None  # the version of the backend that is in use, as is `jax`
    keras: str
    python: str
    onednn: bool
    jax: str | None = None
    is_described: bool = False  # the card is not there, so nothing ran on it

    @classmethod
    def current(cls, card: str | None = None) -> "Machine":
        gpu, versions = card or devices.has_gpu(), {programs.NAME: programs.VERSION}
        processor = _field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
        return cls(
            device="GPU" if gpu else "CPU",
            device_name=card or (devices.gpu_name() if gpu else processor),
            cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
            tensorflow=versions.get("TensorFlow"),
            keras=keras.__version__,
            python=platform.python_version(),
            onednn=allocator.uses_onednn(),
            jax=versions.get("JAX"),
            is_described=card is not None,
        )

    def __str__(self) -> str:
        versions = (f"JAX {self.jax}" if self.jax else f"TensorFlow {self.tensorflow}") + f", Keras {self.keras}"
        if self.is_described:
            return f"the compiler's plan for the {self.device_name}, which is not a run ({versions})"
        onednn = "" if self.jax else f", oneDNN {'on' if self.onednn else 'off'}"
        details = f", {self.cores} cores{onednn}" if self.device == "CPU" else ""
        return f"{self.device} ({self.device_name}{details}), {versions}"


def unused_gpu() -> str | None:
    """Advice for a machine that has NVIDIA's driver, if the backend computes on its CPU without having been told to."""
    if devices.has_gpu() or not shutil.which("nvidia-smi") or "CUDA_VISIBLE_DEVICES" in os.environ:
        return None
    way_out = "`jax[cuda12]`" if programs.NAME == "JAX" else "the zoo's `cuda` extra"
    return f"this machine has NVIDIA's driver, but {programs.NAME} finds no GPU. Install {way_out}."


def slowness(precision: str) -> str | None:
    """Why computing in this type will be slower here than in float32, if it will."""
    if precision not in _CAPABILITIES:
        return None
    if not devices.has_gpu():
        return "on a CPU it is converted to float32 and back"
    capability, needed = devices.gpu_capability(), _CAPABILITIES[precision]
    if capability is not None and capability[0] < needed:
        return f"the {devices.gpu_name()} has compute capability {capability[0]}.{capability[1]}, below {needed}.0"
    return None


def free_memory(card: str | None = None) -> int:
    """The bytes that tensors could take now: of the card or the GPU, or else of the host in a new process."""
    if card is not None:
        return devices.card_capacity(devices.card_named(card))
    if devices.has_gpu():
        return devices.capacity() - allocator.in_use()
    return free_host_memory()


def free_host_memory() -> int:
    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, which is "max" if there is none
        group = Path("/sys/fs/cgroup")
        statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(statistics.get("anon", 0)))
    return max(free - _PROCESS_BYTES, free // 2)


def cpu_cap() -> int | None:
    """The cap on this process's allocator in bytes, if it computes on a CPU and has one."""
    mebibytes = os.environ.get(allocator.CAP_VARIABLE, "")
    capped = os.environ.get(allocator.METER_VARIABLE, "").lower() in ("true", "1") and mebibytes.isdecimal()
    return int(mebibytes) * 2**20 if capped and not devices.has_gpu() else None


def claim_cpu_cap() -> None:
    """Make a capped CPU serve its memory as it does in the search's trials, so that the batch they find trains."""
    if cpu_cap() and allocator.is_metered() and allocator.peak() < 2**20:
        allocator.claim_whole_cap()


def peak_of(work: Callable[[], object]) -> int:
    """The most that the allocator holds during `work`, or 0 if it keeps no statistics."""
    if not allocator.is_metered():
        return 0
    allocator.reset_peak()
    work()
    return allocator.peak()


def peak_resident_bytes() -> int:
    """The most physical memory that this process has held."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if kibibytes := _field("/proc/self/status", "VmHWM"):  # on Linux, getrusage starts from the parent's peak
        return int(kibibytes.split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _field(file: str, name: str) -> str | None:
    match = re.search(rf"^{name}\s*:\s*(.+)", Path(file).read_text(), re.MULTILINE) if Path(file).exists() else None
    return match[1] if match else None
