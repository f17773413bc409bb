"""Batch, group and instance norm on a tile, with the statistics of the whole image."""

import functools
from typing import Any

import keras
from keras import layers, ops

from zoo.backend import Tensor, keras_replicas, replicas
from zoo.engine.moments import Norm, spread


def is_norm(layer: Any) -> bool:
    """Whether it may take moments over the positions of an image."""
    is_stock = isinstance(layer, layers.BatchNormalization | layers.GroupNormalization)
    return is_stock or getattr(layer, "streams_as", None) == "instance norm"


def is_live(layer: Any, training: bool | None) -> bool:
    """Whether it does so in this call."""
    return bool(training and layer.trainable) if isinstance(layer, layers.BatchNormalization) else is_norm(layer)


def described(layer: keras.Layer, key: Any, source: Any, level: int, channels: int) -> Norm:
    """Its statistics are a mean and a variance, stacked as (2, batch or 1, channels)."""
    dtype = "float64" if layer.compute_dtype == "float64" else "float32"
    if isinstance(layer, layers.BatchNormalization):
        pool, track = functools.partial(_of_batch, layer), functools.partial(_track, layer)
        return Norm(key, source, level, channels, dtype, pool, track)
    pool = functools.partial(_of_groups, getattr(layer, "groups", channels))
    return Norm(key, source, level, channels, dtype, pool, lambda _: None)


def applied(layer: keras.Layer, x: Tensor, statistics: Tensor) -> Tensor:
    mean, variance = (spread(each, x) for each in ops.unstack(statistics, 2))
    gamma, beta = (getattr(layer, name, None) for name in ("gamma", "beta"))
    scale = ops.rsqrt(variance + layer.epsilon)
    scale = scale if gamma is None else scale * ops.cast(gamma, mean.dtype)
    y = (ops.cast(x, mean.dtype) - mean) * scale
    return ops.cast(y if beta is None else y + ops.cast(beta, mean.dtype), layer.compute_dtype)


def _pooled(means: Tensor, variances: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """The moments of parts of equal size, taken together."""
    mean = ops.mean(means, axis, keepdims=True)
    return mean, ops.mean(variances + ops.square(means - mean), axis, keepdims=True)


def _of_batch(layer: keras.Layer, moments: Tensor) -> Tensor:
    mean, variance = (each[0] for each in _pooled(moments[0], moments[1], 0))
    if keras_replicas.is_synchronized(layer):
        mean, variance = replicas.joined(ops.sum(moments[2, :, 0]), mean, variance)
    return ops.stack([mean, variance])[:, None]


def _of_groups(groups: int, moments: Tensor) -> Tensor:
    channels = moments.shape[-1]
    grouped = [ops.reshape(moments[at], (-1, groups, channels // groups)) for at in (0, 1)]
    whole = ops.stack(_pooled(grouped[0], grouped[1], 2)) + ops.zeros(channels // groups, moments.dtype)
    return ops.reshape(whole, (2, -1, channels))


def _track(layer: keras.Layer, statistics: Tensor) -> None:
    for at, moving in enumerate((layer.moving_mean, layer.moving_variance)):
        moving.assign(moving * layer.momentum + ops.cast(statistics[at, 0], moving.dtype) * (1.0 - layer.momentum))
