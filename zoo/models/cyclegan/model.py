"""CycleGAN's losses and schedule, as a model that `fit` trains."""

import functools
import inspect
import math
import random
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from zoo.backend import steps
from zoo.engine.multi_pass import LOSS, MultiPassModel, Pass
from zoo.engine.replay import Tensors
from zoo.models.cyclegan.image_pool import ImagePool

LEARNING_RATE, FLAT_EPOCHS, DECAY_EPOCHS = 2e-4, 100, 100
NETWORKS = ("generator_ab", "generator_ba", "discriminator_a", "discriminator_b")

_OTHER = {"a": "b", "b": "a"}
_TERMS = ("adversarial", "cycle", "identity", "discriminator")


def adam() -> keras.Optimizer:
    """The paper's optimizer. Adam treats each weight separately, so one instance can serve all four networks."""
    return keras.optimizers.Adam(LEARNING_RATE, beta_1=0.5, epsilon=1e-8)


def decay(epoch: int, flat_epochs: int = FLAT_EPOCHS, decay_epochs: int = DECAY_EPOCHS) -> float:
    """The share of the learning rate in this epoch, counted from 0. The last epoch's is still above 0."""
    return min(max((flat_epochs + decay_epochs - epoch) / (decay_epochs + 1), 0.0), 1.0)


