"""A view of a model whose entry points run their plans, and the way back."""

import dataclasses
import functools
from typing import Any

import keras

from zoo.backend import keras_private, keras_views
from zoo.engine.graph import is_foreign
from zoo.engine.multi_pass import MultiPassModel, Pass
from zoo.views.plans import CALL, TRAIN_STEP, Plans, pass_name

_REPLACED = (CALL, TRAIN_STEP, "passes")


def planned(plain: keras.Model, cls: type, plans: Plans) -> Any:
    """A view of `plain`, of the class `cls`, whose entry points run their plans."""
    if keras_private.functional_of(plain):
        model = keras_views.with_graph_runner(plain, plans.run_graph, cls)
    else:
        # Keras would count the added losses of a layer twice if it met both that layer and a view of it.
        inner = {each for child in keras_private.children(plain) for each in keras_private.sublayers(child)[1:]}
        view_of = functools.cache(lambda layer: layer if layer in inner else _view_of(plans, layer))
        model = keras_views.with_children(plain, cls, view_of)
    if isinstance(model, MultiPassModel):
        passes = model.passes

        def planned_passes(*args: Any, **kwargs: Any) -> list[Pass]:
            found = enumerate(passes(*args, **kwargs))
            return [dataclasses.replace(each, fn=plans.wrap(pass_name(i), each.fn)) for i, each in found]

        model.__dict__["passes"] = planned_passes
    name = CALL if keras_private.has_call(plain) else TRAIN_STEP
    vars(model)[name] = plans.wrap(name, getattr(model, name))
    return model


def unplanned(model: keras.Model, source: keras.Model) -> Any:
    """The inverse of `planned`: a view of `model` that runs as `source` does."""
    if keras_private.functional_of(model):
        plain = keras_views.with_graph_runner(model, None, type(source))
    else:
        plain = keras_views.with_children(
            model, type(source), lambda layer: getattr(type(layer), "_viewed_layer", lambda: layer)()
        )
    for name in _REPLACED:
        vars(plain).pop(name, None)
        if name in vars(source):
            vars(plain)[name] = vars(source)[name]
    return plain


def _view_of(plans: Plans, layer: keras.Layer) -> keras.Layer:
    """The layer, as an entry point. One of Keras's simple layers has nothing inside to cut."""
    if not (keras_private.children(layer) or is_foreign(layer)):
        return layer
    base: Any = type(layer)
    members = {"call": plans.wrap(layer.name, base.call, layer), "_viewed_layer": lambda: layer}
    return keras_views.alias(layer, type(base.__name__, (base,), {**members, "__module__": base.__module__}))
