"""Optimizers that hold others."""

import keras
from keras.optimizers import SGD, Adam, LossScaleOptimizer


class Wrapper(keras.Optimizer):
    """As users write one: it has no config, and does not list the inner optimizer's variables."""

    def __init__(self, inner):
        super().__init__(1.0)
        self.held = {"inner": [inner]}

    def build(self, variables):
        super().build(variables)
        if not self.held["inner"][0].built:
            self.held["inner"][0].build(variables)

    def scale_loss(self, loss):
        return self.held["inner"][0].scale_loss(loss)

    def apply(self, grads, trainable_variables=None):
        self.held["inner"][0].apply(grads, trainable_variables)


class OlderWrapper(Wrapper):
    """It never goes through `apply`."""

    def apply_gradients(self, grads_and_vars):
        return self.held["inner"][0].apply_gradients(grads_and_vars)


def clipped():
    """Its steps show both a gradient that is too large and one that was clipped too early."""
    return SGD(0.1, 0.9, clipvalue=0.3)


def by_function():
    kernels, others = clipped(), Adam()
    return keras.optimizers.MultiOptimizer(lambda weight: kernels if "kernel" in weight.path else others)


def by_map():
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(Adam(), {".*kernel": clipped()}))


def making_its_own():
    return keras.optimizers.MultiOptimizer(lambda weight: clipped() if "kernel" in weight.path else Adam())


# Each keeps one copy of a kernel, and those with Adam keep two of a bias.
HOLDERS = {
    "scaled": lambda: LossScaleOptimizer(clipped()),
    "wrapper": lambda: Wrapper(clipped()),
    "older wrapper": lambda: OlderWrapper(clipped()),
    "scaled wrapper": lambda: LossScaleOptimizer(Wrapper(clipped())),
    "wrapped scaling": lambda: Wrapper(LossScaleOptimizer(clipped())),
}
if hasattr(keras.optimizers, "MultiOptimizer"):
    HOLDERS |= {
        "multi by function": by_function,
        "multi by map": by_map,
        "multi making its own": making_its_own,
        "scaled multi": lambda: LossScaleOptimizer(by_function()),
        "wrapped multi": lambda: Wrapper(by_map()),
    }
