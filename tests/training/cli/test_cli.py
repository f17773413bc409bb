import json
import subprocess
import sys
from pathlib import Path

import pytest

from training import cli, output
from training.settings import Cifar10


def test_the_older_spellings():
    words = "train cifar10 --batch_size 6000 --efficient False --fp16 True --data_dir D --model_dir=M --train_epochs 7"
    command = cli.parse(words.split())
    assert command.settings == Cifar10(batch_size=6000, checkpoint=False, precision="float16", data="D", epochs=7)
    assert (command.settings.model, command.out) == ("densenet121", Path("M"))
    assert cli.parse(["train", "cifar10", "--fp16", "False"]).settings == Cifar10(checkpoint=True, precision="float32")


@pytest.mark.parametrize(
    ("text", "policy"),
    [("True", True), ("false", False), ("memory", "memory"), ("6GiB", "6GiB"), ("pool2, 1x1", ["pool2", "1x1"])],
)
def test_checkpoint_policies(text, policy):
    assert cli.parse(["train", "cifar100", "--checkpoint", text]).settings.checkpoint == policy


@pytest.mark.parametrize(
    ("words", "message"),
    [("--checkpoint memroy", "memory?"), ("--batch-size lots", "whole number"), ("--epoch 3", "--epochs")],
)
def test_usage_errors(words, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["train", "cifar10", *words.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--epochs 0", "--epochs must be greater than 0, not 0."),
        ("--batch-size 0", "--batch-size must be greater than 0 or 'max', not 0."),
        ("--learning-rate nan", "--learning-rate must be"),
        ("--seed -1", "--seed must be"),
        ("--fp16 maybe", "--fp16 takes True or False"),
        ("--model densenet122", "densenet122"),
        ("--depth 11", "depth"),
        ("--checkpoint no_such_layer", "no_such_layer"),
        ("--checkpoint 6G", "a number and a unit"),
        ("--checkpoint 1GiB --batch-size max", "cannot go with --batch-size max"),
        ("--resume", "is not a run"),
    ],
)
def test_bad_values_end_in_one_message(words, message, tiny_command, tmp_path, capsys):
    assert cli.main([*tiny_command, "--out", str(tmp_path), *words.split()]) == 1
    assert message in capsys.readouterr().err.partition("error: ")[2]
    assert not (tmp_path / "config.json").exists()


def test_help_and_usage_errors_do_not_import_tensorflow():
    script = """
import contextlib, sys
from training.cli import main
for words in ("", "--help", "train cifar10 --help", "predict --help", "train cifar10 --epochs 0", "bogus"):
    with contextlib.suppress(SystemExit):
        main(words.split())
print({"tensorflow", "keras", "zoo"} & sys.modules.keys())
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "--batch-size" in printed
    assert printed.endswith("set()\n")


def test_csv_cells_cannot_become_formulas(capsys):
    output.print_csv([{"a": "=1+1", "b": " @x", "c": "-y,z", "d": -0.5, "e": None, "f": "a-b;=2"}])
    assert capsys.readouterr().out == "a,b,c,d,e,f\n'=1+1,' @x,\"'-y,z\",-0.5,,a-b;'=2\n"


def test_json_is_strict(capsys):
    output.print_json({"loss": float("nan"), "path": Path("a")})
    assert json.loads(capsys.readouterr().out) == {"loss": None, "path": "a"}
