"""Training recipes and the `zoo` command. Importing this package does not import TensorFlow."""

from training.api import evaluate, export, predict, train
from training.errors import Interrupted, UserError
from training.run import Run

__all__ = ["Interrupted", "Run", "UserError", "evaluate", "export", "predict", "train"]
