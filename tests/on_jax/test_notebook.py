"""The notebook on this backend. test_project.py runs it on TensorFlow, in a kernel and with its installation."""

import json
import re

from tests.manual import ROOT

MODEL = "keras.applications.ResNet50(weights=None, input_shape=(side, side, 3))"


def test_it_verifies_and_measures_each_policy(capsys):
    cells = json.loads((ROOT / "notebooks/gpu.ipynb").read_text(encoding="utf-8"))["cells"]
    _, *sources = ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    assert MODEL in sources[0]
    exec("\n".join(sources).replace(MODEL, "zoo.densenet_cifar(10, 4, input_shape=(side, side, 3))"), {})
    printed = capsys.readouterr().out
    assert re.findall(r"(?m)^(\S+) +\d+ +[\d.]+$", printed) == ["False", "'speed'", "True", "'memory'"]
    assert "equals the plain pass" in printed and ", JAX 0." in printed
