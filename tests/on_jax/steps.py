"""Steps of `fit` on JAX: comparing them by value, and tracing them."""

import jax
import keras
import numpy as np

from zoo.backend import replay_count


def assert_trains_alike(plain, model, x, y, tolerance=1e-4, loss="mse", before_model=lambda: None, **options):
    """One step of `fit` gives the same logs, and changes the weights, the statistics and the seeds alike."""
    variables, found = list(plain.variables), []
    start = [np.array(variable) for variable in variables]
    for each in (plain, model):
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)
        each.compile(keras.optimizers.SGD(0.1), loss, **options)
        if each is model:
            before_model()
        with replay_count.counting() as replayed:
            logs = each.fit(x, y, batch_size=len(y), shuffle=False, verbose=0).history
        assert bool(replayed) == (each is model)
        found.append((logs, [np.array(new, "float64") - old for new, old in zip(variables, start, strict=True)]))
    for name, value in found[0][0].items():
        np.testing.assert_allclose(found[1][0][name], value, tolerance)
    for is_trained in (True, False):
        chosen = [at for at, variable in enumerate(variables) if variable.trainable == is_trained]
        expected, actual = (np.concatenate([[0], *(own[at].ravel() for at in chosen)]) for _, own in found)
        assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def step_of(model, data):
    """The step that a model has taken in `fit`, traced."""
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    return jax.jit(model.train_step, donate_argnums=0).trace(tuple([v.value for v in each] for each in groups), data)
