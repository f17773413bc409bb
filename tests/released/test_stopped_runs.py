"""Runs that the released commits stopped, in run format 1, go on to the results that those commits reached."""

import csv
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image

import training
import zoo
from tests.released import cases
from training import Run, UserError, migration

TOLERANCE = 2e-4
VALIDATED = {"images", "text", "study", "reviews"}  # format 1 called their validation scores test_loss and so on
INPUTS = {"images": "data/cat/0.png", "study": "data/0.tif", "cyclegan": "data/testA/0.png", "cifar10": "photo.png"}

reads_models = pytest.mark.skipif(not cases.KERAS_READS_CONFIGS, reason="the stored model needs a later Keras")


@pytest.fixture(params=cases.RECIPES)
def name(request, tmp_path, monkeypatch):
    """Works in a copy of the run's folder, to which the paths in its config.json are relative."""
    monkeypatch.chdir(shutil.copytree(cases.STOPPED_RUNS / request.param, tmp_path / "copy"))
    return request.param


def only(*names):
    return pytest.mark.parametrize("name", names, indirect=True)


def recorded(part, renamed=False):
    return json.loads(Path("result.json").read_text().replace('"test_', '"val_' if renamed else '"test_'))[part]


def assert_rows(actual, expected):
    assert len(actual) == len(expected)
    for row, wanted in zip(actual, expected, strict=True):
        close = {name: pytest.approx(value, rel=TOLERANCE) for name, value in wanted.items() if type(value) is float}
        assert row | {"seconds": 0} == wanted | close | {"seconds": 0}


def assert_recorded_score(name):
    report, expected = training.evaluate("run"), recorded("stopped", renamed=name in ("images", "text"))
    for row, wanted in [*zip(report.pop("classes", []), expected.pop("classes", []), strict=True), (report, expected)]:
        assert_rows([{key: row[key] for key in wanted}], [wanted])  # keys may be added


def contents(folder="run"):
    """Of the run's own files. A snapshot's archive has the time at which it was written."""
    files = (path for path in Path(folder).iterdir() if path.is_file() and path.name not in (".lock", "confusion.png"))
    return {
        path.name: {key: value.tobytes() for key, value in np.load(path).items()}
        if path.suffix == ".npz"
        else path.read_bytes()
        for path in files
    }


def test_a_run_resumes_to_the_recorded_result(name):
    run = Run("run")
    assert len(run.steps()) < len(recorded("steps"))
    training.train(cases.RECIPES[name], out=run.folder, resume=True, max_steps=99)
    assert_rows(run.steps(), recorded("steps"))
    assert_rows(run.metrics(), recorded("metrics", renamed=name in VALIDATED))
    assert run.config().format == 2
    model = None if cases.KERAS_READS_CONFIGS else "last"  # the best may still be the stored one
    assert training.evaluate("run", model=model)["split"] == ("validation" if name in ("images", "text") else "test")


def test_a_run_evaluates_predicts_and_exports_and_stays_as_it_is(name):
    if not cases.KERAS_READS_CONFIGS:
        if name != "cyclegan":  # whose layers have none of the newer options
            with pytest.raises(UserError, match="`zoo train --resume` writes it again"):
                training.evaluate("run", model="last")
        training.train(cases.RECIPES[name], out="run", resume=True)  # it is at its --max-steps, and takes no other
        shutil.copy("run/model.keras", "run/best.keras")  # of which the snapshot has no copy
        Path("run/best.json").write_text("null")
    else:
        assert_recorded_score(name)
    before = contents()
    Image.open(cases.STOPPED_RUNS / "images/data/cat/0.png").save("photo.png")
    [row] = training.predict("run", given := INPUTS.get(name, "a good film"))
    served = tf.saved_model.load(training.export("run", out="served"))
    if name == "cyclegan":
        translation = served.serve(np.asarray(Image.open(given))[None])["translations"][0]
        np.testing.assert_allclose(translation, Image.open(row["translation"]), atol=1)
    else:
        if name == "study":
            result = served.serve_levels(np.float32(tifffile.imread(given).transpose(1, 2, 0)[None]))
        elif name in INPUTS:
            result = served.serve(np.asarray(Image.open(given))[None])
        else:
            result = served.serve(**zoo.tokenizer("served/assets.extra")([given]))
        assert result["probabilities"].numpy().max() == pytest.approx(row["probability"], rel=1e-4)
    assert contents() == before


@only("study", "reviews", "images")
def test_the_migration_writes_down_the_settings_and_drops_the_users_text(name):
    migration.migrate(run := Run("run"), {})
    settings = run.config().settings
    expected = {
        "study": ("patient", "all", "image"),
        "reviews": ("none", None, None),
        "images": ("none", "rgb", "image"),
    }
    assert (settings.group_column, vars(settings).get("channels"), vars(settings).get("levels")) == expected[name]
    for file, content in contents().items():
        if file.endswith((".csv", "best.json")):
            assert not any(word in content for word in (b"test_loss", b"unknown", b",P1,"))
    if cases.KERAS_READS_CONFIGS:
        assert_recorded_score(name)


KILLED_AT = """
import os, shutil, signal, sys
from training import Run, migration

def dying(function):
    def call(*arguments, **options):
        global left
        if not (left := left - 1):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)
    return call

for left in range(1, 99):
    folder = shutil.copytree("run", f"killed{left:02}")
    if not (child := os.fork()):
        os.replace, os.rmdir, os.fsync = map(dying, (os.replace, os.rmdir, os.fsync))
        migration.migrate(Run(folder), {})
        os._exit(0)
    if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
        break
"""


