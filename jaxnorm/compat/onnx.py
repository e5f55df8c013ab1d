"""ONNX operators."""

from typing import Any

from jax import Array

import jaxnorm
from jaxnorm._arguments import as_fraction
from jaxnorm._arguments import Input
from jaxnorm.compat._shared import check_per_channel, divided, leaning_forward, of_rank_at_least, window_size


def lrn(x: Input, size: int, alpha: Input = 1e-4, beta: Input = 0.75, bias: Input = 1.0) -> Array:
    """`LRN`: `x * (bias + alpha / size * sum(x**2))**-beta` over `size` channels.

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
    epsilon: Input = 1e-5,
    momentum: Input = 0.9,
    training_mode: int = 0,
) -> Array | tuple[Array, Array, Array]:
    """`BatchNormalization`: `(x - mean) / sqrt(variance + epsilon) * scale + b`.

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
