"""PyTorch's `torch.nn.functional`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

import jaxnorm
from jaxnorm import RunningStats
from jaxnorm._plumbing.arguments import Axis, Input, Scalar, as_fraction, as_integers, as_numbers
from jaxnorm._plumbing.arrays import wide_dtype
from jaxnorm.compat._shared import check_per_channel, divided, leaning_back, of_rank_at_least, window_size


def local_response_norm(input: Input, size: int, alpha: Scalar = 1e-4, beta: Scalar = 0.75, k: Scalar = 1.0) -> Array:
    """`F.local_response_norm`: `x * (k + alpha / size * sum(x**2))**-beta` over `size` channels.

    `input` has shape `(N, C, ...)` and rank 3 or more, and the result has its shape. An even window
    reaches further back.

    Examples:
        >>> print(torch.local_response_norm([[[1], [2], [3], [4]]], 2, 2, 1).ravel())
        [0.5    0.3333 0.2143 0.1538]
    """
    x, size = of_rank_at_least(input, "input", 3), window_size(size, "size")
    return jaxnorm.lrn(x, depth_radius=leaning_back(size), bias=k, alpha=divided(alpha, size), beta=beta, axis=1)


def batch_norm(
    input: Input,
    running_mean: Input | None,
    running_var: Input | None,
    weight: Input | None = None,
    bias: Input | None = None,
    training: bool = False,
    momentum: Scalar = 0.1,
    eps: Scalar = 1e-5,
) -> tuple[Array, RunningStats]:
    """`F.batch_norm`: `(x - mean) / sqrt(variance + eps) * weight + bias`.

    `input` has shape `(N, C, ...)` and the other arrays `(C,)`. In training, `momentum` is the
    weight of the new value, and the running variance takes the batch's unbiased one.

    Returns:
        `y`, and the running statistics that PyTorch would have updated in place. If they were
        `None`, which training allows, both fields are `None`.

    Examples:
        >>> y, running = torch.batch_norm([[1], [3]], [0], [1], training=True)
        >>> print(y.ravel(), *running)
        [-1.  1.] [0.2] [1.1]
    """
    x = of_rank_at_least(input, "input", 2)
    check_per_channel(x.shape[1], running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if training and all(size == 1 for size in (x.shape[0], *x.shape[2:])):
        raise ValueError(f"Training needs more than 1 value for each channel, got input of shape {x.shape}.")
    running: Any = (running_mean, running_var)
    if training and running_mean is None and running_var is None:
        return jaxnorm.batch_norm_train(x, scale=weight, offset=bias, epsilon=eps, axis=1)[0], RunningStats(*running)
    if running_mean is None or running_var is None:
        raise ValueError("running_mean and running_var must both be given. Only training allows both to be None.")
    decay = 1 - as_fraction(momentum, "momentum") if training else 1.0
    return jaxnorm.batch_norm_step(
        x, running, training=training, decay=decay, unbiased=True, scale=weight, offset=bias, epsilon=eps, axis=1
    )


def layer_norm(
    input: Input, normalized_shape: Axis, weight: Input | None = None, bias: Input | None = None, eps: Scalar = 1e-5
) -> Array:
    """`F.layer_norm`, over the last axes, whose sizes `normalized_shape`, `weight` and `bias` have.

    Examples:
        >>> print(torch.layer_norm([[1, 3]], (2,), [1, 2]))
        [[-1.  2.]]
    """
    x = as_numbers(input, "input")
    axes = _trailing_axes(x, normalized_shape, weight=weight, bias=bias)
    return jaxnorm.layer_norm(x, scale=weight, offset=bias, epsilon=eps, axis=axes)


def rms_norm(input: Input, normalized_shape: Axis, weight: Input | None = None, eps: Scalar | None = None) -> Array:
    """`F.rms_norm`, with the shapes of `layer_norm`. `eps=None` is the machine epsilon of float32, or float64.

    Examples:
        >>> print(torch.rms_norm([[1, 7]], (2,)))
        [[0.2 1.4]]
    """
    x = jnp.asarray(as_numbers(input, "input"))
    eps = float(jnp.finfo(wide_dtype(x)).eps) if eps is None else eps
    return jaxnorm.rms_norm(x, scale=weight, epsilon=eps, axis=_trailing_axes(x, normalized_shape, weight=weight))


def group_norm(
    input: Input, num_groups: int, weight: Input | None = None, bias: Input | None = None, eps: Scalar = 1e-5
) -> Array:
    """`F.group_norm`. `input` has shape `(N, C, ...)`, and `weight` and `bias` `(C,)`.

    Examples:
        >>> print(torch.group_norm([[1, 3, 10, 30]], 2))
        [[-1.  1. -1.  1.]]
    """
    x = of_rank_at_least(input, "input", 2)
    check_per_channel(x.shape[1], weight=weight, bias=bias)
    # With an axis of length 1 added, groups of one value are accepted, as in PyTorch.
    y = jaxnorm.group_norm(
        x if x.ndim > 2 else x[..., None], num_groups, scale=weight, offset=bias, epsilon=eps, axis=1
    )
    return y.reshape(x.shape)


def instance_norm(
    input: Input,
    running_mean: Input | None = None,
    running_var: Input | None = None,
    weight: Input | None = None,
    bias: Input | None = None,
    use_input_stats: bool = True,
    momentum: Scalar = 0.1,
    eps: Scalar = 1e-5,
) -> tuple[Array, RunningStats]:
    """`F.instance_norm`. `input` has shape `(N, C, ...)`, and the other arrays `(C,)`.

    Returns:
        `y`, and the running statistics as `batch_norm` returns them. They move towards the batch's average of
        each example's mean and unbiased variance.

    Examples:
        >>> y, running = torch.instance_norm([[[1, 3]], [[10, 30]]], [0], [1])
        >>> print(y.ravel(), *running)
        [-1.  1. -1.  1.] [1.1] [11.]
    """
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    x = of_rank_at_least(input, "input", 3)
    check_per_channel(x.shape[1], running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    if all(size == 1 for size in x.shape[2:]):
        raise ValueError(f"Each channel of an example needs more than 1 value, got input of shape {x.shape}.")
    y = jaxnorm.instance_norm(x, scale=weight, offset=bias, epsilon=eps, axis=1)
    running: Any = (running_mean, running_var)
    if running_mean is None and running_var is None:
        return y, RunningStats(*running)
    average = jaxnorm.Moments(*(field.mean(0) for field in jaxnorm.batch_moments(x, axis=(0, 1))))
    return y, jaxnorm.update_running(running, average, decay=1 - as_fraction(momentum, "momentum"), unbiased=True)


def _trailing_axes(x: Array, normalized_shape: Axis, **parameters: Input | None) -> tuple[int, ...]:
    sizes = as_integers(normalized_shape, "normalized_shape")
    sizes = sizes if isinstance(sizes, tuple) else (sizes,)
    if not sizes or x.shape[-len(sizes) :] != sizes:
        raise ValueError(f"normalized_shape must be the end of the input's shape {x.shape}, got {sizes}.")
    for name, value in parameters.items():
        if value is not None and (shape := as_numbers(value, name).shape) != sizes:
            raise ValueError(f"{name} must have the shape normalized_shape, {sizes}, got {shape}.")
    return tuple(range(-len(sizes), 0))