@keras.saving.register_keras_serializable("zoo")
class CycleGAN(MultiPassModel):
    """Trains any two generators and two discriminators on pairs of batches, (A, B), of images in [-1, 1].

    `generator_ab` turns A into B, and `discriminator_b` judges that. The cycle loss has the weight `lambda_cycle`, and
    the identity loss `lambda_identity` times that. `fit` reports the generators' `loss`, its parts `adversarial_loss`,
    `cycle_loss` and `identity_loss`, and `discriminator_loss`. Each is weighted, and summed over both directions. The
    pools of earlier translations are in host memory, and a `.keras` file leaves them out.
    """

    def __init__(
        self,
        generator_ab: keras.Model,
        generator_ba: keras.Model,
        discriminator_a: keras.Model,
        discriminator_b: keras.Model,
        lambda_cycle: float = 10.0,
        lambda_identity: float = 0.5,
        pool_size: int = 50,
        **kwargs: Any,
    ) -> None:
        for name, weight in (("lambda_cycle", lambda_cycle), ("lambda_identity", lambda_identity)):
            if not 0 <= weight < math.inf:
                raise ValueError(f"{name} must be 0 or more, not {weight!r}.")
        if not isinstance(pool_size, int) or pool_size < 0:
            raise ValueError(f"pool_size must be a whole number, 0 or more, not {pool_size!r}.")
        if lambda_identity and generator_ab.input_shape[-1] != generator_ba.input_shape[-1]:
            raise ValueError("The identity loss needs A and B to have the same channels. Give lambda_identity=0.")
        super().__init__(**kwargs)
        self.generator_ab, self.generator_ba = generator_ab, generator_ba
        self.discriminator_a, self.discriminator_b = discriminator_a, discriminator_b
        self.lambda_cycle, self.lambda_identity, self.pool_size = lambda_cycle, lambda_identity, pool_size
        self.pool_a, self.pool_b = (ImagePool(pool_size, random.getrandbits(32)) for _ in "ab")
        self.means = [keras.metrics.Mean(name=f"{term}_loss") for term in _TERMS]
        self.built = True

    def call(self, inputs: Any, training: bool | None = None) -> tuple[Any, Any]:
        """The translations of (A, B)."""
        real = self.named(inputs)
        return self.generator_ab(real["a"], training=training), self.generator_ba(real["b"], training=training)

    def declared_inputs(self) -> Any:
        return self.generator_ab.inputs[0], self.generator_ba.inputs[0]

    def named(self, data: Any) -> Tensors:
        batches = [ops.convert_to_tensor(x) for x in keras.tree.flatten(data) if x is not None]
        if len(batches) != 2 or not all(len(x.shape) == 4 and keras.backend.is_float_dtype(x.dtype) for x in batches):
            given = ", ".join(f"{keras.backend.standardize_dtype(x.dtype)} {tuple(x.shape)}" for x in batches)
            raise ValueError(f"A CycleGAN takes two batches of images, (A, B), as floats from -1 to 1. It got {given}.")
        return {domain: ops.cast(x, self.variable_dtype) for domain, x in zip("ab", batches, strict=True)}

    def passes(self, training: bool = True) -> Sequence[Pass]:
        """Of a generator's three calls, only the two that form a cycle are alive together."""

        def one_pass(loss: Any, domain: str, *trains: keras.Model, **options: Any) -> Pass:
            return Pass(functools.partial(loss, domain, training), trains, **options)

        cycles = [one_pass(self._cycle, domain, self.generator_ab, self.generator_ba) for domain in "ab"]
        identities = [one_pass(self._identity, domain, self._into(domain)) for domain in "ab" if self.lambda_identity]
        judgements = [
            one_pass(self._judgement, domain, self._judge(domain), on_host={f"fake_{domain}": pool.exchange})
            for domain, pool in (("a", self.pool_a), ("b", self.pool_b))
        ]
        return [*cycles, *identities, *judgements]

    def _cycle(self, source: str, training: bool, values: Tensors) -> Tensors:
        real, target = values[source], _OTHER[source]
        fake = self._into(target)(real, training=training)
        adversarial = _squared(self._judge(target)(fake, training=training), 1)
        cycle = self.lambda_cycle * _absolute(self._into(source)(fake, training=training), real)
        loss = adversarial + cycle + _added(self._into(target))
        return {LOSS: loss, f"fake_{target}": fake, f"adversarial_{source}": adversarial, f"cycle_{source}": cycle}

    def _identity(self, domain: str, training: bool, values: Tensors) -> Tensors:
        same = self._into(domain)(values[domain], training=training)
        loss = self.lambda_cycle * self.lambda_identity * _absolute(same, values[domain])
        return {LOSS: loss, f"identity_{domain}": loss}

    def _judgement(self, domain: str, training: bool, values: Tensors) -> Tensors:
        real, fake = (self._judge(domain)(values[name], training=training) for name in (domain, f"fake_{domain}"))
        loss = (_squared(real, 1) + _squared(fake, 0)) / 2
        return {LOSS: loss + _added(self._judge(domain)), f"discriminator_{domain}": loss}

    def _into(self, domain: str) -> keras.Model:
        return self.generator_ab if domain == "b" else self.generator_ba

    def _judge(self, domain: str) -> keras.Model:
        return self.discriminator_b if domain == "b" else self.discriminator_a

    def report(self, results: Tensors) -> Tensors:
        """Each kind of loss from the results of the passes. "loss" is the generators'."""
        terms = {f"{term}_loss": sum(results.get(f"{term}_{domain}", 0.0) for domain in "ab") for term in _TERMS}
        return {LOSS: sum(terms[f"{term}_loss"] for term in _TERMS[:3]), **terms}

    def losses_on(self, data: Any) -> Tensors:
        """The `report` for a batch, in inference mode and without the pools."""
        values = self.named(data)
        for each in self.passes(training=False):
            values |= each.fn(values)
        return self.report(values)

    @steps.in_place
    def train_step(self, data: Any) -> Tensors:
        gradients, results = self.gradients(data, self.optimizer.scale_loss, self.jit_compile)
        steps.apply(self.optimizer, gradients, self.trainable_weights)
        return self._averaged(self.report(results), data)

    @steps.in_place
    def test_step(self, data: Any) -> Tensors:
        return self._averaged(self.losses_on(data), data)

    @steps.in_place
    def predict_step(self, data: Any) -> Any:
        return self(data, training=False)

    def _averaged(self, losses: Tensors, data: Any) -> Tensors:
        for mean in self.metrics:
            if mean.name in losses:
                mean.update_state(losses[mean.name], sample_weight=ops.shape(self.named(data)["a"])[0])
        return self.get_metrics_result()

    def compile(self, optimizer: Any = None, **options: Any) -> None:
        """With no optimizer, the paper's, whose schedule `fit` then follows. One that is given keeps its own rate."""
        if unused := sorted(name for name in ("loss", "loss_weights", "metrics") if options.get(name) is not None):
            raise ValueError(f"A CycleGAN has its own losses, so compile takes no {unused[0]}.")
        self.is_scheduled = optimizer is None
        super().compile(adam() if optimizer is None else optimizer, **options)

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(super().fit).bind(*args, **kwargs)
        given = call.arguments
        if self.compiled and self.is_scheduled:
            if given.get("epochs", 1) > FLAT_EPOCHS + DECAY_EPOCHS:
                raise ValueError(
                    f"The paper's learning rate reaches 0 after {FLAT_EPOCHS + DECAY_EPOCHS} epochs. "
                    "To train for longer, compile with an optimizer of your own."
                )
            schedule = keras.callbacks.LearningRateScheduler(lambda epoch, _: LEARNING_RATE * decay(epoch))
            given["callbacks"] = [schedule, *keras.tree.flatten(given.get("callbacks") or [])]
        return super().fit(*call.args, **call.kwargs)

    def get_compile_config(self) -> dict[str, Any]:
        if not self.compiled:
            return {}
        own = {"is_scheduled": self.is_scheduled, "has_state": self.optimizer.built}
        return {**super().get_compile_config(), **own}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        options = keras.saving.deserialize_keras_object(config)
        is_scheduled, has_state = options.pop("is_scheduled"), options.pop("has_state")
        self.compile(**options)
        self.is_scheduled = is_scheduled
        if has_state:
            self.optimizer.build(self.trainable_weights)

    def get_config(self) -> dict[str, Any]:
        networks = {name: keras.saving.serialize_keras_object(getattr(self, name)) for name in NETWORKS}
        own = {name: getattr(self, name) for name in ("lambda_cycle", "lambda_identity", "pool_size")}
        return {**keras.Layer.get_config(self), **networks, **own}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CycleGAN":
        return cls(**{**config, **{name: keras.saving.deserialize_keras_object(config[name]) for name in NETWORKS}})


def _squared(scores: Any, target: float) -> Any:
    return ops.mean(ops.square(_wide(scores) - target))


def _absolute(images: Any, wanted: Any) -> Any:
    return ops.mean(ops.abs(_wide(images) - wanted))


def _added(network: keras.Model) -> Any:
    """Its regularisers, and what its layers added in its last call."""
    return sum(ops.sum(_wide(loss)) for loss in network.losses)


def _wide(x: Any) -> Any:
    return ops.cast(x, "float32") if keras.backend.standardize_dtype(x.dtype).endswith("16") else x
