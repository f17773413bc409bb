"""An exported step: a StableHLO module, and what is needed to make up its arguments."""

import dataclasses
import gzip
import json
from pathlib import Path

import numpy as np


@dataclasses.dataclass(frozen=True)
class Tool:
    title: str
    plain: str | None = None  # the tool whose gradients this one's must equal


TOOLS = {
    "stock": Tool("stock Keras"),
    "remat": Tool("`keras.remat`", "stock"),
    "jax": Tool("JAX"),
    "jax-checkpoint": Tool("`jax.checkpoint`", "jax"),
    "torch": Tool("PyTorch"),
    "torch-checkpoint": Tool("PyTorch, checkpointed", "torch"),
    "false": Tool("`checkpoint=False`"),
    "speed": Tool("`checkpoint='speed'`", "false"),
    "true": Tool("`checkpoint=True`", "false"),
    "memory": Tool("`checkpoint='memory'`", "false"),
}


@dataclasses.dataclass(frozen=True)
class Argument:
    """A weight or a batch. Only its moments are stored, so that a step takes little room."""

    seed: int  # the same in every step of one model, which therefore all get the same values
    shape: list[int]
    dtype: str
    mean: float
    deviation: float

    def made_up(self) -> np.ndarray:
        if not self.dtype.startswith("float"):  # tokens, masks and seeds
            return np.full(self.shape, round(self.mean), self.dtype)
        noise = np.random.default_rng(self.seed).standard_normal(self.shape, np.float32)
        return np.asarray(self.mean + self.deviation * noise, self.dtype)


@dataclasses.dataclass(frozen=True)
class Step:
    module: str
    arguments: list[Argument]
    gradients: int  # how many of the results, from the first, are gradients. The others are the variables that change

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps(dataclasses.asdict(self)).encode()))

    @classmethod
    def read(cls, path: Path) -> "Step":
        fields = json.loads(gzip.decompress(path.read_bytes()))
        return cls(**{**fields, "arguments": [Argument(**each) for each in fields["arguments"]]})
