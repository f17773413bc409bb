"""Every rule of the table of axes gives the whole matrix's values and gradients from tiles.

Tracing a loop is slow, so all cases whose result is a matrix are added up and share one. If that fails, they are halved
until a culprit is found.
"""

import dataclasses
import functools
import warnings
from collections.abc import Callable

import numpy as np
import pytest
import tensorflow as tf

import zoo
from tests.differential import internals
from tests.tiles import computed
from tests.zoo.backend.rows import axis_cases
from tests.zoo.backend.rows.axis_cases import BATCH, CHOICES, COLUMNS, LENGTHS, ROWS, Operands
from zoo.backend.tf.rows import axes

USUAL_ORDER = (BATCH, ROWS, COLUMNS)
ORDERS = [USUAL_ORDER, (ROWS, BATCH, COLUMNS), (COLUMNS, BATCH, ROWS)]


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    is_tiled: bool = True  # whether its operation must run in tiles
    is_matrix: bool = True  # whether its result can be added to the others
    may_need_whole: bool = False  # of the logits, and so gets logits of its own
    makes_choice: bool = False

    @property
    def operation(self):
        return self.name.partition(",")[0]


def along(function, axis, is_second, o):
    """On the logits, or on a second matrix that they are multiplied with."""
    return o.m * tf.cast(function(o, o.second if is_second else o.m, getattr(o, axis)), tf.float64)


def all_cases(order):
    cases = [Case(*pair, makes_choice=pair[0] in CHOICES) for pair in axis_cases.MATRICES.items()]
    cases += [Case(*pair, is_matrix=False) for pair in axis_cases.ENDS.items()]
    for name, function in axis_cases.RIGHT.items():
        is_tiled = name.startswith("MatrixBandPart") and order[2] != ROWS
        cases.append(Case(name, function, is_tiled, is_matrix=is_tiled, may_need_whole=not is_tiled))
    for name, function in (axis_cases.ALONG_AN_AXIS | axis_cases.RIGHT_ALONG_AN_AXIS).items():
        must_tile = name in axis_cases.ALONG_AN_AXIS
        for axis, is_second in [(ROWS, False), (ROWS, True), (BATCH, not must_tile), (COLUMNS, not must_tile)]:
            text = f"{name}, along the {axis}{' of a second matrix' * is_second}"
            use = functools.partial(along, function, axis, is_second)
            options = {"may_need_whole": axis == ROWS and not is_second, "makes_choice": name in CHOICES}
            cases.append(Case(text, use, must_tile and axis != ROWS, **options))
    return cases


def operands():
    random, (batch, rows, columns) = np.random.default_rng(0), LENGTHS.values()
    shapes = {"hidden": (batch, rows, 3), "one_row": (batch, 1, 3)}
    shapes |= dict.fromkeys(("kernel", "other", "teacher"), (3, columns))
    return {name: tf.constant(0.6 * random.normal(size=shape)) for name, shape in shapes.items()}


def added(xs):
    """In pairs, since an open size is followed back through only so many operations."""
    return added(xs[::2]) + added(xs[1::2]) if xs[1:] else xs[0]


def results_of(cases, has_gradient, order, given, made, _, logits):
    """As a loss would take the logits. `made` gets the operations of each case, if they are traced."""
    o, results, matrices = Operands(logits, given, order), [], []
    recorded = list if tf.executing_eagerly() else logits.graph.get_operations
    for number, case in enumerate(cases):
        first = len(recorded())
        y = case.function(o)
        made[case] = recorded()[first:]
        y = tf.cast(y, tf.float64)
        if case.is_matrix:
            matrices.append(y * (1 / (1 + number % 7)))
        else:
            results.append(y)
    if matrices:
        total = tf.sin(added(matrices) + o.of_columns)
        total = total if has_gradient else tf.cast(1e6 * total, tf.int64)
        results.append(tf.cast(tf.reduce_sum(total, o.columns), tf.float64))
    return [tf.reduce_sum(tf.sin(y), o.columns) if y.shape.rank == 3 else y for y in results]


def step(cases, order, take_logits, made, given):
    choices = [case for case in cases if case.makes_choice and not case.may_need_whole]
    groups = [([case for case in cases if not (case.may_need_whole or case.makes_choice)], True)]
    groups += [*(([case], True) for case in cases if case.may_need_whole), (choices, True), (choices, False)]
    with tf.GradientTape() as tape:
        tape.watch(given)
        results = []
        for group, has_gradient in (each for each in groups if each[0]):
            logits = tf.matmul(given["hidden"], given["kernel"])
            results += take_logits(functools.partial(results_of, group, has_gradient, order, given, made), None, logits)
        loss = sum(tf.reduce_sum(tf.sin(y)) for y in results)
    gradients = {f"the gradient of {name}": each for name, each in tape.gradient(loss, given).items()}
    values = {f"result {number}": y for number, y in enumerate(results)} | gradients
    return {name: tf.convert_to_tensor(y) for name, y in values.items() if y is not None}


def check(cases, order, is_open):
    given, made = operands(), {}
    expected = step(cases, order, lambda loss, *arguments: loss(*arguments), {}, given)
    specs = {
        name: tf.TensorSpec([None, None, 3] if is_open and x.ndim == 3 else x.shape, x.dtype)
        for name, x in given.items()
    }
    with internals.small_tiles(), warnings.catch_warnings(action="ignore", category=zoo.KeptLayerWarning):
        function = tf.function(lambda given: step(cases, order, zoo.tiled_loss, made, given), autograph=False)
        traced = function.get_concrete_function(specs)
    actual, outside_loops = traced(given), {y.op for y in computed(traced)}
    # No gradient is not a gradient of zero, under which a weight would decay.
    assert actual.keys() == expected.keys(), actual.keys() ^ expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(
            actual[name], value, rtol=0, atol=1e-11 * np.abs(value).max(), equal_nan=False, err_msg=name
        )
    in_tiles = {case for case in cases if {op for op in made[case] if op.type == case.operation} - outside_loops}
    assert not (whole := [case.name for case in cases if case.is_tiled and case not in in_tiles]), f"whole: {whole}"


def narrow_down(cases, order, is_open):
    """Raises the error of a smallest failing half, if these cases fail."""
    try:
        check(cases, order, is_open)
    except Exception as error:
        for half in [cases[: len(cases) // 2], cases[len(cases) // 2 :]] if cases[1:] else []:
            narrow_down(half, order, is_open)
        error.add_note(f"Cases: {[case.name for case in cases]}")
        raise error from None


def one_for_each_rule():
    tiled = [case for case in all_cases(USUAL_ORDER) if case.is_tiled]
    return list({case.operation: case for case in reversed(tiled)}.values())[::-1]


def test_every_rule_has_a_case_that_runs_in_tiles():
    assert {case.operation for case in one_for_each_rule()} == {*axes.ELEMENTWISE, *axes.REDUCTIONS, *axes._RULES}


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
def test_each_rule_in_tiles_equals_the_whole(is_open):
    narrow_down(one_for_each_rule(), USUAL_ORDER, is_open)


@pytest.mark.slow
@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_so_does_every_case_wherever_the_rows_are(order, is_open):
    """Each case runs in every order, and takes open and fixed sizes by turns."""
    narrow_down(all_cases(order)[(ORDERS.index(order) + is_open) % 2 :: 2], order, is_open)
