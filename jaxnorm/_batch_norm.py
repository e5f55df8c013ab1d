"""Batch normalization with given statistics, and its five gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _checks, _sharding
from jaxnorm._arguments import jitted
from jaxnorm._checks import widen
from jaxnorm._derivatives import with_gradient
from jaxnorm._tuning import sum_pair
from jaxnorm._types import Axes, Axis, Input


class BatchNormGrads(NamedTuple):
    """The gradients of `batch_norm`, each with the shape and dtype of its argument.

    `scale` and `offset` are `None` where that argument was.
    """

    x: Array
    mean: Array
    variance: Array
    scale: Array | None
    offset: Array | None


def masked(values: Array, mask: Array | None) -> Array:
    """Zero the padding by selection: a product would let NaN through."""
    return values if mask is None else jnp.where(mask, values, 0)


def _backward(
    _: np.dtype, dy: Array, x: Array, mean: Array, variance: Array, scale: Array, offset: Array, mask: Array | None
) -> tuple[Array | None, ...]:
    shared = tuple(axis for axis, size in enumerate(mean.shape) if size == 1)
    r = lax.rsqrt(variance)
    valid_dy = masked(widen(dy), mask)
    doffset, dy_centred = sum_pair(valid_dy, valid_dy * masked(widen(x) - mean, mask), shared, source=dy.dtype)
    dx = masked(valid_dy * (scale * r), mask)
    dmean = -doffset * (scale * r)
    dscale = dy_centred * r
    dvariance = -0.5 * dscale * (scale * r) * r
    return dx.astype(x.dtype), dmean, dvariance, dscale, doffset, None


@with_gradient(_backward)
def _forward(
    dtype: np.dtype, x: Array, mean: Array, variance: Array, scale: Array, offset: Array, mask: Array | None
) -> Array:
    """The four parameters have one shape, and `variance` includes epsilon."""
    # Subtract first: folding the mean into the offset would cancel badly when the mean is large.
    return masked((widen(x) - mean) * (scale * lax.rsqrt(variance)) + offset, mask).astype(dtype)


def affine(scale: Input | None, offset: Input | None, x: Array, channels: Axes) -> tuple[Array, Array]:
    """The checked scale and offset, which default to 1 and 0."""
    return (
        _checks.parameter(1.0 if scale is None else scale, "scale", x, channels),
        _checks.parameter(0.0 if offset is None else offset, "offset", x, channels),
    )


def normalize(
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array,
    offset: Array,
    epsilon: Array,
    mask: Array | None,
    dtype: np.dtype,
) -> Array:
    """`batch_norm` of checked arguments, rounded to `dtype`."""
    x, mean, variance, scale, offset, epsilon, mask = _sharding.align(x, mean, variance, scale, offset, epsilon, mask)
    mean, variance, scale, offset = (
        _sharding.like(parameter, x) for parameter in jnp.broadcast_arrays(mean, variance + epsilon, scale, offset)
    )
    return _forward(dtype, x, mean, variance, scale, offset, mask)


@jitted()
def batch_norm(
    x: Input,
    mean: Input,
    variance: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: Input = 1e-3,
    axis: Axis = -1,
    mask: Input | None = None,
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
    x = _checks.real(x, "x")
    channels = _checks.axes(axis, x)
    return normalize(
        x,
        _checks.parameter(mean, "mean", x, channels),
        _checks.parameter(variance, "variance", x, channels),
        *affine(scale, offset, x, channels),
        _checks.scalar(epsilon, "epsilon", x),
        _checks.mask(mask, x),
        x.dtype,
    )


@jitted()
def batch_norm_grad(
    x: Input,
    dy: Input,
    mean: Input,
    variance: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: Input = 1e-3,
    axis: Axis = -1,
    mask: Input | None = None,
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
    x = _checks.real(x, "x")
    dy = _checks.shaped_like(dy, "dy", x, "x").astype(_checks.wide_dtype(x))
    given = {"mean": mean, "variance": variance, "scale": scale, "offset": offset}
    parameters = {name: None if value is None else _checks.real(value, name) for name, value in given.items()}
    x, dy = _sharding.align(x, dy)

    def forward(x: Array, parameters: dict) -> Array:
        return batch_norm(widen(x), **parameters, epsilon=epsilon, axis=axis, mask=mask)

    y, pullback = jax.vjp(forward, x, parameters)
    dx, gradients = pullback(_sharding.align(y, dy)[1])
    return BatchNormGrads(dx, **gradients)
