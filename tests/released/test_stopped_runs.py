"""Runs that version 0.1.0 stopped go on to the result that it reached."""

import json
import shutil
from pathlib import Path

import pytest

import training
from tests.released import cases

TOLERANCE = 2e-4


@pytest.fixture(params=cases.RECIPES)
def recipe(request, tmp_path, monkeypatch):
    """Works in a copy of the recipe's folder, to which the paths in its config.json are relative."""
    monkeypatch.chdir(shutil.copytree(cases.STOPPED_RUNS / request.param, tmp_path / "copy"))
    return cases.RECIPES[request.param]


def recorded(part):
    return json.loads(Path("result.json").read_text())[part]


def assert_rows(actual, expected):
    assert len(actual) == len(expected)
    for row, wanted in zip(actual, expected, strict=True):
        close = {name: pytest.approx(value, rel=TOLERANCE) for name, value in wanted.items() if type(value) is float}
        assert row | {"seconds": 0} == wanted | close | {"seconds": 0}


def test_a_run_resumes_to_the_recorded_result(recipe):
    run = training.Run("run")
    assert len(run.steps()) < len(recorded("steps"))
    training.train(recipe, out=run.folder, resume=True, max_steps=99)
    assert_rows(run.steps(), recorded("steps"))
    assert_rows(run.metrics(), recorded("metrics"))
    if (
        recipe == "text" and not run.config().settings.test
    ):  # now that it has its lists, it still scores other data that has no split
        Path("other.csv").write_text(f"text,label\nunseen,{run.config().resolved['class_names'][0]}\n")
        assert training.evaluate("run", data="other.csv")["split"] == "all"


def test_a_runs_model_has_the_recorded_score(recipe):
    if not cases.KERAS_READS_CONFIGS:
        with pytest.raises(training.UserError, match="`zoo train --resume` writes it again"):
            training.evaluate("run")
        training.train(recipe, out="run", resume=True)  # it has reached its --max-steps, and takes no further one
    report, expected = training.evaluate("run"), recorded("stopped")
    for row, wanted in [*zip(report.pop("classes", []), expected.pop("classes", []), strict=True), (report, expected)]:
        assert_rows([{key: row[key] for key in wanted}], [wanted])  # keys may be added


@pytest.mark.parametrize("recipe", ["images"], indirect=True)
@pytest.mark.skipif(not cases.KERAS_READS_CONFIGS, reason="the stored model needs a later Keras")
def test_a_changed_copy_of_its_data_is_not_scored_silently(recipe, capsys):
    Path(shutil.copytree("data", "moved"), "cat/0.png").unlink()
    training.evaluate("run", data="moved")
    assert "images that it was trained on cannot be told from others" in capsys.readouterr().err
