"""One seed's case: a drawn model takes two steps of `fit` plainly, and the same two with a way to save memory."""

import contextlib
import functools
import random
import re
import traceback
import warnings

import keras
import numpy as np
from keras import optimizers

from tests.differential import comparison, internals, mechanisms
from tests.differential.backend import backend
from tests.differential.draw import Draw
from tests.differential.models import Network

_STEPS = 2
_DRAWS = 3  # for a seed, at most
_SAVES_NOTHING = "finds nothing in|does not lower the peak|No tiles of"
_OPEN_SIZES = "shapes for broadcasting: (dynamic_dimension"  # Keras cannot build some such plain models on JAX

# With the usual epsilon, Adam would hide the size of a gradient, and blow one that is only rounding up to a full step.
_OPTIMIZERS = {
    "SGD": lambda rate: optimizers.SGD(rate),
    "SGD with momentum and decay": lambda rate: optimizers.SGD(rate, 0.9, weight_decay=0.1),
    "SGD with decay": lambda rate: optimizers.SGD(rate, weight_decay=0.1),
    "SGD with a global clip": lambda rate: optimizers.SGD(rate, global_clipnorm=0.5),
    "AdamW": lambda rate: optimizers.AdamW(rate, 0.1, epsilon=0.1),
}


class _Logs(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.values = {}

    def on_train_batch_end(self, batch, logs):
        self.values |= {f"{name} after step {batch}": np.float64(value) for name, value in logs.items()}

    def on_test_end(self, logs):
        self.on_train_batch_end("of validation", logs)


class Case:
    def __init__(self, d):
        self.d, self.network = d, Network(d)
        self.plain = self.network.model()
        self._steps_per_call = _STEPS if d.chance(0.02) else 1
        growths = [0, 0 if d.xla else 2, 2] if d.is_open else [0, 0]  # XLA would compile for each size
        self._is_retraced = d.is_open and not d.xla and d.chance(0.1)
        self._is_weighted, self._optimizer = d.chance(0.3), d.pick(*_OPTIMIZERS)
        self._is_validated = d.chance(0.05)
        self._outputs = {}
        self.batches = [self._batch(growth) for growth in growths]
        self._dataset = backend.dataset(self.batches, _STEPS)
        self._move_weights()
        self.compile(self.plain)
        self._variables = self.plain.variables
        self._start = [variable.numpy() for variable in self._variables]
        self.notes = [f"{self._optimizer}, sample weights: {self._is_weighted}, steps a call: {self._steps_per_call}"]
        self.notes += [
            f"frozen: {[each.path for each in self.plain.non_trainable_weights if 'audit' not in each.path]}"
        ]

    def _batch(self, growth):
        d, network = self.d, self.network
        x = network.inputs(growth)
        if growth not in self._outputs:
            self._outputs[growth] = backend.outputs_of(self.plain, x)
        outputs = self._outputs[growth]
        shapes = [tuple(y.shape) for y in network.of_each_head(outputs)]
        y = network.per_output([head.targets(shape) for head, shape in zip(network.heads, shapes, strict=True)])
        weights = network.per_output([np.maximum(np.abs(d.normal(*shape[:-1])) - 0.4, 0) for shape in shapes])
        return (x, y, weights) if self._is_weighted else (x, y)

    def _move_weights(self):
        """Away from their first zeros and ones, which would hide a wrong term and put ReLUs on their edge."""
        for weight in (each for each in self.plain.weights if not each.name.startswith("audit")):
            spread = 0.5 if weight.name == "embeddings" else 0.1
            weight.assign(weight.numpy() + spread * self.d.normal(*weight.shape))
        for head in self.network.heads:
            kernel = next(each.kernel for each in head.part.layers if hasattr(each, "kernel"))
            kernel.assign(kernel.numpy() * head.gain)
            if head.quantised:
                head.part.layers[0].quantize(head.quantised)

    def compile(self, model):
        heads, per_output = self.network.heads, self.network.per_output
        rate = 0.05 / max(head.gain**2 * (30 if "summed" in head.loss[0] else 1) for head in heads)
        optimizer = _OPTIMIZERS[self._optimizer](rate)
        if self.d.precision == "mixed_float16":  # from the usual first scale, both steps would be skipped
            optimizer = optimizers.LossScaleOptimizer(optimizer, initial_scale=4.0)
        metrics = {"weighted_metrics" if self._is_weighted else "metrics": per_output([h.metrics for h in heads])}
        loss = per_output([head.loss[1] for head in heads])
        model.compile(optimizer, loss, jit_compile=self.d.xla, steps_per_execution=self._steps_per_call, **metrics)
        assert model.jit_compile == self.d.xla, "Keras declines to use XLA"
        optimizer.build(model.trainable_weights)
        # After a step the layers hold its added losses, so only the plain model's loss can be called here.
        backend.build_trackers(model, self.batches[0], self._outputs[0], len(heads) > 1 and model is self.plain)

    def train(self, model, move=0.0):
        """From the first weights, each moved by about this share. All variables are as before when it returns."""
        start = [
            value * (1 + move * self.d.normal(*value.shape)).astype(value.dtype) if value.dtype.kind == "f" else value
            for value in self._start
        ]
        settings, callback = [each.numpy() for each in model.optimizer.variables], _Logs()
        _assign(self._variables, start)
        if self.d.is_open and not self._is_retraced and self._steps_per_call == 1 and model.train_function is None:
            backend.trace_at_open_sizes(model, self._dataset)
        validation = self._dataset if self._is_validated else None
        with backend.as_reference() if model is self.plain else contextlib.nullcontext():
            model.fit(self._dataset, shuffle=False, verbose=0, callbacks=[callback], validation_data=validation)
        updates, state, last_digits = {}, {}, {}
        for number, (variable, before) in enumerate(zip(self._variables, start, strict=True)):
            name, is_float = f"{variable.path} (variable {number})", before.dtype.kind == "f"
            change = np.subtract(variable.numpy(), before, dtype="float64" if is_float else "int64")
            (updates if variable.trainable else state)[name] = change
            last_digits[name] = _STEPS * np.linalg.norm(np.spacing(before).ravel()) if is_float else 0
        _assign([*self._variables, *model.optimizer.variables], [*self._start, *settings])
        return comparison.Run(callback.values, updates, state, last_digits)

    def train_in_float32(self):
        """The plain model, whose layers stay in float32 afterwards."""
        for layer in self.plain._flatten_layers():
            layer.dtype_policy = "float32"
        self.plain.train_function = self.plain.test_function = None
        backend.forget_traces()
        return self.train(self.plain)

    def saving_memory(self):
        model = mechanisms.APPLY[self.d.mechanism](self.d, self.network, self.plain, self.batches[0][0], self.notes)
        if not model.compiled or self.d.chance(0.3):
            self.compile(model)
        return model


def _assign(variables, values):
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


@contextlib.contextmanager
def drawing(seed):
    """The seed's `Draw`, with Keras set to its precision."""
    d, before = Draw(seed), keras.config.floatx()
    keras.backend.clear_session(free_memory=False)  # so that layers are named alike in every process
    random.seed(seed)  # Keras takes its layers' seeds from here
    keras.config.set_floatx(d.floatx)
    keras.config.set_dtype_policy(d.precision)
    try:
        with backend.allowing(d.floatx), internals.small_tiles(), warnings.catch_warnings(action="ignore"):
            yield d
    finally:
        keras.config.set_floatx(before)
        keras.config.set_dtype_policy(before)


def judge(case, expected, model):
    """The verdict with the figures behind it, and a line for each thing that is wrong."""
    with internals.counting_replays() as replays:
        actual = case.train(model)
    is_tiled = any(map(internals.is_loop_over_tiles, replays))
    rerun = functools.partial(case.train, case.plain)
    lines = comparison.differences(actual, expected, case.d.precision, rerun, case.train_in_float32)
    if lines:
        verdict = "differs"
    elif case.d.is_streamed and not is_tiled:
        verdict = "nothing tiled"
    else:
        verdict = "passed" if replays else "nothing replayed"
    found = {"verdict": verdict, "tiled": is_tiled, "through time": any(map(internals.is_through_time, replays))}
    return found | {"error": comparison.error(actual, expected)}, lines


def check(seed):
    """What became of the seed's case, as a dict that JSON can hold.

    About one model in a hundred can show nothing: it learns nothing plainly, or zoo warns that it has no memory to
    save. The seed then draws another one, and fails if none of them can.
    """
    for redraws in range(_DRAWS):
        result, is_void = _check_one(seed + redraws * 2**32)
        if not is_void:
            break
    return result | {"seed": seed, "redraws": redraws}


def _check_one(seed):
    case, outcome, lines, is_void = None, {"verdict": "bad draw"}, [], False  # until the plain model has trained
    with drawing(seed) as d, warnings.catch_warnings(record=True, action="always") as warned:
        try:
            case = Case(d)
            expected = case.train(case.plain)
            is_finite = all(np.isfinite(value).all() for value in expected.values.values())
            if is_finite and any(update.any() for update in expected.updates.values()):
                outcome = {"verdict": "raised"}
                outcome, lines = judge(case, expected, case.saving_memory())
                has_warned = any(re.search(_SAVES_NOTHING, str(each.message)) for each in warned)
                is_void = has_warned and outcome["verdict"].startswith("nothing")
            else:
                lines, is_void = ["The plain model learns nothing, or is not finite."], True
        except Exception:
            lines = [traceback.format_exc(-6)]
            is_void = case is None and _OPEN_SIZES in lines[0]
    settings = {"mechanism": d.mechanism, "mode": "XLA" if d.xla else "graph", "precision": d.precision}
    described = [", ".join(settings.values()), *([str(case.network), *case.notes] if case else [])]
    return {**outcome, **settings, "report": "\n".join([*described, *lines])}, is_void
