"""Steps that both a job's workers and a test's own process take."""

import keras
import numpy as np
import tensorflow as tf

import zoo
from tests.networks import normal, precision
from training.recipes.common.trainer import Update
from zoo.memory import StepSpec


def dense_steps(cluster, policy):
    """The weights of a synchronised dense block after two steps in float64, where rounding hides nothing."""
    keras.utils.set_random_seed(0)
    with cluster.scope(), precision("float64"):
        layers = [keras.Input((4, 4, 3)), zoo.blocks.Conv(4, 1), zoo.blocks.DenseBlock(2, 2), zoo.blocks.BatchNorm()]
        model = zoo.checkpoint(zoo.distribute.synchronize_norms(keras.Sequential(layers)), policy)
        spec = StepSpec(optimizer=keras.optimizers.SGD(), loss=lambda _, outputs: tf.sin(outputs + 1))
        update = Update(model, spec, cluster)
    for seed in range(2):
        update([[normal(4, 4, 4, 3, seed=seed).astype("float64")[cluster.share.rows(4)]]], 0.5)
    return np.concatenate([weight.ravel() for weight in model.get_weights()]).tolist()
