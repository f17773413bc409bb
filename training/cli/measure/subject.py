"""The model that a command's flags describe."""

from typing import Any

import keras

from training import models
from training.cli.commands import OnModel
from training.errors import UserError
from zoo.memory import declared_inputs, inputs_for
from zoo.models.bert import Config

_LENGTH = 128


def model_and_shape(flags: OnModel, **options: Any) -> tuple[keras.Model, tuple[int | None, ...] | None]:
    """The model, and the `input_shape` to measure it at."""
    options |= flags.model_options()
    shape = None
    if isinstance(flags.image_size, list):
        options["input_shape"] = (*flags.image_size, 3)
        shape = (*flags.image_size, None)  # a file has its own channels
    if flags.length is not None and (flags.length < 1 or flags.image_size is not None):
        raise UserError("--length must be a whole number above 0, and cannot go with --image-size.")
    if models.is_bert(flags.model):
        shape = (flags.length or _LENGTH,)
        options |= {"max_length": max(shape[0], Config.max_length), "classes": 2}
    elif flags.length is not None:
        shape = (flags.length,)
    if flags.classes is not None:
        options["classes"] = flags.classes
    keras.utils.set_random_seed(0)
    model = models.create_model(flags.model, flags.precision, **options)
    try:
        inputs_for(model, 1, shape)
    except ValueError as error:
        raise UserError(_unfit(flags, declared_inputs(model))) from error
    return model, shape


def _unfit(flags: OnModel, declared: Any) -> str:
    from_python = "zoo.profile and zoo.max_batch_size take a sample of any inputs, in Python."
    if declared is None:
        return f"{flags.model} does not declare its inputs. {from_python}"
    inputs = keras.tree.flatten(declared)
    takes = f"{flags.model} takes " + " and ".join(f"{x.dtype} of shape {x.shape[1:]}" for x in inputs)
    if isinstance(flags.image_size, list):
        return f"{takes}, which --image-size {'x'.join(map(str, flags.image_size))} does not fit. {from_python}"
    if flags.length is not None:
        return f"{takes}, which --length {flags.length} does not fit. {from_python}"
    if any(x.shape[1:] == (None,) for x in inputs):
        return f"{takes}, and memory depends on the sizes that are None. Give --length."
    if any(len(x.shape) == 4 and None in x.shape[1:3] for x in inputs):
        return f"{takes}, and memory depends on the sizes that are None. Give --image-size."
    return f"{takes}, which this command cannot make up. {from_python}"
