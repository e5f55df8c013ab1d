"""ONNX operators. Each docstring names the opsets that it follows."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxnorm
from jaxnorm._plumbing import checks
from jaxnorm._plumbing.arguments import Input, Scalar, as_fraction, as_integers, as_numbers
from jaxnorm.compat import torch
from jaxnorm.compat._shared import (
    check_per_channel,
    divided,
    from_the_right,
    leaning_forward,
    of_rank_at_least,
    window_size,
)


def lrn(x: Input, size: int, alpha: Scalar = 1e-4, beta: Scalar = 0.75, bias: Scalar = 1.0) -> Array:
    """`LRN` (opsets 1 and 13): `x * (bias + alpha / size * sum(x**2))**-beta` over `size` channels.

    `x` has shape `(N, C, ...)`, and so has the result. An even window reaches further forward.
    cuDNN's LRN is the same, with a default bias of 2.

    Examples:
        >>> print(onnx.lrn([[[1], [2], [3], [4]]], 2, 2, 1).ravel())
        [0.1667 0.1429 0.1154 0.2353]
    """
    x, size = of_rank_at_least(x, "x", 2), window_size(size, "size")
    return jaxnorm.lrn(x, depth_radius=leaning_forward(size), bias=bias, alpha=divided(alpha, size), beta=beta, axis=1)


def batch_normalization(
    x: Input,
    scale: Input,
    b: Input,
    input_mean: Input,
    input_var: Input,
    epsilon: Scalar = 1e-5,
    momentum: Scalar = 0.9,
    training_mode: int = 0,
) -> Array | tuple[Array, Array, Array]:
    """`BatchNormalization`: `(x - mean) / sqrt(variance + epsilon) * scale + b`.

    It follows opsets 14 and 15, and at inference 9 too.
    `x` has shape `(N, C, ...)`, or `(N,)` for one channel, and the other arrays `(C,)`. In training,
    `momentum` is the weight of the old value, and the running variance takes the batch's biased one.

    Returns:
        `Y`, or with `training_mode=1` the operator's three outputs `(Y, running_mean, running_var)`.

    Examples:
        >>> y, mean, variance = onnx.batch_normalization([[1], [5]], [1], [0], [0], [1], training_mode=1)
        >>> print(y.ravel(), mean, variance)
        [-1.  1.] [0.3] [1.3]
    """
    x = of_rank_at_least(x, "x", 1)
    batch = x if x.ndim > 1 else x[:, None]
    check_per_channel(batch.shape[1], scale=scale, b=b, input_mean=input_mean, input_var=input_var)
    running: Any = (input_mean, input_var)
    decay = as_fraction(momentum, "momentum")
    y, running = jaxnorm.batch_norm_step(
        batch, running, training=bool(training_mode), decay=decay, scale=scale, offset=b, epsilon=epsilon, axis=1
    )
    y = y.reshape(x.shape)
    return (y, running.mean, running.variance) if training_mode else y


def layer_normalization(
    x: Input,
    scale: Input,
    b: Input | None = None,
    axis: int = -1,
    epsilon: Scalar = 1e-5,
    stash_type: int = 1,
    *,
    with_statistics: bool = False,
) -> Array | tuple[Array, Array, Array]:
    """`LayerNormalization` (opset 17), over the axes from `axis` to the last. `scale` and `b` broadcast to `x`.

    `stash_type` may name any float type. The statistics are float32 all the same, or float64 if `x` is.

    Returns:
        `Y`, or `with_statistics` the operator's three outputs `(Y, Mean, InvStdDev)`.

    Examples:
        >>> print(*onnx.layer_normalization([[1, 5]], [1, 10], with_statistics=True))
        [[-1. 10.]] [[3.]] [[0.5]]
    """
    _check_stash_type(stash_type)
    x, axes = _from_axis(x, axis)
    scale, b = from_the_right(scale, "scale", x), from_the_right(b, "b", x)
    y = jaxnorm.layer_norm(x, scale=scale, offset=b, epsilon=epsilon, axis=axes)
    if not with_statistics:
        return y
    mean, variance, _ = (jnp.expand_dims(field, axes) for field in jaxnorm.batch_moments(x, axis=range(axes[0])))
    return y, mean, lax.rsqrt(variance + epsilon)


def rms_normalization(x: Input, scale: Input, axis: int = -1, epsilon: Scalar = 1e-5, stash_type: int = 1) -> Array:
    """`RMSNormalization` (opset 23), with the shapes of `layer_normalization`. The result has the dtype of `scale`.

    Examples:
        >>> print(onnx.rms_normalization([[1, 7]], [1, 10]))
        [[ 0.2 14. ]]
    """
    _check_stash_type(stash_type)
    x, axes = _from_axis(x, axis)
    factor = checks.real(from_the_right(scale, "scale", x), "scale")
    x = x.astype(factor.dtype) if factor.dtype.itemsize > x.dtype.itemsize else x
    return jaxnorm.rms_norm(x, scale=factor, epsilon=epsilon, axis=axes).astype(factor.dtype)


def group_normalization(
    x: Input, scale: Input, bias: Input, num_groups: int, epsilon: Scalar = 1e-5, stash_type: int = 1
) -> Array:
    """`GroupNormalization`, for `x` of shape `(N, C, ...)`.

    `scale` and `bias` have shape `(C,)`, as from opset 21, or `(num_groups,)`, as in opset 18.

    Examples:
        >>> print(onnx.group_normalization([[1, 3, 10, 30]], [1, 2], [0, 0], 2))
        [[-1.  1. -2.  2.]]
    """
    _check_stash_type(stash_type)
    x = of_rank_at_least(x, "x", 2)
    scale, bias = as_numbers(scale, "scale"), as_numbers(bias, "bias")
    if np.shape(scale) == np.shape(bias) == (num_groups,) and x.shape[1] % num_groups == 0:
        scale, bias = (jnp.repeat(jnp.asarray(array), x.shape[1] // num_groups) for array in (scale, bias))
    check_per_channel(x.shape[1], scale=scale, bias=bias)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


def instance_normalization(x: Input, scale: Input, b: Input, epsilon: Scalar = 1e-5) -> Array:
    """`InstanceNormalization` (opsets 6 and 22). `x` has shape `(N, C, ...)`, and `scale` and `b` `(C,)`.

    Examples:
        >>> print(onnx.instance_normalization([[[1, 3]]], [2], [10]))
        [[[ 8. 12.]]]
    """
    x = of_rank_at_least(x, "x", 3)
    check_per_channel(x.shape[1], scale=scale, b=b)
    return jaxnorm.instance_norm(x, scale=scale, offset=b, epsilon=epsilon, axis=1)


def _check_stash_type(stash_type: int) -> None:
    if stash_type not in (1, 10, 11, 16):
        raise ValueError(f"stash_type must be one of ONNX's float types 1, 10, 11 and 16, got {stash_type!r}.")


def _from_axis(x: Input, axis: int) -> tuple[Array, tuple[int, ...]]:
    array = checks.real(as_numbers(x, "x"), "x")
    return array, tuple(range(checks.axes(as_integers(axis, "axis"), array)[0], array.ndim))
