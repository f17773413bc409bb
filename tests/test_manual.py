"""The manual's examples, with small models and data. test_study.py and tests/distributed run their own pages."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import zoo
from tests import pretrained_bert
from tests.manual import PAGES, commands_of, run_commands, run_examples
from tests.networks import mlp, residual
from training import Run, cli


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_every_command_in_the_manual_parses():
    commands = [words for page in PAGES for words in commands_of(page) if "--resume" not in words]
    assert len(commands) > 20
    for words in commands:
        cli.parse(words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["bert", "checkpointing", "cyclegan", "guide", "language-models", "migrating", "models", "streaming"]
)
def test_the_manuals_examples_run(name):
    run_examples(f"docs/{name}.md")


@pytest.mark.slow
def test_the_examples_of_measuring_run(capsys):
    model = zoo.densenet_cifar(10, checkpoint=True)
    run_examples("docs/measuring.md", {"12GiB": "200MiB"}, zoo=zoo, model=model, x=np.random.rand(2, 32, 32, 3))
    assert "confirmed by running it" in capsys.readouterr().out


@pytest.mark.slow
def test_the_examples_of_training_run(tiny, write_classes):
    write_classes(Path("photos"), {"red": 1})
    shrunk = {"depth=40, epochs=30": f"depth=10, epochs=1, data={tiny['data']!r}"}
    images = np.zeros((2, 32, 32, 3), np.uint8)
    names = run_examples("docs/training.md", shrunk, tf=tf, images=images, levels=images.astype("float32"))
    assert names["result"]["probabilities"].shape == (2, 10)


@pytest.mark.slow
def test_the_commands_of_training_run(tiny, write_classes, capsys):
    write_classes(Path("photos"), {"red": 2})
    run_commands("docs/training.md", {"--depth 40 --epochs 30": f"--depth 10 --epochs 1 --data {tiny['data']}"})
    assert "1.png,class" in capsys.readouterr().out
    assert Path("runs/bc40/saved_model/saved_model.pb").exists()


@pytest.mark.slow
def test_the_commands_of_images_run(write_classes):
    cells = write_classes(Path("cells"), {"red": 5, "green": 5}, sizes=[(30, 40)])
    rows = [f"{path},{path.parent.name}" for path in cells.glob("*/*.png")]
    Path("slides.csv").write_text("\n".join(["path,label", *rows]))
    small = "--model densenet_cifar --depth 10 --epochs 1"
    shrunk = {"--weights timm/resnet50.a1_in1k": small, "3000x4000 --tile 768": "30x40 --tile 16"}
    run_commands("docs/images.md", shrunk | {"--out runs/cells": "--out runs/cells --image-size 16"})
    runs = [Run(folder) for folder in Path("runs").iterdir()]
    assert {run.config().settings.tile: len(run.metrics()) for run in runs} == {None: 1, 16: 1}


@pytest.mark.slow
def test_the_commands_of_text_run(capsys):
    Path("SST-2").mkdir()
    Path("SST-2/train.tsv").write_text("sentence\tlabel\ngood film\t1\nbad film\t0\n")
    Path("SST-2/dev.tsv").write_text("sentence\tlabel\ngood\t1\nbad\t0\n")
    Path("SST-2/test.tsv").write_text("index\tsentence\n0\ta cafe\n")
    run_commands("docs/text.md", {"--model bert_tiny": f"--weights {pretrained_bert.write(Path('bert'))}"})
    *_, sentence, row = capsys.readouterr().out.splitlines()
    assert "A lovely film." in sentence and "a cafe" in row


@pytest.mark.slow
def test_the_commands_of_cyclegan_run(write_classes):
    shutil.copytree(write_classes(Path("horse2zebra"), {"trainA": 2, "trainB": 2}) / "trainA", "photos")
    run_commands("docs/cyclegan.md", {"--crop-size 1024": "--crop-size 24 --filters 4 --depth 1 --epochs 1"})
    assert sorted(path.stem for path in Path("zebras").iterdir()) == ["0", "1"]


@pytest.mark.slow
def test_the_commands_of_measuring_run(capsys):
    mlp(2).save("my_model.keras")
    residual(2).save("stock.keras")
    shrunk = {"densenet121 --image-size 32": "densenet_cifar --depth 10 --image-size 8", "ResNet50": "stock.keras"}
    run_commands("docs/measuring.md", shrunk | {"--length 512": "--length 16", "12GiB": "1GiB --no-confirm"})
    assert "mlp trains at batch" in capsys.readouterr().out
    assert Path("compare.png").exists()


@pytest.mark.slow
def test_the_commands_of_the_tables_run():
    run_commands("docs/tables.md", {"12GiB": "200MiB --only densenet-bc100:false --precision float32 --confirm none"})
    assert "| DenseNet-BC-100, 32×32 |" in Path("my-results/tables-200MiB-cpu.md").read_text(encoding="utf-8")
