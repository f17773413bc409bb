"""The project as users get it: installed outside the checkout, with pages that agree with each other."""

import json
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import venv
from fnmatch import fnmatch
from pathlib import Path

import nbformat
import pytest

from benchmarks import readme
from docs import reference
from tests.manual import PAGES, ROOT, examples_of

ALLOWED = (ROOT / ".dockerignore").read_text(encoding="utf-8").split()
EXECUTE = """
import sys, nbclient, nbformat
from jupyter_client.manager import AsyncKernelManager
text = open(sys.argv[1], encoding="utf-8").read()
assert "applications.ResNet50(" in text
book = nbformat.reads(text.replace("applications.ResNet50(", "applications.MobileNet("), 4)
nbclient.NotebookClient(book, AsyncKernelManager(transport="ipc")).execute(cleanup_kc=True)
nbformat.write(book, "run.ipynb")
"""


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


def test_the_readmes_tables_are_those_of_the_results():
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    assert readme.updated(re.sub(r"(?m)(?<=-->\n\n)(\|.*\n)+", "|\n", text)) == text


def test_the_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.markdown()


def test_the_index_has_every_page_of_results():
    linked = re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "results/README.md").read_text(encoding="utf-8"))
    assert sorted([*linked, "README.md"]) == sorted(path.name for path in ROOT.glob("results/*.md"))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "horovod", "gpu"])
def test_what_each_target_of_the_image_installs_still_resolves(target, tmp_path):
    """From the files that the image copies, and no others."""
    text = (ROOT / "Dockerfile").read_text(encoding="utf-8")
    stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\w+)$(.*?)(?=^FROM|\Z)", text))
    assert [*stages] == ["base", "cpu", "horovod", "gpu"]
    for line in re.findall(r"(?m)^COPY (.*) \S+$", stages["base"] + stages[target]):
        for name in line.split():
            assert any(fnmatch(f"!{Path(name).parts[0]}", each) for each in ALLOWED if each != "*")
            (tmp_path / Path(name).name).symlink_to(ROOT / name)
    [words] = re.findall(r"pip install ([^\\\n]*)", stages[target])
    options = ["--quiet", "--dry-run", "--ignore-installed", "--report", "-"]
    report = subprocess.check_output(
        [sys.executable, "-m", "pip", "install", *options, *shlex.split(words)], cwd=tmp_path
    )
    names = {each["metadata"]["name"].replace("_", "-") for each in json.loads(report)["install"]}
    assert {"recompute-zoo", "tensorflow", "jax-cuda12-plugin" if target == "cpu" else "nvidia-cudnn-cu12"} <= names


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_outside_the_checkout(source, tmp_path):
    def run(*command):
        variables = os.environ | {"ZOO_URL": ROOT.as_uri(), "PYTHONPATH": ""}
        return subprocess.check_output(list(map(str, command)), cwd=tmp_path, env=variables, text=True)

    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git repository")
    environment = tmp_path / "venv"
    venv.create(environment)
    python = environment / "bin" / "python"
    # The dependencies are borrowed. Python reads no .pth file in a borrowed folder, so the checkout stays out of sight.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)  # by way of the source archive
        run(python, "-m", "pip", "install", "--quiet", "--ignore-installed", "--no-deps", *tmp_path.glob("*.whl"))
        [example] = examples_of("README.md", "python")
        assert "equals the plain pass" in run(python, "-c", example)
    else:  # the notebook installs it. A smaller network takes the place of the one that the README's example has
        run(python, "-c", EXECUTE, ROOT / "notebooks/gpu.ipynb")
        table = "".join(output.text for output in nbformat.read(tmp_path / "run.ipynb", 4).cells[-1].outputs)
        peaks = {name: int(peak) for name, peak in re.findall(r"(?m)^(\S+) +(\d+) +[\d.]+$", table)}
        assert [*peaks] == ["False", "'speed'", "True", "'memory'"] and min(peaks.values()) > 16  # the weights' MiB
    assert "densenet121" in run(environment / "bin" / "zoo", "list")
    origin = run(python, "-c", "import importlib.util; print(importlib.util.find_spec('zoo').origin)")
    assert Path(origin.strip()).is_relative_to(environment)
