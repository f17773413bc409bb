"""The manual's examples, with small models and data, and a check that no example is left out."""

import ast
import functools
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import pretrained_bert
from tests.manual import MANUAL, PAGES, ROOT, blocks_in, run_commands, run_examples
from tests.networks import mlp, residual
from training import Run, cli

RUNNERS = {"python": "run_examples", "py": "run_hub_examples", "sh": "run_commands"}
# For each shell line that is no command of `zoo`: the test or the script that runs it, and the code that does so there.
OTHER_LINES = {
    'pip install "git+URL"': ("test_it_installs_and_runs_outside_the_checkout", "notebooks/gpu.ipynb"),
    "make demo": ("test_the_demo_runs", "'make', '--dry-run', 'demo'"),
    "make install": (".ci/run", '"${newest[@]}" install'),
    "make test": (".ci/run", '"${newest[@]}" lint test'),
    "make jax": (".ci/run", '"${newest[@]}" jax'),
    "make horovod": (".ci/run", '"${newest[@]}" jax horovod'),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@functools.cache
def code_of_tests():
    """For each test that is not skipped: its name, and its code with the fixtures and constants that it names."""
    found = []
    for path in ROOT.glob("tests/**/test_*.py"):
        if "tests.manual" not in (text := path.read_text(encoding="utf-8")):
            continue
        nodes = ast.parse(text).body
        defined = {node.name: ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef)}
        defined |= {ast.unparse(node.targets[0]): ast.unparse(node) for node in nodes if isinstance(node, ast.Assign)}
        for name, code in defined.items():
            if name.startswith("test_") and not re.search(r"mark\.(skip|xfail)", code + defined.get("pytestmark", "")):
                used = {*re.findall(r"\w+", code)} & defined.keys() - {"OTHER_LINES"}
                found.append((name, "\n".join(defined[each] for each in used)))
    return found


def is_run(page, fence, for_a_card=False):
    """A test may also take the page's examples, to run them in another process."""
    call = rf"{RUNNERS[fence]}\(.{re.escape(page)}.[,)]|examples_of\(.{re.escape(page)}., .{fence}.[,)]"
    return any(re.search(call, code) and ("for_a_card=True" in code) == for_a_card for _, code in code_of_tests())


def is_line_run(page, line):
    if line.startswith("zoo "):
        return is_run(page, "sh", "--card" in line) and not re.search(r"[|&;<>$]", line)  # `run_commands` is no shell
    if line not in OTHER_LINES:
        return False
    runner, proof = OTHER_LINES[line]
    if runner.startswith("test_"):
        return any(name == runner and proof in code for name, code in code_of_tests())
    return proof in (ROOT / runner).read_text(encoding="utf-8")


def left_out(page, text):
    """The examples in `text` that nothing runs and that give no reason. A block of plain `text` is no example."""
    for block in blocks_in(text):
        if block.why_not_run or block.fence == "text":
            continue
        if block.fence == "sh":
            yield from (line for line in block.lines if not is_line_run(page, line))
        elif block.fence not in RUNNERS or not is_run(page, block.fence):
            yield block.code


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_every_example_is_run_or_says_why_not(page):
    text = page.read_text(encoding="utf-8")
    assert 2 * len(blocks_in(text)) == len(re.findall("```+|~~~+", text))
    assert [*left_out(page.relative_to(ROOT).as_posix(), text)] == []


@pytest.mark.parametrize(
    ("page", "fence", "code"),
    [
        ("docs/new.md", "python", "print(1)"),
        ("docs/guide.md", "py", "print(1)"),
        ("docs/guide.md", "sh", "zoo list"),
        ("docs/study.md", "sh", "make coffee"),
        ("docs/study.md", "sh", "zoo tables --card T4"),
        ("docs/study.md", "sh", "zoo list | wc"),
        ("docs/study.md", "bash", "zoo list"),
        ("docs/study.md", "", "zoo list"),
    ],
)
def test_an_example_that_nothing_runs_is_noticed(page, fence, code):
    block = f"```{fence}\n{code}\n```\n"
    assert [each.strip() for each in left_out(page, block)] == [code]
    assert not [*left_out(page, f"<!-- not run: needs a GPU -->\n{block}")]


def test_every_command_in_the_manual_parses():
    """That includes those which cannot run here."""
    blocks = (block for page in PAGES for block in blocks_in(page.read_text(encoding="utf-8")) if block.fence == "sh")
    found = (re.search(r"(?:^|exec |\d )zoo ([^>|']*)", line) for block in blocks for line in block.lines)
    commands = [shlex.split(match[1]) for match in found if match and "--resume" not in match[1]]
    assert len(commands) > 20
    for words in commands:
        cli.parse(words)


