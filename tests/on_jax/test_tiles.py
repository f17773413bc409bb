"""Attention and logits of stock layers in tiles, and the rules behind them."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.extend.random import threefry2x32_p
from keras import layers

import zoo
from tests.networks import assert_close, normal, outputs_and_gradients, precision
from tests.on_jax.steps import assert_trains_alike, step_of
from zoo.backend import row_sizes
from zoo.backend.jax import equations, fused, steps
from zoo.backend.jax.rows import axes, threefry
from zoo.backend.jax.rows.axes import Layout
from zoo.backend.jax.rows.subgraph import Subgraph
from zoo.engine import row_tiles

LENGTH, VOCABULARY = 38, 41  # which no other axis and no tile's size can be
TOKENS = np.random.default_rng(0).integers(1, VOCABULARY, (3, LENGTH), "int32") * (
    np.arange(LENGTH) < [[38], [20], [3]]
)
ENTROPY = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@pytest.fixture(autouse=True)
def small_tiles():
    with mock.patch.multiple(row_sizes, ATTENTION_ROWS=6, LEAST_VOCABULARY=VOCABULARY, LOGITS_IN_TILE=10 * VOCABULARY):
        yield


def language_model(attend, width=8):
    tokens = keras.Input((None,), dtype="int32")
    x = layers.Embedding(VOCABULARY, width, "random_normal", mask_zero=True)(tokens)
    return keras.Model(tokens, layers.Dense(VOCABULARY)(x + attend(x)))


def causal(x, **options):
    return layers.MultiHeadAttention(2, 8, **options)(x, x, use_causal_mask=True)


def matrices(traced):
    """The shapes of the attention matrices and the logits that a traced function computes, also in its loops."""

    def shapes(jaxpr):
        for equation in equations.pruned(jaxpr.eqns, jaxpr.outvars):
            yield from (getattr(y.aval, "shape", ()) for y in equation.outvars)
            yield from (shape for body in core.jaxprs_in_params(equation.params) for shape in shapes(body))

    live = jax.interpreters.partial_eval.dce_jaxpr(traced.jaxpr.jaxpr, True)[0]
    found = set(shapes(live))
    return [s for s in found if s.count(LENGTH) > 1], [
        s for s in found if s[-1:] == (VOCABULARY,) and np.prod(s) > 4000
    ]


ATTENTION = {
    "with dropout": functools.partial(causal, dropout=0.2),
    "of JAX's": causal,
    "in groups": lambda x: layers.GroupQueryAttention(4, 4, 2, dropout=0.1)(x, x),
    "without heads": lambda x: layers.Attention(use_scale=True)([x, x], use_causal_mask=True),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_neither_attention_nor_logits_exist_under_fit(name):
    plain, options = language_model(ATTENTION[name]), {"loss": ENTROPY, "weighted_metrics": ["accuracy"]}
    model = zoo.checkpoint(plain, "memory")
    assert "attention in tiles" in str(model.plan) and "logits in tiles" in str(model.plan)
    assert_trains_alike(plain, model, TOKENS, np.roll(TOKENS, -1, 1), **options)
    assert all(matrices(step_of(plain, (TOKENS, TOKENS))))
    assert matrices(step_of(model, (TOKENS, TOKENS))) == ([], [])


def own_step(model, loss):
    def loss_of(weights):
        logits, _ = model.stateless_call(weights, [v.value for v in model.non_trainable_variables], TOKENS)
        return loss(TOKENS, logits)

    return jax.jit(jax.value_and_grad(loss_of)), [weight.value for weight in model.trainable_variables]


LOSSES = {
    "shifted": lambda y, z: ENTROPY(y[:, 1:], z[:, :-1]),
    "flattened": lambda y, z: ENTROPY(y.reshape(-1), z.reshape(-1, VOCABULARY)),
    "a mean of everything": lambda y, z: jnp.mean(jnp.tanh(z) ** 2),
    "picked": lambda y, z: jnp.mean(
        jax.nn.logsumexp(z, -1) - jnp.take_along_axis(z, y[..., None].astype(int), -1)[..., 0]
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_step_of_ones_own(name):
    plain = language_model(layers.Dense(8))
    step, weights = own_step(zoo.checkpoint(plain, "memory"), functools.partial(zoo.tiled_loss, LOSSES[name]))
    assert not matrices(step.trace(weights))[1]
    assert_close(step(weights), own_step(plain, LOSSES[name])[0](weights))


@pytest.mark.parametrize(
    ("policy", "loss", "message"),
    [
        ("memory", lambda y, z: jnp.cumsum(z, 1).mean(), "is not a sum over rows"),
        ("memory", lambda y, z: jnp.where(z > 0.1, z, 0).sum(-1).mean(), "is not a sum over rows"),  # a choice
        (False, ENTROPY, 'the very output of a model under "memory"'),
    ],
)
def test_what_needs_the_whole_logits_says_so(policy, loss, message):
    plain = language_model(layers.Dense(8))
    step, weights = own_step(zoo.checkpoint(plain, policy), functools.partial(zoo.tiled_loss, loss))
    with pytest.warns(zoo.KeptLayerWarning, match=message):
        assert_close(step(weights), own_step(plain, loss)[0](weights))


@pytest.mark.parametrize("is_trained", [True, False])
def test_the_head_costs_the_products_of_the_plain_step(is_trained):
    def products(jaxpr):
        live = [each for each in equations.pruned(jaxpr.eqns, jaxpr.outvars) if each.outvars]
        shapes = [[x.aval.shape for x in (*e.invars, *e.outvars)] for e in live if e.primitive.name == "dot_general"]
        inner = (products(body) for each in live for body in core.jaxprs_in_params(each.params))
        return sum(any(VOCABULARY in shape for shape in each) for each in shapes) + sum(inner)

    plain = language_model(layers.Dense(8))
    plain.layers[-1].trainable = is_trained
    model = zoo.checkpoint(plain, "memory")
    assert_trains_alike(plain, model, TOKENS, TOKENS, loss=LOSSES["picked"], metrics=["sparse_categorical_accuracy"])
    assert products(step_of(model, (TOKENS, TOKENS)).jaxpr.jaxpr) == 2 + is_trained


def test_a_steps_derivative_with_respect_to_a_sample_weight_of_zero():
    def derivative(model):
        model.compile("sgd", ENTROPY)
        model._symbolic_build(data_batch=(TOKENS, TOKENS))
        state = tuple([v.value for v in each] for each in steps._state_of(model, "train_step"))
        size = lambda weight: jnp.sum(model.train_step(state, (TOKENS, TOKENS, weight))[1][0][-2] ** 2)  # noqa: E731
        return jax.grad(jax.jit(size))(jnp.zeros(TOKENS.shape))

    plain = language_model(layers.Dense(8))
    expected = derivative(plain)
    np.testing.assert_allclose(derivative(zoo.checkpoint(plain, "memory")), expected, 0, 1e-4 * np.abs(expected).max())
    assert expected.any()


INDICES = np.random.default_rng(0).integers(0, 4, (6, 4, 4))
RULES = {
    "elementwise": lambda x: jnp.where(x > x[:1], x, x[:, :1] * x[..., :1]),
    "reductions": lambda x: x.sum(1, keepdims=True) + x.max(2, keepdims=True) + x.argmin(0),
    "a sum": lambda x: x.sum(0),
    "transposes": lambda x: x.transpose(2, 0, 1) + x.transpose(1, 0, 2),
    "merged and split": lambda x: jnp.sin(x.reshape(24, 4)).reshape(2, 3, 4, 4),
    "a reshape across axes": lambda x: x.reshape(4, 6, 4),
    "merged with an iota": lambda x: (x.reshape(24, 4) * lax.broadcasted_iota("float32", (24, 4), 0)).reshape(x.shape),
    "slices": lambda x: x[1:, :3, 1:] * x[:-1, 1:, :3],
    "a slice with a step": lambda x: x[::2, ::-1],
    "a slice of merged rows": lambda x: x.reshape(24, 4)[4:].reshape(5, 4, 4),
    "a dynamic slice": lambda x: lax.dynamic_slice(x, (2, 1, 3), (3, 4, 4)),
    "a product": lambda x: jnp.einsum("bij,bkj->bki", x, x),
    "a gather in rows": lambda x: jnp.take_along_axis(x, INDICES, 2),
    "a scatter in rows": lambda x: jax.grad(lambda x: jnp.sum(jnp.take_along_axis(x, INDICES, 2) ** 2))(x),
    "a gather of rows": lambda x: x[:, INDICES[0, 0]],
    "padding and joining": lambda x: jnp.concatenate([jnp.pad(x, [(0, 0), (1, 0), (0, 0)]), x], 1),
    "a rolled axis": lambda x: jnp.roll(x, 1, 1) + jnp.split(x, 2, 2)[1].sum(2, keepdims=True),
    "ranks": lambda x: lax.top_k(x, 4)[0] * jnp.sort(x, 1),
    "running totals": lambda x: jnp.cumsum(x, 1) * jnp.cumsum(jnp.ones(x.shape, "int32"), 2),
    "a triangle": lambda x: jnp.tril(x).squeeze(),
    "noise": lambda x: x * jax.random.uniform(jax.random.key(3), x.shape, "bfloat16"),
}


@pytest.mark.parametrize("name", RULES)
def test_each_rule_gives_the_rows_of_the_whole(name):
    """Along each axis, whether or not the code mixes it: what is not known to keep it apart must stay whole."""
    x = normal(6, 4, 4)
    traced = jax.make_jaxpr(RULES[name])(x)
    every, [result], constants = equations.flattened(traced)
    makers = {y: each for each in every for y in each.outvars}

    @jax.jit
    def along_each_axis(x):
        values = {**constants, traced.jaxpr.invars[0]: x}
        for each in every:
            values.update(
                zip(each.outvars, equations.apply(each, [equations.read(values, a) for a in each.invars]), strict=True)
            )
        return [found.in_tiles(row_tiles._run, 2, values) for found in subgraphs]

    subgraphs = [Subgraph(result, Layout(*each), makers, lambda *_: True) for each in enumerate(result.aval.shape)]
    assert any(result in each.inside for each in subgraphs)
    for tiled in along_each_axis(x):
        np.testing.assert_allclose(tiled, RULES[name](jnp.asarray(x)), 1e-5, 1e-6)


def test_an_unknown_equation_is_kept_whole():
    [equation] = jax.make_jaxpr(lambda x: lax.cumprod(x, 1))(normal(4, 4)).eqns
    assert axes.of_inputs(equation, Layout(0, 4)) is None


def test_noise_beyond_four_billion_values():
    key, rows, inner = np.array([1, 2], "uint32"), np.array([0, 61_356, 2**31 + 12_345], "uint32"), 70_001
    places = rows.astype("uint64")[:, None] * np.uint64(inner) + np.arange(inner, dtype="uint64")
    halves = (places >> np.uint64(32)).astype("uint32"), places.astype("uint32")
    first, second = threefry2x32_p.bind(*jnp.broadcast_arrays(*key, *halves))
    np.testing.assert_array_equal(threefry.bits(key, 32, jnp.asarray(rows), inner), first ^ second)


@contextlib.contextmanager
def as_on_a_card():
    """Code chooses cuDNN's kernel. Since a CPU cannot run it, our own calls of it get JAX's other implementation."""
    calls = []

    def attend(queries, keys, values, bias, scale, causal):
        calls.append(queries.shape[1])
        return jax.nn.dot_product_attention(queries, keys, values, bias, scale=scale, is_causal=causal)

    with fused.as_on((9, 0)), mock.patch.object(fused, "attend", attend):
        yield calls


def test_the_fused_kernel_gets_its_mask_some_rows_at_a_time():
    with precision("mixed_bfloat16"):
        plain = language_model(causal)
    options = {"loss": ENTROPY, "tolerance": 0.03}
    with contextlib.ExitStack() as stack:
        calls = []
        assert_trains_alike(
            plain,
            zoo.checkpoint(plain, "memory"),
            TOKENS,
            TOKENS,
            before_model=lambda: calls.append(stack.enter_context(as_on_a_card())),
            **options,
        )
    assert calls[0] and max(calls[0]) < LENGTH


@pytest.mark.parametrize(
    ("policy", "is_causal", "length"), [(True, True, 10), ("speed", False, 10), ("memory", True, 150)]
)
def test_the_zoos_attention_is_the_same_with_the_fused_kernel(policy, is_causal, length):
    with precision("mixed_bfloat16"):
        masking = [layers.Masking()] * (policy is not True)
        plain = keras.Sequential([keras.Input((length, 16)), *masking, zoo.blocks.Attention(2, causal=is_causal)])
    x = normal(2, length, 16) * (np.arange(length)[:, None] < length - 3 * len(masking))
    expected = outputs_and_gradients(plain, x)
    with as_on_a_card() as calls:
        assert_close(outputs_and_gradients(zoo.checkpoint(plain, policy), x), expected, 0.03)
    assert calls
