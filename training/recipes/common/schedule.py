"""Learning rates as functions of the step, scaled to the length of a run."""

import dataclasses
import math
from collections.abc import Callable

from zoo.models.cyclegan import decay

BASE_RATE, BASE_BATCH_SIZE = 0.1, 64
MAX_RATE = 0.8  # linear scaling (Goyal et al., 2017) holds only up to a point
WARMUP_EPOCHS = 5
MAX_ADAM_SCALE = 4


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A linear rise from `start` to `peak`, and then the share of the peak that `fall` gives for each step."""

    start: float
    peak: float
    warmup_steps: int
    fall: Callable[[int], float]
    how_it_falls: str

    def __call__(self, step: int) -> float:
        """The rate once `step` steps have been taken."""
        if step < self.warmup_steps:
            return self.start + (self.peak - self.start) * step / self.warmup_steps
        return self.peak * self.fall(step)

    def __str__(self) -> str:
        warmup = f", warmed up over {self.warmup_steps} steps" if self.warmup_steps else ""
        return f"Learning rate {self.peak:.3g}{warmup}, {self.how_it_falls}."


def adam_scale(times: float) -> float:
    """What multiplies Adam's rate when the batch is so many `times` the one that the rate was chosen for."""
    return min(math.sqrt(times), MAX_ADAM_SCALE)


def stepped(batch_size: int, epochs: int, steps_per_epoch: int, peak: float | None = None) -> Schedule:
    """DenseNet's: it rises from the paper's rate, and falls tenfold at a half and at three quarters of the run."""
    peak, steps = peak or min(BASE_RATE * batch_size / BASE_BATCH_SIZE, MAX_RATE), epochs * steps_per_epoch
    warmup = min(WARMUP_EPOCHS * steps_per_epoch, math.ceil(steps / 4)) if peak > BASE_RATE else 0
    first, second = math.ceil(steps * 0.5), math.ceil(steps * 0.75)
    words = f"cut tenfold after steps {first} and {second}"
    return Schedule(BASE_RATE, peak, warmup, lambda step: 0.1 ** ((step >= first) + (step >= second)), words)


def cosine(peak: float, steps: int) -> Schedule:
    """It rises over a tenth of the run, and falls along half a cosine. No step has rate 0."""
    top = math.ceil(steps / 10)
    angles = math.pi / max(steps - top, 1)
    return Schedule(peak / top, peak, top - 1, lambda at: (1 + math.cos(max(at - top, 0) * angles)) / 2, "then decayed")


def flat(peak: float, base: float, epochs: int, steps_per_epoch: int) -> Schedule:
    """CycleGAN's: flat for half of the epochs, then down in a line. A `peak` above `base` is warmed up to."""
    warmup = min(WARMUP_EPOCHS * steps_per_epoch, math.ceil(epochs * steps_per_epoch / 10)) if peak > base else 0
    level = epochs - epochs // 2
    words = f"falling after epoch {level}"
    return Schedule(base, peak, warmup, lambda step: decay(step // steps_per_epoch, level, epochs // 2), words)
