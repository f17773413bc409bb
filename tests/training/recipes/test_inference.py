import csv
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
from PIL import Image

import training
from training import UserError, cli


@pytest.fixture(scope="module")
def probabilities(finished, synthetic):
    """Of the test images, from model.keras and config.json as the manual says."""
    resolved = json.loads(finished.config_path.read_text())["resolved"]
    images = (synthetic("cifar10").test.images - np.float32(resolved["mean"])) / np.float32(resolved["std"])
    return keras.ops.softmax(keras.models.load_model(finished.model_path)(images)).numpy()


def test_evaluate_repeats_the_last_epochs_score(finished, probabilities, synthetic, capsys):
    assert cli.main(["evaluate", str(finished.folder), "--json"]) == 0
    report, labels = json.loads(capsys.readouterr().out), synthetic("cifar10").test.labels
    assert report["images"] == 30
    assert report["test_accuracy"] == np.mean(probabilities.argmax(axis=1) == labels)
    assert report["test_loss"] == pytest.approx(-np.log(probabilities[range(30), labels]).mean(), rel=1e-4)
    assert report["test_loss"] == pytest.approx(finished.metrics()[-1]["test_loss"], rel=1e-4)


def test_predict_prints_every_file_and_fails_for_an_unreadable_one(
    finished, probabilities, synthetic, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    first, second = map(Image.fromarray, synthetic("cifar10").test.images[:2])
    first.save("=first.png")
    (tmp_path / "broken.jpg").write_text("not an image")
    second.resize((64, 96), Image.Resampling.NEAREST).save("second.png")

    assert cli.main(["predict", str(finished.folder), "."]) == 1
    printed = capsys.readouterr()
    exact, broken, resized = csv.DictReader(printed.out.splitlines())
    assert (exact["path"], exact["label"], exact["error"]) == ("'=first.png", f"class{probabilities[0].argmax()}", "")
    assert float(exact["probability"]) == pytest.approx(probabilities[0].max(), rel=1e-4)
    assert float(resized["probability"]) == pytest.approx(probabilities[1].max(), rel=0.05)
    assert broken["label"] == ""
    assert "1 of 3 files were not classified. broken.jpg is not a readable image" in printed.err


@pytest.mark.slow
def test_the_export_takes_raw_images_in_a_process_without_zoo(finished, probabilities, synthetic, tmp_path):
    exported = training.export(finished.folder, out=tmp_path / "served" / "1")
    np.save(tmp_path / "images.npy", synthetic("cifar10").test.images)
    script = """
import json, sys
sys.modules["zoo"] = sys.modules["training"] = None
import numpy as np, tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
result = model.signatures["serving_default"](images=np.load(sys.argv[2]))
print(json.dumps([result["probabilities"].numpy().tolist(), [label.decode() for label in result["label"].numpy()]]))
"""
    printed = subprocess.check_output([sys.executable, "-c", script, exported, tmp_path / "images.npy"])
    served, labels = json.loads(printed)
    np.testing.assert_allclose(served, probabilities, atol=1e-5)
    assert labels == [f"class{label}" for label in probabilities.argmax(axis=1)]
    with pytest.raises(UserError, match="already exists"):
        training.export(finished.folder, out=exported)


@pytest.mark.slow
def test_model_keras_loads_after_importing_zoo_alone(finished):
    script = (
        "import sys, keras, zoo; print(keras.models.load_model(sys.argv[1]).output_shape, 'training' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, finished.model_path]) == b"(None, 10) False\n"


def test_a_damaged_or_missing_model(copied):
    copied.model_path.write_bytes(copied.model_path.read_bytes()[:1000])
    with pytest.raises(UserError, match=r"model\.keras cannot be loaded"):
        training.export(copied.folder)
    assert not list(copied.folder.glob("*saved_model")) + list(copied.folder.glob(".partial*"))
    copied.model_path.unlink()
    with pytest.raises(UserError, match=r"has no model\.keras yet"):
        training.evaluate(copied.folder)
