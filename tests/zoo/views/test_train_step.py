"""Models that have a `train_step` and no `call`, as VAEs and GANs do."""

import keras
import pytest
import tensorflow as tf

import zoo
from tests.networks import MODES, activation_peak, assert_close, chain, normal

WIDTH = 32
X = normal(8, WIDTH)


class Autoencoder(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = chain(6, WIDTH), chain(6, WIDTH)
        self.seed = keras.random.SeedGenerator(0)
        self.compile(keras.optimizers.SGD(1.0))

    def train_step(self, x):
        with tf.GradientTape() as tape:
            code = self.encoder(x, training=True) + keras.random.normal(tf.shape(x), seed=self.seed)
            loss = tf.reduce_mean((self.decoder(code, training=True) - x) ** 2)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"error": loss}


class Adversaries(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = chain(6, WIDTH), chain(6, WIDTH)
        self.compile()
        self.optimizers = [keras.optimizers.SGD(1.0), keras.optimizers.SGD(1.0)]

    def train_step(self, x):
        losses = {}
        for network, optimizer, sign in zip((self.critic, self.generator), self.optimizers, (1, -1), strict=True):
            with tf.GradientTape() as tape:
                fake = self.critic(self.generator(x, training=True), training=True)
                losses[str(sign)] = loss = sign * tf.reduce_mean(fake - self.critic(x, training=True))
            gradients = tape.gradient(loss, network.trainable_weights)
            optimizer.apply(gradients, network.trainable_weights)
            x = x + tf.reduce_mean(gradients[0])  # so that the next forward pass follows from this backward pass
        return losses


pytestmark = pytest.mark.parametrize("build", [Autoencoder, Adversaries])


@pytest.mark.parametrize("mode", MODES)
def test_fit_moves_the_weights_as_it_does_the_plain_models(build, mode):
    def moved(policy):
        keras.utils.set_random_seed(0)
        model = zoo.checkpoint(build(), policy)
        model.run_eagerly, model.jit_compile = mode == "eager", mode == "xla"
        start = model.get_weights()
        model.fit(X, batch_size=4, shuffle=False, verbose=0)
        return [after - before for after, before in zip(model.get_weights(), start, strict=True)]

    assert_close(moved(True), moved(False), 1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_verify_compares_the_gradients_that_the_optimizers_get(build, mode):
    model = zoo.checkpoint(build())
    weights = model.get_weights()
    report = zoo.verify(model, X, mode=mode)
    assert report.ok, report
    assert report.replayed_segments > 1
    assert_close(model.get_weights(), weights, 0)

    different = build()
    different.layers[0].layers[1].activation = tf.sin
    assert not zoo.verify(model, X, reference=different, mode=mode).weight_gradients.ok


def test_a_policy_and_a_budget_save_memory(build):
    plain, options = build(), {"input_shape": (WIDTH,)}
    most = activation_peak(plain, 4096, **options)
    assert activation_peak(zoo.checkpoint(plain), 4096, **options) < 0.7 * most
    model = zoo.checkpoint(plain, zoo.Budget(0.7 * most, 4096, **options))
    assert model.plan.extra_passes > 0
    assert zoo.profile(model, 4096, steps=1, **options).peak_bytes <= 0.7 * most
