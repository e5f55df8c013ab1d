"""PyTorch's `torch.nn.functional`."""

from typing import Any

from jax import Array

import jaxnorm
from jaxnorm import RunningStats
from jaxnorm._arguments import as_fraction
from jaxnorm._arguments import Input
from jaxnorm.compat._shared import check_per_channel, divided, leaning_back, of_rank_at_least, window_size


def local_response_norm(input: Input, size: int, alpha: Input = 1e-4, beta: Input = 0.75, k: Input = 1.0) -> Array:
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
    momentum: Input = 0.1,
    eps: Input = 1e-5,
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
