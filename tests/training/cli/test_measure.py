import json
import subprocess
import sys
from pathlib import Path

import keras
import pytest
from keras import layers
from PIL import Image

from training import cli
from training.recipes.common import runtime
from zoo.memory import devices

MIB = 2**20


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    """Images of any size and one channel, through layers that have state and draw masks."""
    stack = [keras.Input((None, None, 1))]
    for _ in range(4):
        stack += [layers.Dense(16), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.1)]
    model = keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    path = tmp_path_factory.mktemp("model") / "model.keras"
    model.save(path)
    return str(path)


def test_list(capsys):
    assert cli.main(["list", "--json"]) == 0
    names = json.loads(capsys.readouterr().out)
    assert "densenet121" in names["zoo"]
    assert "ResNet50" in names["keras.applications"]
    assert cli.main(["list"]) == 0
    assert "densenet_cifar" in capsys.readouterr().out.splitlines()


@pytest.mark.slow
def test_compare_shows_a_saving_with_equal_gradients_and_plots_budgets(model_file, tmp_path, capsys):
    flags = f"--image-size 32x64 --batch-size 16 --memory 128MiB --json --plot {tmp_path / 'plot.png'}"
    assert cli.main(["compare", model_file, *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["input_shapes"], report["machine"]["device"]) == ([[32, 64, 1]], "CPU")
    rows = {row["policy"]: row for row in report["policies"]}
    assert list(rows)[:4] == ["false", "speed", "true", "memory"]
    assert any(name.startswith("budget") for name in rows)
    assert all(row["gradient_error"] < 1e-4 for row in rows.values())
    plain, least = rows["false"], rows["memory"]
    assert least["peak_bytes"] < 0.75 * plain["peak_bytes"]
    assert least["max_batch_size"] > plain["max_batch_size"]
    assert plain["max_batch_size"] == pytest.approx(16 * 0.94 * 128 * MIB / plain["peak_bytes"], rel=0.2)
    assert Image.open(tmp_path / "plot.png").format == "PNG"


@pytest.mark.slow  # the allocator waits ten seconds before it gives up
def test_a_policy_that_runs_out_of_memory_gets_a_row(start_zoo, tmp_path):
    stack = [layer for _ in range(16) for layer in (layers.Dense(2048, "tanh"), layers.Dense(4))]
    keras.Sequential([keras.Input((4,)), *stack]).save(tmp_path / "model.keras")
    flags = ["--batch-size", 1024, "--memory", "64MiB"]
    process = start_zoo("compare", tmp_path / "model.keras", *flags, TF_CPU_BFC_MEM_LIMIT_IN_MB="100")
    out, err = process.communicate()
    assert process.returncode == 0, err
    rows = {line.split()[0]: line for line in out.splitlines() if line}
    assert "out of memory" in rows["false"]
    assert "MiB" in rows["memory"]


@pytest.mark.slow
def test_max_batch_uses_a_files_optimizer(model_file, capsys):
    flags = "--image-size 64 --memory 1TiB --checkpoint false --no-confirm --json"
    assert cli.main(["max-batch", model_file, *flags.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["optimizer"], report["confirmed"], report["checkpoint"]) == ("SGD", False, False)
    assert report["batch_size"] > 100_000


@pytest.mark.slow
def test_max_batch_fails_when_batch_one_does_not_fit(capsys):
    assert cli.main(["max-batch", "densenet_cifar", "--depth", "10", "--memory", "100KiB"]) == 1
    assert "even at batch 1" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("compare densenet122", "Did you mean densenet121"),
        ("compare FILE", "Give --image-size"),
        ("compare FILE --image-size 8 --memory 12", "not an amount of memory"),
        ("compare FILE --batch-size 0", "--batch-size must be"),
        ("compare FILE --plot plot.doc", ".png"),
        ("compare FILE --plot no/such/plot.png", "no folder"),
        ("max-batch FILE --image-size 8 --memory 1000TiB", "--no-confirm"),
        ("max-batch FILE --image-size 8 --optimizer adom", "adom"),
        ("max-batch FILE --checkpoint no_such_layer", "no_such_layer"),
        ("max-batch FILE --checkpoint 6GiB", "--memory"),
    ],
)
def test_mistakes_end_in_one_message(words, message, model_file, capsys):
    assert cli.main([model_file if word == "FILE" else word for word in words.split()]) == 1
    assert message in capsys.readouterr().err.partition("error: ")[2]


@pytest.mark.parametrize(
    ("words", "xla", "plot"),
    [("", "auto", None), ("--xla --plot", "on", Path("compare.png")), ("--plot a.svg --xla off", "off", Path("a.svg"))],
)
def test_flags_whose_value_is_optional(words, xla, plot):
    command = cli.parse(["compare", "resnet50", *words.split()])
    assert (command.model, command.xla, command.plot) == ("resnet50", xla, plot)


def test_help_does_not_import_tensorflow():
    script = """
import contextlib, sys
from training.cli import main
for command in ("list", "compare", "max-batch"):
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
print({"tensorflow", "keras", "zoo"} & sys.modules.keys())
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--image-size" in printed
    assert printed.endswith("set()\n")


def test_xla_follows_what_keras_can_compile(tmp_path, capsys):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.RandomRotation(0.1), keras.layers.Dense(2)])
    with devices.tracing_for_gpu():
        assert not runtime.uses_xla("auto", model)
        assert runtime.uses_xla("auto", keras.Sequential([keras.Input((3,)), model.layers[-1]]))
    model.save(tmp_path / "model.keras")
    assert cli.main(["compare", str(tmp_path / "model.keras"), "--xla", "on"]) == 1
    assert "(RandomRotation) does not support XLA. Use --xla off." in capsys.readouterr().err
