"""The plans that the manual promises for an H100, and the command for a real GPU."""

import dataclasses
import functools

import keras
import pytest

import zoo
from benchmarks import pages, section, stock
from benchmarks.gpu.subjects import JAX, STOCK, SUBJECTS
from benchmarks.sections import on_jax

pytestmark = pytest.mark.gpu_compiler


@pytest.mark.parametrize(
    ("build", "policy", "batch_size", "mebibytes"),
    [
        (lambda: keras.applications.ResNet50(weights=None), True, 64, 1750),
        (zoo.densenet121, True, 64, 1300),
        (lambda: stock.language_model(2048, 32000), "memory", 1, 260),
    ],
    ids=["ResNet50", "densenet121", "decoder"],
)
def test_the_step_of_fit(build, policy, batch_size, mebibytes):
    model = zoo.checkpoint(build(), policy)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=policy == "memory"))
    report = zoo.profile(model, batch_size, card="H100")
    print(report)
    assert report.peak_bytes <= mebibytes * 2**20


def test_the_section_of_a_real_run_goes_on_where_it_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(on_jax.__file__).rpartition("benchmarks")[0])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "results").mkdir()
    subjects = {"generator": dataclasses.replace(SUBJECTS["generator"], shape=(16, 16, 3))}
    parts = functools.wraps(on_jax.gpu_run)(lambda: on_jax.gpu_run(subjects, (STOCK, JAX, "true")))
    small = dataclasses.replace(section.SECTIONS["gpu-run"], parts=parts)
    assert "Stopped before generator-jax-checkpoint" in small.write(None, resume=False, minutes=0.01)
    assert "On: CPU" in small.write(None, resume=True)
    rows = pages.read("gpu-run")
    assert [row["Exact"][:3] for row in rows[:3]] == ["", "yes", "yes"]
    assert [row["Tool"] for row in rows[3:]] == ["PyTorch", "PyTorch, checkpointed"]
    assert all(float(row["Step, ms"]) > 0 and int(row["Planned, MiB"] or row["Peak, MiB"]) > 40 for row in rows)
