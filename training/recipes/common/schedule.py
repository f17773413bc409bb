"""Learning rates as functions of the step, scaled to the length of a run."""

import dataclasses
import math
from typing import Self

from zoo.models.cyclegan import decay

BASE_RATE, BASE_BATCH_SIZE = 0.1, 64
MAX_RATE = 0.8  # linear scaling (Goyal et al., 2017) holds only up to a point
WARMUP_EPOCHS = 5
MAX_ADAM_SCALE = 4


def adam_scale(times: float) -> float:
    """What multiplies Adam's rate when the batch is so many `times` the one that the rate was chosen for."""
    return min(math.sqrt(times), MAX_ADAM_SCALE)


@dataclasses.dataclass(frozen=True)
class StepSchedule:
    """Rises from the DenseNet paper's rate to `peak`, then falls tenfold at each of the `cuts`."""

    peak: float
    warmup_steps: int
    cuts: tuple[int, ...]

    @classmethod
    def scaled(cls, batch_size: int, epochs: int, steps_per_epoch: int, peak: float | None = None) -> Self:
        if peak is None:
            peak = min(BASE_RATE * batch_size / BASE_BATCH_SIZE, MAX_RATE)
        steps = epochs * steps_per_epoch
        warmup_steps = min(WARMUP_EPOCHS * steps_per_epoch, math.ceil(steps / 4)) if peak > BASE_RATE else 0
        return cls(peak, warmup_steps, cuts=(math.ceil(steps * 0.5), math.ceil(steps * 0.75)))

    def __call__(self, step: int) -> float:
        """The rate once `step` steps have been taken."""
        if step < self.warmup_steps:
            return BASE_RATE + (self.peak - BASE_RATE) * step / self.warmup_steps
        return self.peak / 10 ** sum(step >= cut for cut in self.cuts)

    def __str__(self) -> str:
        cap = " (the cap on scaling)" if self.peak == MAX_RATE else ""
        warmup = f", warmed up from {BASE_RATE} over {self.warmup_steps} steps" if self.warmup_steps else ""
        return f"Learning rate {self.peak:g}{cap}{warmup}, cut tenfold after steps {self.cuts[0]} and {self.cuts[1]}."


@dataclasses.dataclass(frozen=True)
class CosineSchedule:
    """Rises to `peak` over a tenth of the run, then falls along half a cosine. No step has rate 0."""

    peak: float
    steps: int

    @property
    def warmup_steps(self) -> int:
        return math.ceil(self.steps / 10)

    def __call__(self, step: int) -> float:
        """The rate once `step` steps have been taken."""
        if step < self.warmup_steps:
            return self.peak * (step + 1) / self.warmup_steps
        return self.peak * (1 + math.cos(math.pi * (step - self.warmup_steps) / (self.steps - self.warmup_steps))) / 2

    def __str__(self) -> str:
        return f"Learning rate {self.peak:.3g}, warmed up over {self.warmup_steps} of {self.steps} steps, then decayed."


@dataclasses.dataclass(frozen=True)
class FlatSchedule:
    """CycleGAN's: flat for half of the epochs, then down in a line. A `peak` above `base` is warmed up to."""

    peak: float
    base: float
    epochs: int
    steps_per_epoch: int

    @property
    def warmup_steps(self) -> int:
        most = math.ceil(self.epochs * self.steps_per_epoch / 10)
        return min(WARMUP_EPOCHS * self.steps_per_epoch, most) if self.peak > self.base else 0

    def __call__(self, step: int) -> float:
        """The rate once `step` steps have been taken."""
        if step < self.warmup_steps:
            return self.base + (self.peak - self.base) * step / self.warmup_steps
        return self.peak * decay(step // self.steps_per_epoch, self.epochs - self.epochs // 2, self.epochs // 2)

    def __str__(self) -> str:
        warmup = f", warmed up over {self.warmup_steps} steps" if self.warmup_steps else ""
        return f"Learning rate {self.peak:.3g}{warmup}, falling after epoch {self.epochs - self.epochs // 2}."
