"""Batch normalization with given statistics, and its five gradients."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxnorm._operations.normalize import normalize
from jaxnorm._plumbing import checks, sharding
from jaxnorm._plumbing.arguments import Axis, Input, Mask, NonNegative, jitted, record
from jaxnorm._plumbing.arrays import Padding, wide_dtype


@record
class BatchNormGrads(NamedTuple):
    """The gradients of `batch_norm`, each with the shape and dtype of its argument.

    `scale` and `offset` are `None` where that argument was.
    """

    x: Array
    mean: Array
    variance: Array
    scale: Array | None
    offset: Array | None


@jitted
def batch_norm(
    x: Input,
    mean: Input,
    variance: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-3,
    axis: Axis = -1,
    mask: Mask | None = None,
) -> Array:
    """Normalize with given statistics, as at inference or in a frozen layer.

        y = (x - mean) / sqrt(variance + epsilon) * scale + offset

    `mean`, `variance`, `scale` and `offset` are each a scalar, or have exactly the shape of the
    channel axes, such as `(C,)`, or have the rank of `x` and broadcast to it, such as `(1, C, 1, 1)`.

    Args:
        x: An array of any shape.
        mean: The mean to subtract.
        variance: The variance to divide by. It is used as given, even if slightly negative.
        scale: The factor, often called gamma or weight. 1 by default.
        offset: The shift, often called beta or bias. 0 by default.
        epsilon: A scalar, 0 or more.
        axis: The channel axis, or a tuple of them. They count in the order that they have in `x`.
        mask: Booleans with the rank of `x` that broadcast to it. False positions come out as 0 and
            get a gradient of 0, whatever they hold.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.batch_norm([[1, 10], [3, 30]], [2, 20], [1, 100], epsilon=0))
        [[-1. -1.]
         [ 1.  1.]]
    """
    x = checks.real(x, "x")
    return _normalized(x.dtype, epsilon, axis, mask, x, mean, variance, scale, offset)


@jitted
def batch_norm_grad(
    x: Input,
    dy: Input,
    mean: Input,
    variance: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-3,
    axis: Axis = -1,
    mask: Mask | None = None,
) -> BatchNormGrads:
    """The five gradients of `batch_norm`: the rule that `jax.grad` runs.

    With `r = (variance + epsilon)**-0.5`, and each sum over the axes along which that argument was
    broadcast:

        dx        = dy * scale * r
        dmean     = -sum(dy * scale * r)
        dvariance = -sum(dy * scale * (x - mean) * r**3) / 2
        dscale    = sum(dy * (x - mean) * r)
        doffset   = sum(dy)

    The other arguments are those of `batch_norm`. The statistics count as independent of `x`; for
    the training gradient, apply `jax.grad` to `batch_norm_train`.

    Args:
        x: The input of `batch_norm`.
        dy: The gradient of the loss with respect to `y`, with the shape of `x`.

    Returns:
        The gradients, each with the shape and dtype of its argument.

    Examples:
        >>> grads = jaxnorm.batch_norm_grad([[1], [4]], [[1], [1]], [2], [4], scale=[3], epsilon=0)
        >>> print(grads.mean, grads.variance, grads.scale, grads.offset)
        [-3.] [-0.1875] [0.5] None
    """
    x = checks.real(x, "x")
    dtype = wide_dtype(x)
    dy = checks.shaped_like(dy, "dy", x, "x").astype(dtype)
    given = {"mean": mean, "variance": variance, "scale": scale, "offset": offset}
    parameters = [None if value is None else checks.real(value, name) for name, value in given.items()]
    function = functools.partial(_normalized, dtype, epsilon, axis, mask)
    return BatchNormGrads(*sharding.pullback_of(function, dy, x, *parameters))


def _normalized(
    dtype: np.dtype,
    epsilon: Input,
    axis: Axis,
    mask: Mask | None,
    x: Array,
    mean: Input,
    variance: Input,
    scale: Input | None,
    offset: Input | None,
) -> Array:
    channels = checks.axes(axis, x)
    statistics = checks.parameter(mean, "mean", x, channels), checks.parameter(variance, "variance", x, channels)
    parameters = checks.parameters(scale, offset, epsilon, x, channels)
    return normalize(None, x, *statistics, *parameters, Padding(checks.mask(mask, x)), dtype=dtype)
