"""`zoo train text` from end to end."""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest

import training
import zoo
from tests import pretrained_bert
from tests.manual import run_examples
from training import Run, UserError, cli
from training.data.text import buckets


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    rows = [
        f"{word} {'film ' * count},{label}" for word, label in (("good", "=up"), ("bad", "down")) for count in range(10)
    ]
    (folder / "data.csv").write_text("\n".join(["text,label", *rows]))
    steps = {"batch_size": 6, "epochs": 12, "learning_rate": 0.05, "validation": 0.2}
    return {"data": folder / "data.csv", "weights": pretrained_bert.write(folder / "bert"), **steps}


@pytest.fixture(scope="module")
def run(given, tmp_path_factory):
    """Its pretrained folder is gone, so that all else must work from the run's own."""
    run, weights = Run(tmp_path_factory.mktemp("run")), tmp_path_factory.mktemp("borrowed") / "bert"
    training.train("text", out=run.folder, **given | {"weights": shutil.copytree(given["weights"], weights)})
    shutil.rmtree(weights)
    return run


def test_it_learns_and_evaluates(run):
    report = training.evaluate(run.folder, model="last")
    assert (report["val_accuracy"], report["examples"]) == (1, 4)
    assert report["val_loss"] == pytest.approx(run.metrics()[-1]["val_loss"], rel=1e-4)


def test_the_run_folder_has_none_of_the_text(run):
    for path in run.folder.iterdir():
        assert path.name == "tokenizer.json" or b"film" not in path.read_bytes()


def test_another_file_is_not_read_in_the_runs_encoding(given, tmp_path):
    (table := tmp_path / "t.csv").write_bytes(given["data"].read_text().replace("down", "zły").encode("cp1250"))
    training.train("text", out=tmp_path / "run", **given | {"data": table, "encoding": "cp1250", "max_steps": 1})
    assert [row["class"] for row in training.evaluate(tmp_path / "run")["classes"]] == ["=up", "zły"]
    assert training.predict(tmp_path / "run", table)[-1]["input_label"] == "zły"
    (other := tmp_path / "other.csv").write_text("text\nzły\n", encoding="utf-8")
    assert training.predict(tmp_path / "run", other)[0]["text"] == "zły"
    other.write_text("text\nкот\n", encoding="cp1251")
    assert training.predict(tmp_path / "run", other, encoding="windows-1251")[0]["text"] == "кот"


def test_a_resumed_run_equals_an_uninterrupted_one(given, run, tmp_path):
    training.train("text", out=tmp_path, max_steps=4, **given)
    training.train("text", out=tmp_path, resume=True, max_steps=9)
    assert Run(tmp_path).steps() == run.steps()[:9]


def test_predict_takes_sentences_lines_and_tables(run, tmp_path, capsys):
    (tmp_path / "lines.txt").write_text("bad film\n\ngood\n", encoding="utf-16")
    (tmp_path / "table.tsv").write_text("index\tsentence\n0\t\n7\tbad\n")
    long = "=good" + " film" * 999
    assert cli.main(["predict", str(run.folder), long, *map(str, sorted(tmp_path.iterdir()))]) == 0
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert [row["text"] for row in rows] == [f"'{long}", "bad film", "", "good", "", "bad"]
    assert [row["label"] for row in rows[1:]] == ["down", "", "'=up", "", "down"]
    assert [bool(row["run_split"]) for row in rows[:2]] == [False, True]
    assert [row["index"] for row in rows] == ["", "", "", "", "0", "7"]
    assert float(rows[-1]["probability_down"]) + float(rows[-1]["probability_=up"]) == pytest.approx(1)
    with pytest.raises(UserError, match=r"missing\.csv is not a file"):
        training.predict(run.folder, "missing.csv")
    with pytest.raises(UserError, match="classifies single sentences"):
        training.predict(run.folder, "good\tbad")


def test_export_has_the_tokenizer_beside_it(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    training.export(run.folder, out="saved_model")
    served = run_examples("docs/recipes.md", {"A lovely film.": "good film"})["result"]
    (expected,) = training.predict(run.folder, "good film")
    assert served["label"].numpy().tolist() == [b"=up"]
    assert served["probabilities"].numpy().max() == pytest.approx(expected["probability"], rel=1e-4)


def test_buckets_hold_every_example_in_a_few_lengths(given):
    tokenizer = zoo.tokenizer(given["weights"])
    encodings = tokenizer.encode(["a " * count for count in range(50)])
    lengths = buckets.lengths_for(max(map(len, encodings)), tokenizer.max_length)
    assert lengths == [16, 24, 40]
    batches = buckets.Buckets(tokenizer, encodings, range(50), lengths, 4)
    assert sorted(np.concatenate([labels for _, labels in batches.in_order()])) == list(range(50))
    epoch = list(itertools.islice(batches.from_step(0, 0), batches.sampler.batch_count))
    assert set(np.concatenate([labels for _, labels in epoch])) == set(range(50))
    assert {inputs["token_ids"].shape for inputs, _ in epoch} == {(4, length) for length in lengths}
    for inputs, labels in epoch:
        assert inputs["padding_mask"].sum(axis=1).tolist() == np.minimum(labels + 2, 40).tolist()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "resnet50"}, "--model must be one of"),
        ({"length": 99}, "from 3 to 40"),
        ({"data": None}, "Give --data"),
    ],
)
def test_bad_settings_are_explained(changes, message, given, tmp_path):
    with pytest.raises(UserError, match=message):
        training.train("text", out=tmp_path, **given | changes)


@pytest.mark.slow
def test_max_batch_takes_a_length(capsys):
    def largest(length):
        words = ["max-batch", "bert_tiny", f"--length={length}", "--memory=256MiB", "--checkpoint=false"]
        assert cli.main([*words, "--no-confirm", "--json"]) == 0
        return json.loads(capsys.readouterr().out)["batch_size"]

    assert largest(64) > 4 * largest(600) > 0


@pytest.mark.slow
def test_pairs_train_in_tiles_under_xla_in_bfloat16(given, tmp_path):
    rows = [f"a\t{word}{' film' * count}\t{word}" for word in ("good", "bad") for count in range(10)]
    (tmp_path / "pairs.tsv").write_text("\n".join(["sentence1\tsentence2\tlabel", *rows]))
    changes = {"data": tmp_path / "pairs.tsv", "checkpoint": "memory", "xla": "on", "precision": "bfloat16"}
    training.train("text", out=tmp_path / "run", **given | changes | {"learning_rate": 0.02, "epochs": 30})
    assert [row["label"] for row in training.predict(tmp_path / "run", "a\tgood film", "a\tbad")] == ["good", "bad"]


def test_class_weights_scale_the_loss(given, run, tmp_path):
    training.train("text", out=tmp_path, max_steps=1, class_weights={"=up": 3, "down": 3}, **given)
    assert Run(tmp_path).steps()[0]["loss"] == pytest.approx(3 * run.steps()[0]["loss"], rel=1e-5)
