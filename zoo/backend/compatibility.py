"""Checks of the private parts of Keras whose change would raise no error by itself.

Each check runs once, when the feature that relies on it is first used. So a newer version that has changed one of them
stops that feature with a clear message, and leaves the others working.
"""

import functools
import inspect
from typing import Any

import keras
from keras.src.backend.common import AutocastScope
from keras.src.backend.common.name_scope import name_scope
from keras.src.models.functional import Functional

_TESTED = "Keras 3.13.2 to 3.16 with TensorFlow 2.18 to 2.22 or JAX 0.10"
_ARGUMENTS = "zoo.Recompute would change the arguments that it passes on"
_TRAINER = next(cls for cls in keras.Model.__mro__ if "compute_loss" in vars(cls))  # its name varies

# For each name: the class whose methods must use it, and what would happen if they did not.
KERAS_NAMES: dict[str, tuple[Any, str]] = {
    "_run_through_graph": (Functional, "checkpointing would save nothing"),
    "_manual_input_spec": (Functional, "a nested model would refuse tiles"),
    "_all_reduce_sum_gradients": (keras.Optimizer.__base__, "tf.distribute would sum the gradients twice"),
    "_moments": (keras.layers.BatchNormalization, "batch norm would not be synchronised"),
    "current_call_ctx": (keras.Layer, "tiles would lose `training` in the backward pass"),
    "autocast_scope": (AutocastScope, "tiles would lose their precision in the backward pass"),
    "stateless_scope": (keras.StatelessScope, "tiles would read the wrong weights"),
    "name_scope_stack": (name_scope, "a model would not be cut between its layers"),
    "_call_signature": (keras.Layer, _ARGUMENTS),
    "_convert_input_args": (keras.Layer, _ARGUMENTS),
    "_allow_non_tensor_positional_args": (keras.Layer, _ARGUMENTS),
    "_compile_loss": (_TRAINER, "measurements would not use the compiled loss"),
    "_compile_metrics": (_TRAINER, "measurements would not count the compiled metrics"),
}


@functools.cache
def require_keras(*names: str) -> None:
    for name in names:
        owner, consequence = KERAS_NAMES[name]
        members = (inspect.unwrap(getattr(member, "fget", member)) for member in vars(owner).values())
        codes = (member.__code__ for member in members if inspect.isfunction(member))
        if not any(name in (*code.co_names, *code.co_consts) for code in codes):
            raise unsupported(f"Keras {keras.__version__} no longer uses {name!r}", consequence)


def unsupported(cause: str, consequence: str) -> RuntimeError:
    return RuntimeError(f"{cause}, so {consequence}. Upgrade recompute-zoo, or install {_TESTED}.")
