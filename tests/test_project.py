"""The project as users get it: installed outside the checkout, with a manual whose examples run."""

import collections
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import zoo
from benchmarks import readme
from tests.manual import ROOT, run_examples

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("results/*.md"))]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", prose)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_no_folder_of_source_has_more_than_14_files():
    sources = [path for package in ("zoo", "training", "benchmarks") for path in (ROOT / package).rglob("*.py")]
    [(folder, count)] = collections.Counter(path.parent for path in sources).most_common(1)
    assert count <= 14, folder


def test_the_readmes_tables_are_those_of_the_results():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    assert readme.updated(re.sub(r"(?m)(?<=-->\n\n)(\|.*\n)+", "|\n", text)) == text


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["bert", "checkpointing", "cyclegan", "language-models", "migrating", "models", "streaming"]
)
def test_the_manuals_examples_run(name):
    run_examples(f"docs/{name}.md")


@pytest.mark.slow
def test_the_readmes_example_runs(capsys):
    shrunk = {
        "ResNet50(weights=None)": "ResNet50(weights=None, input_shape=(64, 64, 3))",
        "224, 224": "64, 64",
        'Budget("6GiB", batch_size=128)': 'Budget("280MiB", batch_size=128), input_shape=(32, 32, 3)',
    }
    model = run_examples("README.md", shrunk)["model"]
    assert "equals the plain pass" in capsys.readouterr().out
    planned, plain = (
        zoo.profile(each, 128, optimizer="adam", steps=1) for each in (model, zoo.checkpoint(model, False))
    )
    assert planned.peak_bytes <= 280 * 2**20 < plain.peak_bytes


@pytest.mark.slow
def test_the_examples_of_measuring_run(capsys):
    model = zoo.densenet_cifar(10, checkpoint=True)
    run_examples("docs/measuring.md", {"12GiB": "200MiB"}, zoo=zoo, model=model, x=np.random.rand(2, 32, 32, 3))
    assert "confirmed by running it" in capsys.readouterr().out


@pytest.mark.slow
def test_the_examples_of_training_run(tiny, write_classes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(tmp_path / "photos", {"red": 1})
    shrunk = {"depth=40, epochs=30": f"depth=10, epochs=1, data={tiny['data']!r}"}
    images = np.zeros((2, 32, 32, 3), np.uint8)
    names = run_examples("docs/training.md", shrunk, tf=tf, images=images, levels=images.astype("float32"))
    assert names["result"]["probabilities"].shape == (2, 10)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
    def run(*command):
        return subprocess.run(
            list(map(str, command)), cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source archive
        package = next(tmp_path.glob("*.whl"))
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this copy is not a git repository")
    environment = tmp_path / "venv"
    venv.create(environment)
    python = environment / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps", package)
    # The dependencies are borrowed. Python reads no .pth file in a borrowed folder, so the checkout stays out of sight.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert "densenet121" in run(environment / "bin" / "zoo", "list")
    script = """
import numpy, zoo
report = zoo.verify(zoo.densenet_cifar(10, checkpoint=True), numpy.random.rand(2, 32, 32, 3), mode="eager")
print(zoo.__file__, report.ok)
"""
    location, ok = run(python, "-c", script).split()
    assert Path(location).is_relative_to(environment)
    assert ok == "True"