@pytest.mark.slow
def test_the_demo_runs(capsys):
    recipe = subprocess.check_output(["make", "--dry-run", "demo"], cwd=ROOT, text=True)
    [command] = re.findall(r"(?m)/zoo (.*)$", recipe)
    assert cli.main([*shlex.split(command), "--length", "16"]) == 0
    assert "memory" in capsys.readouterr().out


@pytest.mark.slow
def test_the_examples_of_the_guide_run():
    run_examples("docs/guide.md")


@pytest.mark.slow
def test_the_examples_of_checkpointing_run(capsys):
    run_examples("docs/checkpointing.md")
    printed = capsys.readouterr().out
    assert "equals the plain pass" in printed and "through time" in printed


@pytest.mark.slow
@pytest.mark.filterwarnings("error::zoo.KeptLayerWarning")
def test_the_examples_of_language_models_run():
    names = run_examples("docs/language-models.md", {"size=(4, 2, 257)": "size=(2, 2, 257)"})
    assert "logits in tiles" in str(names["model"].plan) and "logits in tiles" in str(names["dpo"].plan)
    first, second = names["history"].history["loss"]
    assert second < first == pytest.approx(0.69, abs=0.02)


@pytest.mark.slow
def test_the_examples_of_models_run():
    run_examples("docs/models.md")


@pytest.mark.slow
def test_the_examples_of_streaming_run(capsys):
    assert run_examples("docs/streaming.md")["model"].plan.has_runs
    assert "equals the plain pass" in capsys.readouterr().out


@pytest.mark.slow
def test_the_commands_and_the_example_of_training_run(tiny, write_classes):
    write_classes(Path("photos"), {"red": 2})
    run_commands("docs/training.md", {"--depth 40 --epochs 30": f"--depth 10 --epochs 1 --data {tiny['data']}"})
    assert "1.png,class" in Path("predictions.csv").read_text(encoding="utf-8-sig")
    assert run_examples("docs/training.md")["result"]["probabilities"].shape == (2, 10)


@pytest.mark.slow
def test_the_commands_of_the_recipes_run(write_classes, capsys):
    cells = write_classes(Path("cells"), {"red": 5, "green": 5}, sizes=[(30, 40)])
    rows = [f"{path},{path.parent.name}" for path in cells.glob("*/*.png")]
    Path("slides.csv").write_text("\n".join(["path,label", *rows]))
    Path("SST-2").mkdir()
    Path("SST-2/train.tsv").write_text("sentence\tlabel\ngood film\t1\nbad film\t0\n")
    Path("SST-2/dev.tsv").write_text("sentence\tlabel\ngood\t1\nbad\t0\n")
    Path("SST-2/test.tsv").write_text("index\tsentence\n0\ta cafe\n")
    shutil.copytree(write_classes(Path("horse2zebra"), {"trainA": 2, "trainB": 2}) / "trainA", "photos")
    shrunk = {
        "--weights timm/resnet50.a1_in1k": "--model densenet_cifar --depth 10 --epochs 1",
        "--out runs/cells": "--out runs/cells --image-size 16",
        "3000x4000 --tile 768": "30x40 --tile 16",
        "--model bert_tiny": f"--weights {pretrained_bert.write(Path('bert'))}",
        "--crop-size 1024": "--crop-size 24 --filters 4 --depth 1 --epochs 1",
    }
    run_commands("docs/recipes.md", shrunk)
    runs = [Run("runs/cells"), Run("runs/images")]
    assert {run.config().settings.tile: len(run.metrics()) for run in runs} == {None: 1, 16: 1}
    printed = capsys.readouterr().out
    assert "A lovely film." in printed and "a cafe" in printed
    assert sorted(path.stem for path in Path("zebras").iterdir()) == ["0", "1"]


@pytest.mark.slow
def test_the_commands_of_measuring_run(capsys):
    mlp(2).save("my_model.keras")
    residual(2).save("stock.keras")
    run_commands("docs/measuring.md", {"ResNet50": "stock.keras", "12GiB": "1GiB --no-confirm"})
    assert "mlp trains at batch" in capsys.readouterr().out
    assert Path("compare.png").exists()


@pytest.mark.slow
def test_the_commands_of_the_tables_run():
    run_commands("docs/tables.md", {"12GiB": "200MiB --only densenet-bc100:false --precision float32 --confirm none"})
    assert "| DenseNet-BC-100, 32×32 |" in Path("my-results/tables-200MiB-cpu.md").read_text(encoding="utf-8")
