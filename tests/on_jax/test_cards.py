"""The compiler's plan for a card that is not there."""

import dataclasses
import json
import warnings

import keras
import pytest
from keras import layers

import zoo
from tests.manual import run_commands, run_examples
from tests.networks import chain, precision
from training import cli
from training.cli.tables import cells, runner
from training.cli.tables.cases import Case
from zoo.backend.jax.cards import CARDS
from zoo.memory import trace_step
from zoo.models import densenet

pytestmark = pytest.mark.gpu_compiler
MIB = 2**20


def test_a_profile_says_that_it_is_a_plan_and_needs_no_memory():
    plain, activation = chain(8, 256), 2**21 * 256 * 4
    whole, lean = (zoo.profile(each, 2**21, card="h100") for each in (plain, zoo.checkpoint(plain)))
    assert 8 * activation < whole.peak_bytes < 20 * activation
    assert lean.peak_bytes < 0.8 * whole.peak_bytes
    assert whole.step_seconds is None
    assert "the compiler's plan for the H100, which is not a run" in str(whole)


def test_every_card_can_be_compiled_for():
    model = keras.Sequential([keras.Input((256,)), layers.Dense(256, use_bias=False)])
    assert all(MIB < zoo.profile(model, 1024, card=name).peak_bytes < 48 * MIB for name in CARDS)  # with cuBLAS's
    with pytest.raises(ValueError, match=r"There is no card 'H1000'\. The cards are T4, "):
        zoo.profile(model, card="H1000")


def test_the_commands(tmp_path, capsys):
    chain(3, 256).save(path := tmp_path / "model.keras")
    run_commands("docs/jax.md", {"resnet50": f"{path} --json"}, for_a_card=True)
    found = json.loads(capsys.readouterr().out)
    assert not found["confirmed"] and found["machine"]["is_described"]
    assert 0.9 < found["peak_bytes"] / (0.95 * 15 * 2**30) <= 1
    assert found["batch_size"] < found["fails_at"] <= 1.05 * found["batch_size"] + 1
    assert cli.main(["compare", str(path), "--card", "T4", "--batch-size", "65536", "--memory", "400MiB"]) == 0
    assert "from the compiler's plan for the T4" in capsys.readouterr().out


def planned(model, card, **step):
    traced = trace_step(model, 1, card=card, **step)
    return traced.measure().peak_bytes, "__cudnn$fmha" in traced.function.compiled(traced.symbols()).as_text()


def test_fused_attention_is_kept_and_its_mask_is_never_whole():
    length = 2**14
    with precision("mixed_bfloat16"):
        tokens = keras.Input((length,), dtype="int32")
        x = layers.Embedding(8, 64, mask_zero=True)(tokens)
        plain = keras.Model(tokens, layers.MultiHeadAttention(1, 64)(x, x, use_causal_mask=True))
    (whole, is_fused), (lean, stays_fused) = (
        planned(each, "H100") for each in (plain, zoo.checkpoint(plain, "memory"))
    )
    assert is_fused and stays_fused
    assert lean < 0.2 * 2 * length**2 < 2 * length**2 < whole


@pytest.mark.parametrize(("card", "dropout", "is_fused"), [("H100", 0, True), ("H100", 0.1, False), ("T4", 0, False)])
def test_the_zoos_attention_is_fused_where_that_is_exact(card, dropout, is_fused):
    with precision("mixed_float16"):
        model = keras.Sequential([keras.Input((130, 16)), layers.Masking(), zoo.blocks.Attention(2, dropout)])
    assert planned(zoo.checkpoint(model, "memory"), card)[1] == is_fused


def test_the_tables_have_the_compilers_plans_and_their_arithmetic(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case = Case("bert_tiny", (("classes", 2), ("depth", 2), ("dropout", 0.0)), 1, (64,))
    row = dataclasses.replace(runner._BY_NAME["resnet50"], at=lambda size: dataclasses.replace(case, batch_size=size))
    monkeypatch.setitem(runner._BY_NAME, row.name, row)
    run_commands("docs/tables.md", {"12GiB --card": "1GiB --card", ":true": ":budget"}, for_a_card=True)
    plain, budget = cells.read(tmp_path / "my-results/tables-1GiB-t4.csv").values()
    assert (plain.basis, plain.step_seconds, budget.basis) == ("planned", None, "planned")
    assert budget.peak_bytes <= 2**30 and budget.largest > 10 * plain.largest
    assert plain.peak_bytes <= 2**30 and (plain.peak_bytes > 0.98 * 2**30 or plain.fails_at <= 1.05 * plain.largest + 1)
    # For each token, a block has twelve squares of its width and attention's two products, in three passes.
    assert plain.multiplications == pytest.approx(3 * 2 * (12 * 128**2 + 2 * 64 * 128), rel=0.02)
    page = (tmp_path / "my-results/tables-1GiB-t4.md").read_text(encoding="utf-8")
    assert f"| {plain.largest:,} (plan, 1.00×) | {budget.largest:,}+ (plan, 1.00×) |" in page


def test_a_block_in_tiles_keeps_its_input_and_neither_its_keys_nor_its_values():
    def peak(depth):
        blocks = [zoo.blocks.TransformerBlock(2, 64, dropout=0.1) for _ in range(depth)]
        model = zoo.checkpoint(keras.Sequential([keras.Input((256, 64)), *blocks]), "memory")
        return zoo.profile(model, 1024, card="T4").peak_bytes

    assert peak(4) - peak(2) < 2 * 2 * (1024 * 256 * 64 * 4)


def test_a_u_net_in_tiles_needs_far_less_than_whole():
    whole = zoo.unet((192, 192, 192, 1), filters=16, depth=1, checkpoint="memory")
    peaks = [zoo.profile(each, 1, card="H100").peak_bytes for each in (whole, zoo.stream(whole, 32))]
    assert peaks[1] < 0.7 * peaks[0]


def test_a_budget_in_slices_has_room_for_the_compilers_copies():
    """For this card, XLA transposes whole tensors between the loops. Without room for that, this takes 14.3 GiB."""
    options = {"input_shape": (32, 32, 3), "classes": 10, "classifier_activation": None}
    plain = densenet._imagenet("shallow", (6, 12, 2, 2), options)
    model = zoo.checkpoint(plain, zoo.Budget("12GiB", 57344, optimizer="sgd", card="T4"))
    assert "slices" in str(model.plan)
    assert zoo.profile(model, 57344, card="T4", optimizer="sgd").peak_bytes <= 12 * 2**30


def test_the_manuals_examples_run(capsys):
    with warnings.catch_warnings(action="error", category=zoo.KeptLayerWarning):
        names = run_examples("docs/jax.md")
    assert "plan for the H100" in capsys.readouterr().out
    assert len(names["gradients"]) == len(names["weights"])
