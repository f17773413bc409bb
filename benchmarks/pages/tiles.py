"""`zoo.stream` through live norms and decoders, against the same policy without tiles."""

import functools
from collections.abc import Iterator

import keras

import zoo
from benchmarks.gpu import export, plans
from benchmarks.gpu.subjects import SUBJECTS
from benchmarks.page import VERSIONS, Part, Row, mib, page
from zoo.memory.trace import trace_step

# For each network: its input, its tile, and the side at which a CPU times it.
_CASES = {
    "unet3d": ((128, 128, 128, 1), 32, 64),
    "unet2d": ((1024, 1024, 3), 256, 512),
    "generator": ((2048, 2048, 3), 256, 768),
}


def _model(name: str, shape: tuple[int, ...], tile: int | None) -> keras.Model:
    model = zoo.checkpoint(SUBJECTS[name].ours(shape), "memory")
    return zoo.stream(model, tile) if tile else model


def _joined(parts: list[Row]) -> list[Row]:
    rows: dict[str, Row] = {}
    for part in parts:
        rows.setdefault(part["Network"], {}).update(part)
    return list(rows.values())


@page("tiles", finish=_joined)
def tiles() -> Iterator[Part]:
    """U-Nets and CycleGAN's generator in tiles.

    The networks are those of [the GPU's plans](gpu-plans.md) under `"memory"`, whole and under `zoo.stream`, with their
    norms live. The generator has one image of 2048×2048. **The MiB are a compiler's plan for an H100, not a run.**
    "Arithmetic" and "Written" are that plan's work in tiles against its work without.

    The last column is a real step on this CPU in graph mode, in tiles against whole. It is taken at a smaller side,
    with the same tile, and includes optimising the graph.
    """

    def planned(name: str) -> list[Row]:
        (shape, tile, _), subject = _CASES[name], SUBJECTS[name]
        builds = (functools.partial(_model, name, shape, each) for each in (None, tile))
        found = [plans.of_step(export.exported(b, subject.batch_size, input_shape=shape), ["H100"]) for b in builds]
        whole, tiled = (each["plans"]["H100"] for each in found)
        row = {"Network": subject.title, "Tile": tile, "Whole, MiB": mib(whole["bytes"])}
        row["In tiles, MiB"] = mib(tiled["bytes"])
        for column, key in (("Arithmetic", "multiplications"), ("Written", "bytes_written")):
            row[column] = f"{tiled[key] / whole[key]:.2f}×"
        return [{**row, VERSIONS: f"the GPU compiler of JAX {found[0]['jax']}"}]

    def timed(name: str) -> list[Row]:
        (full, tile, side), subject = _CASES[name], SUBJECTS[name]
        shape = (*[side] * (len(full) - 1), full[-1])
        steps = (trace_step(_model(name, shape, each), subject.batch_size) for each in (None, tile))
        whole, tiled = (step.measure(steps=1, cold=True).step_seconds for step in steps)
        return [{"Network": subject.title, "Time on a CPU": f"{tiled / whole:.2f}× at side {side}"}]

    yield from ((name, functools.partial(planned, name)) for name in _CASES)
    yield from ((f"{name}-time", functools.partial(timed, name)) for name in _CASES)


@page("cyclegan-3072")
def cyclegan() -> Iterator[Part]:
    """A full CycleGAN step at 3072×3072, batch 1, in tiles.

    The step of [the smaller size](cyclegan.md) with Adam, under `zoo.stream(zoo.checkpoint(gan, "memory"), tile=256)`.
    **The figure is a compiler's plan, not a run.** All passes are compiled as one program.
    """

    def planned() -> list[Row]:
        step = export.exported(
            lambda: zoo.stream(zoo.cyclegan(input_shape=(3072, 3072, 3), checkpoint="memory"), 256), 1
        )
        found = plans.of_step(step, ["H100"])
        return [
            {"H100, MiB": mib(found["plans"]["H100"]["bytes"]), VERSIONS: f"the GPU compiler of JAX {found['jax']}"}
        ]

    yield "plan", planned
