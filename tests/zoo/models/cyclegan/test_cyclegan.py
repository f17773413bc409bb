"""CycleGAN against a plain implementation of the paper, which shares no code with ours."""

import keras
import numpy as np
import pytest
from keras import ops

import zoo
from tests.backends import ON_JAX, tf
from tests.networks import activation_peak, assert_close, assert_same, precision
from zoo.backend import autodiff, programs
from zoo.memory.trace import trace_step
from zoo.models.cyclegan.image_pool import ImagePool
from zoo.models.cyclegan.model import decay

SMALL = {"filters": 4, "depth": 1}


def images(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (*shape, 3)).astype("float32")


A, B = images(4, 24, 28), images(4, 24, 28, seed=1)


def norm(x):
    centred = x - ops.mean(x, [1, 2], keepdims=True)
    return centred / ops.sqrt(ops.mean(centred**2, [1, 2], keepdims=True) + 1e-5)


def conv(x, weights, pad, stride=1, mode="constant"):
    padded = ops.pad(x, [[0, 0], [pad, pad], [pad, pad], [0, 0]], mode)
    return ops.conv(padded, next(weights), stride, "valid") + next(weights)


def generate(variables, x):
    weights = iter(variables)
    x = ops.relu(norm(conv(x, weights, 3, mode="reflect")))
    for _ in range(2):
        x = ops.relu(norm(conv(x, weights, 1, 2)))
    for _ in range((len(variables) - 12) // 4):
        x += norm(conv(ops.relu(norm(conv(x, weights, 1, mode="reflect"))), weights, 1, mode="reflect"))
    for _ in range(2):  # PyTorch's padding=1, output_padding=1 drops the first row and column of the full result
        full = ops.conv_transpose(x, next(weights), 2, "valid")
        x = ops.relu(norm(full[:, 1:, 1:] + next(weights)))
    return ops.tanh(conv(x, weights, 3, mode="reflect"))


def judge(variables, x):
    weights = iter(variables)
    x = ops.leaky_relu(conv(x, weights, 1, 2), 0.2)
    for stride in (2, 2, 1):
        x = ops.leaky_relu(norm(conv(x, weights, 1, stride)), 0.2)
    return conv(x, weights, 1)


def papers_step(gan, a, b, optimizers):
    """The generators' update and then the discriminators', on copies of the weights."""
    g, f, d_a, d_b = ([keras.Variable(w) for w in network.get_weights()] for network in gan.layers)
    mean = ops.mean

    def of_generators():
        fake_b, fake_a = generate(g, a), generate(f, b)
        adversarial = mean((judge(d_b, fake_b) - 1) ** 2) + mean((judge(d_a, fake_a) - 1) ** 2)
        cycle = 10 * (mean(abs(generate(f, fake_b) - a)) + mean(abs(generate(g, fake_a) - b)))
        identity = 5 * (mean(abs(generate(g, b) - b)) + mean(abs(generate(f, a) - a)))
        total = adversarial + cycle + identity
        losses = {"loss": total, "adversarial_loss": adversarial, "cycle_loss": cycle, "identity_loss": identity}
        return total, (losses, fake_a, fake_b)

    def of_discriminators(fake_a, fake_b):
        sides = ((d_a, a, fake_a), (d_b, b, fake_b))
        judged = sum(mean((judge(d, real) - 1) ** 2) + mean(judge(d, fake) ** 2) for d, real, fake in sides) / 2
        return judged, judged

    def gradients():
        first, (losses, *fakes) = autodiff.gradients_of(of_generators, g + f)
        second, judged = autodiff.gradients_of(lambda: of_discriminators(*fakes), d_a + d_b)
        return first, second, {**losses, "discriminator_loss": judged}

    first, second, losses = programs.trace(gradients, [], False, g + f + d_a + d_b)()
    optimizers[0].apply(first, g + f)
    optimizers[1].apply(second, d_a + d_b)
    return g + f + d_a + d_b, losses


def changes(after, before):
    """Of the kernels. A bias before a norm has no gradient but rounding, which Adam scales up to the full rate."""
    return [np.asarray(new) - old for new, old in zip(after, before, strict=True) if old.ndim > 1]


def test_parameter_counts():
    assert [zoo.create(f"cyclegan_{part}").count_params() for part in ("generator", "discriminator")] == [
        11_378_179,
        2_764_737,
    ]


@pytest.mark.parametrize("optimizer", ["paper", "sgd"])  # Adam's first step would hide a wrong weight on a loss
def test_one_step_equals_the_papers(optimizer):
    gan = zoo.cyclegan(checkpoint=True, **SMALL)
    gan.compile(keras.optimizers.SGD(1.0) if optimizer == "sgd" else None, run_eagerly=not ON_JAX)
    theirs = [
        keras.optimizers.SGD(1.0) if optimizer == "sgd" else keras.optimizers.Adam(2e-4, 0.5, epsilon=1e-8)
        for _ in range(2)
    ]
    before = gan.get_weights()
    expected, losses = papers_step(gan, A[:2], B[:2], theirs)
    assert gan.train_on_batch(A[:2], B[:2], return_dict=True) == pytest.approx(
        {name: float(loss) for name, loss in losses.items()}, rel=1e-4
    )
    ours, expected = changes(gan.get_weights(), before), changes(expected, before)
    for own, other in zip(ours, expected, strict=True):
        assert_close(own, other, 1e-3 if optimizer == "sgd" else 2e-2)


def trained(policy, dropout=0.3, **options):
    """Three steps. A GAN magnifies rounding severalfold with each one."""
    keras.utils.set_random_seed(0)
    gan = zoo.cyclegan(checkpoint=policy, dropout=dropout, pool_size=2, **SMALL)
    gan.compile(keras.optimizers.SGD(1e-3), **options)
    before = gan.get_weights()
    history = gan.fit(A[:3], B[:3], batch_size=1, shuffle=False, verbose=0).history
    assert gan.pool_a.seen == 3
    return changes(gan.get_weights(), before), history


@pytest.fixture(scope="module")
def plain():
    return trained(False)


@pytest.mark.parametrize("policy", [True, *(pytest.param(p, marks=pytest.mark.slow) for p in ("speed", "memory"))])
def test_several_steps_equal_the_plain_models(policy, plain):
    moved, history = trained(policy)
    assert_close(moved, plain[0], 1e-3)
    assert history["discriminator_loss"] == pytest.approx(plain[1]["discriminator_loss"], rel=1e-3)


@pytest.mark.slow
def test_several_steps_under_xla():
    """Its dropout masks are not a graph's."""
    assert_close(trained(True, 0, jit_compile=True)[0], trained(False, 0)[0], 1e-2)


@pytest.mark.parametrize("part", ["generator", "discriminator"])
def test_the_networks_verify_at_any_size(part):
    options = SMALL if part == "generator" else {"filters": 4}
    assert_same(
        zoo.create(f"cyclegan_{part}", checkpoint=True, input_shape=(None, None, 3), **options), images(2, 33, 26)
    )


@pytest.mark.tensorflow
def test_instance_norm_at_second_order():
    def penalty_gradient(fn):
        x = tf.constant(images(2, 5, 4))
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.sin(3 * fn(x) + 1)
            penalty = inner.gradient(y, x) ** 2
        return outer.gradient(penalty, x)

    stock = keras.layers.GroupNormalization(-1, epsilon=1e-5, center=False, scale=False)
    assert_close(zoo.blocks.InstanceNorm()(A), stock(A))
    assert_close(penalty_gradient(zoo.blocks.InstanceNorm()), penalty_gradient(norm), 1e-4)


def test_float16_scales_the_loss_and_survives_saving(tmp_path):
    with precision("mixed_float16"):
        gan = zoo.cyclegan(checkpoint=True, **SMALL)
    gan.run_eagerly, before = True, gan.get_weights()
    gan.optimizer.initial_scale = 2.0**30
    gan.train_on_batch(A, B)
    assert all(np.array_equal(*pair) for pair in zip(before, gan.get_weights(), strict=True))
    gan.optimizer.dynamic_scale.assign(64)
    gan.train_on_batch(A, B)
    assert int(gan.optimizer.iterations) == 1
    gan.save(tmp_path / "gan.keras")
    loaded = keras.models.load_model(tmp_path / "gan.keras")
    assert (float(loaded.optimizer.dynamic_scale), loaded.policy, loaded.is_scheduled) == (64, True, True)
    assert_close(loaded.optimizer.variables, gan.optimizer.variables, 0)
    gan.generator_ba.save(tmp_path / "generator.keras")
    alone = keras.models.load_model(tmp_path / "generator.keras")(B)
    assert alone.dtype == "float32"
    assert_close([alone, loaded.predict((A, B), verbose=0)[1]], [gan.generator_ba(B)] * 2, 1e-2)


@pytest.mark.tensorflow
def test_fit_follows_the_papers_schedule():
    assert [decay(epoch) for epoch in (0, 99, 100, 199, 200)] == pytest.approx([1, 1, 100 / 101, 1 / 101, 0])
    gan = zoo.cyclegan(**SMALL)
    gan.run_eagerly = True
    data = tf.data.Dataset.from_tensors((A[:1], B[:1]))
    history = gan.fit(data, initial_epoch=149, epochs=150, validation_data=data, verbose=0).history
    assert history["learning_rate"] == pytest.approx([2e-4 * 51 / 101])
    assert history["val_cycle_loss"][0] < history["cycle_loss"][0]
    with pytest.raises(ValueError, match="reaches 0 after 200"):
        gan.fit(data, epochs=201)


def test_the_pool_returns_old_images_half_of_the_time():
    pool = ImagePool(50, seed=0)
    shown = pool.exchange(np.arange(2050.0))
    assert shown[:50].tolist() == list(range(50))
    assert 0.45 < np.mean(shown[50:] < np.arange(50, 2050)) < 0.55
    assert len(set(shown[50:]) | set(pool.images)) == 2050  # nothing is lost, or comes back twice
    assert pool.exchange(np.ones((20, 3))).shape == (20, 3)


@pytest.mark.slow
def test_the_peak_is_that_of_one_cycle_and_a_budget_knows_it():
    options = {"filters": 8, "depth": 3, "input_shape": (64, 64, 3)}
    gan, generator = zoo.cyclegan(**options), activation_peak(zoo.cyclegan_generator(**options), 24)
    step = trace_step(gan, None)  # as the search for a batch size traces it
    plain = step.measure(24, steps=1).peak_bytes - step.held_bytes
    assert plain < 3 * generator  # six calls
    budget = int(0.8 * plain)
    fitted = zoo.checkpoint(gan, zoo.Budget(budget, batch_size=24))
    assert zoo.profile(fitted, 24, steps=1).peak_bytes <= budget


@pytest.mark.parametrize(("height", "width", "strip_pixels"), [(37, 22, 200), (9, 30, 1), (2, 7, 5)])
def test_strips_give_the_whole_images_translation(height, width, strip_pixels):
    generator = zoo.cyclegan_generator(filters=4, depth=1, dropout=0.5)
    image = images(height, width) * np.linspace(0, 1, height, dtype="float32")[:, None, None]
    whole = zoo.translate(generator, image)
    assert whole.shape == image.shape
    assert_close(zoo.translate(generator, image, strip_pixels), whole, 1e-3 if height < 5 else 1e-4)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: zoo.cyclegan(input_shape=(16, 16, 3), **SMALL), "at least 24"),
        (lambda: zoo.cyclegan(pool_size=-1, **SMALL), "pool_size"),
        (lambda: zoo.cyclegan_generator(depth=0), "depth must be"),
        (lambda: zoo.cyclegan(**SMALL).train_on_batch(A.astype("uint8"), B), "floats from -1 to 1"),
        (lambda: zoo.cyclegan(**SMALL).compile(loss="mse"), "its own losses"),
        (lambda: zoo.translate(zoo.cyclegan_generator(**SMALL), A), "one image"),
    ],
)
def test_bad_input_is_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()