@only("reviews", "images")
def test_a_migration_that_is_killed_at_any_point_loses_nothing(name):
    subprocess.run(
        [sys.executable, "-c", KILLED_AT], check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    )
    *killed, whole = sorted(Path().glob("killed*"))
    assert len(killed) > 15 and Run(whole).config().format == 2
    for number, run in enumerate(map(Run, killed)):
        if number % 2 and run.config().format == 1:  # as `evaluate` opens it
            assert migration.view(run, {}) == Run(whole).config()
        if run.config().format == 1:
            migration.migrate(run, {})
        assert contents(run.folder) == contents(whole)


@only("images", "study")
def test_changed_data_is_neither_resumed_nor_scored(name):
    before = contents()
    Image.new("RGB", (9, 9)).save("data/cat/0.png" if name == "images" else "data/16.tif")
    with pytest.raises(UserError, match=r"not the (data|examples) that the run was started on"):
        training.train("images", out="run", resume=True)
    with pytest.raises(UserError, match=r"cannot be told from others|16\.tif is missing or has changed"):
        training.evaluate("run", split="validation")
    assert contents() == before


@only("text")
@reads_models
def test_other_data_is_scored_without_what_was_trained_on(name):
    Path("other.csv").write_text("text,label\nunseen,up\nbad bad,down\n")
    report = training.evaluate("run", data="other.csv")
    assert (report["split"], report["examples"]) == ("all", 1)


def list_as_windows_1252():
    """Rewrite the lists of `reviews` as its commit would have written them for a table that is not UTF-8."""
    with Path("data.csv").open(encoding="cp1252", newline="") as file:
        cells = {f"data.csv, line {line}": row for line, row in enumerate(csv.reader(file), 1)}
    for path in (Path("run/held_out.csv"), Path("run/trained_on.csv")):
        rows = list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))
        for row in rows:
            text, row["label"] = cells[row["source"]]
            row["sha256"] = hashlib.sha256(ascii((text,)).encode()).hexdigest()
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])


@only("reviews")
def test_a_table_that_was_garbled_resumes_on_the_right_reading(name, capsys):
    table = Path("data.csv")
    table.write_bytes(
        table.read_text(encoding="utf-8").replace("Café", "łąka").replace(",up", ",żywy").encode("cp1250")
    )
    list_as_windows_1252()
    Path("run/config.json").write_text(Path("run/config.json").read_text().replace('"up"', r'"\u00bfywy"'))
    split = [(Path(row.source).name, row.split) for row in Run("run").config().examples]

    migration.migrate(unchanged := Run(shutil.copytree("run", "unchanged")), {})
    assert unchanged.config().settings.encoding == "windows-1252"
    assert "read its table as windows-1252. If that is wrong, give --encoding" in capsys.readouterr().err

    for run in (Run("run"), unchanged):  # the advice may also be taken after the migration
        training.train("text", out=run.folder, resume=True, encoding="windows-1250", max_steps=6)
        assert "were misread. The run goes on with the right reading" in capsys.readouterr().err
        assert run.config().resolved["class_names"] == ["down", "żywy"]
        assert [(Path(row.source).name, row.split) for row in run.config().examples] == split
    assert unchanged.steps() == Run("run").steps()


@only("reviews")
@reads_models
def test_its_own_table_is_predicted_in_the_encoding_that_it_had(name):
    Path("data.csv").write_bytes(Path("data.csv").read_text(encoding="utf-8").encode("cp1252"))
    rows = training.predict("run", "data.csv")
    assert any("Café" in row["text"] for row in rows)
    assert [row["run_split"] for row in rows].count("train") == 12 and all(row["run_split"] for row in rows)


@only("reviews")
def test_a_held_out_example_that_was_trained_on_is_no_longer_scored(name, capsys):
    lines = Path("data.csv").read_text(encoding="utf-8").splitlines()
    lines[8] = f"{lines[1].split(',')[0]},up"  # the ninth line is for validation, and the second for training
    Path("data.csv").write_bytes("\n".join(lines).encode("cp1252"))
    list_as_windows_1252()
    migration.migrate(run := Run("run"), {})
    assert "1 held-out examples were trained on" in capsys.readouterr().err
    assert [row.split for row in run.config().examples] == ["train"] * 12 + ["validation"] * 3 + ["test"] * 4


@only("images")
def test_a_split_that_the_run_did_not_know_for_one_is_not_taken_up(name):
    """Commit 88ce33f took CLASS/train and CLASS/test for one set of the class's images."""
    expected = [(row.key, row.split) for row in migration.view(Run("run"), {}).examples]
    for path in list(Path("data").glob("*/*.png")):
        (folder := path.parent / ("test" if path.stem < "2" else "train")).mkdir(exist_ok=True)
        path.rename(folder / path.name)
    migration.migrate(run := Run("run"), {})
    assert [(row.key, row.split) for row in run.config().examples] == expected


@only("study")
def test_a_tiff_that_was_misread_is_named(name, capsys):
    old = hashlib.sha256(Path("data/0.tif").read_bytes()).hexdigest()
    Image.new("RGBA", (16, 12)).save("data/0.tif", tiffinfo={274: 6})
    lists = Path("run/trained_on.csv")
    lists.write_bytes(
        lists.read_bytes().replace(old.encode(), hashlib.sha256(Path("data/0.tif").read_bytes()).hexdigest().encode())
    )
    migration.migrate(Run("run"), {})
    assert "1 TIFFs may have been misread" in capsys.readouterr().err
