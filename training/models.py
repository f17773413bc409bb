"""Models by what the user calls them: a zoo name, a `keras.applications` name, a `.keras` file, or a run's."""

import contextlib
import difflib
import inspect
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras

import zoo
from training.errors import UserError, explained
from training.flags import Precision, flag
from training.output import console
from training.run import Run
from zoo.blocks import sublayers

_POLICIES = {"float32": "float32", "float16": "mixed_float16", "bfloat16": "mixed_bfloat16"}


def create_model(
    name: str, precision: Precision | None = None, *, compiled: bool = False, **options: Any
) -> keras.Model:
    """The model that `name` stands for. Case matters: densenet121 is the zoo's, and DenseNet121 is Keras's.

    `options` are those of `zoo.create`. A Keras application takes `checkpoint` and its own arguments, and downloads
    weights only if they are asked for. A file takes `checkpoint`, and an `input_shape`, which is left to the caller.
    With no `precision`, a file keeps its own. With `compiled`, it also keeps its optimizer and loss.
    """
    with explained():
        if is_bert(name) and "input_shape" in options:
            raise UserError(f"{name} is a model of text, not of images. It goes with `zoo train text` and --length.")
        if name in zoo.list_models():
            with _building_in(precision):
                return zoo.create(name, **options)
        policy = options.pop("checkpoint", None)
        if name in applications():
            builder = applications()[name]
            _refuse_options(f"keras.applications.{name}", options, known=set(inspect.signature(builder).parameters))
            with _building_in(precision):
                model = builder(**{"weights": None, **options})
        elif name.endswith(".keras"):
            _refuse_options(name, options, known={"input_shape"})
            model = _loaded(Path(name).expanduser(), precision, compiled)
        else:
            raise UserError(_unknown(name))
        return model if policy is None else zoo.checkpoint(model, policy)


def of_run(path: Path) -> keras.Model:
    """A run's model for inference. It has nothing to recompute, but keeps its tiles."""
    try:
        return zoo.checkpoint(keras.models.load_model(path, compile=False, safe_mode=True), False)
    except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
        is_best = path == Run(path.parent).best_path
        way_out = "Restore it from a copy, or give --model last" if is_best else "`zoo train --resume` writes it again"
        raise UserError(f"{path} cannot be loaded. {way_out}.") from error


def is_bert(name: str) -> bool:
    return name.startswith("bert") and name in zoo.list_models()


def applications() -> dict[str, Callable[..., keras.Model]]:
    return {name: value for name, value in vars(keras.applications).items() if inspect.isfunction(value)}


@contextlib.contextmanager
def _building_in(precision: Precision | None) -> Iterator[None]:
    """Layers keep their dtype policy, so the global one is put back."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(_POLICIES[precision or "float32"])
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


def _refuse_options(name: str, options: dict[str, Any], known: set[str]) -> None:
    if unknown := options.keys() - known:
        raise UserError(f"{flag(min(unknown))} does not apply to {name}.")


def _loaded(path: Path, precision: Precision | None, compiled: bool) -> keras.Model:
    if not path.is_file():
        raise UserError(f"There is no file {path}.")
    try:
        model = keras.models.load_model(path.absolute(), compile=compiled, safe_mode=True)
    except Exception as error:  # a damaged archive can fail in any way
        if not compiled:
            raise UserError(f"{path} cannot be loaded: {_cause(error)}") from error
        model = _loaded(path, None, compiled=False)  # which shows whether the model itself is at fault
        console.print(f"The optimizer or loss in {path} cannot be loaded, so the model is taken as uncompiled.")
    if not isinstance(model, keras.Model):
        raise UserError(f"{path} holds a {type(model).__name__}, not a model.")
    if precision is not None:
        for layer in sublayers(model):
            if not isinstance(layer, keras.layers.InputLayer) and layer.variable_dtype == "float32":
                layer.dtype_policy = _POLICIES[precision]
    return model


def _cause(error: Exception) -> str:
    from_python = "Load it in Python, where zoo.checkpoint, zoo.profile and zoo.max_batch_size take it."
    if custom := re.search(r"Could not locate (?:class|function) '([^']+)'", str(error)):
        return f"it needs your own {custom[1]!r}, whose code is not in the file. {from_python}"
    if "safe_mode" in str(error):
        return f"it holds Python code (a Lambda layer), which this command will not run. {from_python}"
    if re.search(r"unexpected keyword argument|Unrecognized keyword arguments", str(error)):
        return f"it has an option that Keras {keras.__version__} lacks. If a newer Keras wrote it, upgrade Keras."
    return f"it is damaged, or was not written by Keras 3's model.save ({type(error).__name__})."


def _unknown(name: str) -> str:
    if Path(name).expanduser().exists() or Path(name).name != name:
        return f"{name} is not a .keras file. Write one with model.save('model.keras')."
    known = [*zoo.list_models(), *applications()]
    near = difflib.get_close_matches(name.lower(), {each.lower() for each in known})
    nearest = [each for lower in near for each in known if each.lower() == lower]
    hint = f" Did you mean {' or '.join(nearest[:3])}?" if nearest else ""
    return f"There is no model {name!r}.{hint} `zoo list` shows the names; a .keras file also works."
