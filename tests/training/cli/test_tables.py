import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from training import cli
from training.cli.tables import cells, runner
from training.cli.tables.cases import SUBJECTS, Case
from zoo.memory import largest

NEAR = st.sampled_from([0, 1, 500, 10**9])


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.sampled_from(SUBJECTS), st.integers(0, 10**6), st.integers(1, 10**4), st.integers(0, 10**8), NEAR)
def test_the_search_ends_within_a_percent_of_the_largest(subject, floor, slope, limit, near):
    def peak(size):
        return max(floor, slope * size**2)

    size = largest(peak, limit, subject.sizes, near, power=subject.power, measured=False)
    assert (peak(size or subject.sizes[0]) <= limit) == bool(size)
    place = subject.sizes.index(size) if size else -1
    assert peak(subject.sizes[place + max(place // 100, 1)]) > limit


@pytest.fixture
def small(monkeypatch):
    """The BC-100 row, on a network that is quick to run."""
    case = Case("densenet_cifar", (("depth", 10),), 2, (32, 32, 3))
    changes = {"small": case, "at": lambda size: dataclasses.replace(case, batch_size=size), "headline": ("true",)}
    row = dataclasses.replace(runner._BY_NAME["densenet-bc100"], **changes)
    monkeypatch.setitem(runner._BY_NAME, row.name, row)


@pytest.mark.slow
def test_cells_are_predicted_timed_confirmed_and_kept(small, tmp_path, capsys):
    def tables(*words):
        common = ["--memory", "160MiB", "--out", str(tmp_path), "--precision", "float32", "--json"]
        assert cli.main(["tables", *common, *words]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    (plain, recomputed), _ = tables("--quick", "--only", "densenet-bc100:false", "densenet-bc100:true")
    assert 0 < plain["largest"] < recomputed["largest"]
    assert (recomputed["basis"], recomputed["step_seconds"]) == ("predicted", None)
    [ran], progress = tables("--only", "densenet-bc100:true")
    assert "Predicting" not in progress
    assert (ran["basis"], ran["timed_at"]) == ("ran", f"batch {ran['largest']} of 32×32, depth 10")
    filled = ran["peak_bytes"] / (160 * 2**20)
    assert recomputed["largest"] < ran["largest"] and 0.5 < filled <= 1
    assert filled >= 0.94 or ran["largest"] < ran["fails_at"] <= 1.05 * ran["largest"]
    assert tables("--only", "densenet-bc100:true") == ([ran], "")
    [timed], _ = tables("--only", "densenet-bc100:false")
    assert (timed["basis"], timed["timed_at"]) == ("predicted", "batch 2 of 32×32, depth 10")
    page = (tmp_path / "tables-160MiB-cpu.md").read_text("utf-8")
    assert f"| {plain['largest']} (predicted, " in page and f"| **{ran['largest']}** (run, " in page
    assert "--memory 160MiB --precision float32 --only densenet-bc100:false densenet-bc100:true`" in page
    assert len(cells.read(tmp_path / "tables-160MiB-cpu.csv")) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--only", "vgg"], "matches no cell"), (["--memory", "lots"], "lots"), (["--memory", "1GiB"], "Move it away")],
)
def test_bad_input_is_named(words, message, tmp_path, capsys):
    (tmp_path / "tables-1GiB-cpu.csv").write_text("mine\n1\n")
    assert cli.main(["tables", "--out", str(tmp_path), *words]) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "tables-1GiB-cpu.csv").read_text() == "mine\n1\n"


@pytest.mark.slow
def test_a_budget_takes_a_larger_batch_than_any_policy_and_says_what_that_costs(monkeypatch, tmp_path, capsys):
    case = Case("bert_tiny", (("classes", 2),), 1, (64,))
    row = dataclasses.replace(
        runner._BY_NAME["bert-base-64"], at=lambda size: dataclasses.replace(case, batch_size=size)
    )
    monkeypatch.setitem(runner._BY_NAME, row.name, row)
    words = ["--memory", "200MiB", "--out", str(tmp_path), "--quick", "--json", "--only", f"{row.name}:true"]
    assert cli.main(["tables", *words, f"{row.name}:budget"]) == 0
    recomputed, budget = json.loads(capsys.readouterr().out)
    assert budget["largest"] > 12 * recomputed["largest"] > 0
    assert f"{budget['largest']:,}+ (predicted, about 1.0× the work)" in (tmp_path / "tables-200MiB-cpu.md").read_text(
        "utf-8"
    )
