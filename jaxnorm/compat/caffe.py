"""Caffe's layers."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

import jaxnorm
from jaxnorm._plumbing.arguments import Input, Scalar, as_numbers
from jaxnorm.compat._shared import check_per_channel, divided, of_rank, of_rank_at_least, window_size


def lrn(
    x: Input,
    local_size: int = 5,
    alpha: Scalar = 1.0,
    beta: Scalar = 0.75,
    k: Scalar = 1.0,
    norm_region: str = "ACROSS_CHANNELS",
) -> Array:
    """The `LRN` layer: `x * (k + alpha / n * sum(x**2))**-beta`.

    `x` has shape `(N, C, H, W)`, and so has the result. `local_size` is odd. `"ACROSS_CHANNELS"` sums
    over `n = local_size` channels. `"WITHIN_CHANNEL"` sums over a square of `n = local_size**2`
    pixels and, as Caffe's own engine does, uses `k = 1` whatever is given.

    Examples:
        >>> print(caffe.lrn(np.ones((1, 1, 2, 3)), 3, 9, 1, norm_region="WITHIN_CHANNEL")[0, 0])
        [[0.2    0.1429 0.2   ]
         [0.2    0.1429 0.2   ]]
    """
    x, size = of_rank(x, "x", 4), window_size(local_size, "local_size")
    if size % 2 == 0:
        raise ValueError(f"local_size must be odd, as in Caffe, got {size}.")
    if norm_region == "ACROSS_CHANNELS":
        return jaxnorm.lrn(x, depth_radius=size // 2, bias=k, alpha=divided(alpha, size), beta=beta, axis=1)
    if norm_region == "WITHIN_CHANNEL":
        return jaxnorm.lrn(x, depth_radius=size // 2, alpha=divided(alpha, size**2), beta=beta, axis=(2, 3))
    raise ValueError(f"norm_region must be 'ACROSS_CHANNELS' or 'WITHIN_CHANNEL', got {norm_region!r}.")


def batch_norm(x: Input, mean_sum: Input, variance_sum: Input, scale_factor: Input, eps: Scalar = 1e-5) -> Array:
    """The `BatchNorm` layer at inference, from its three blobs: `(x - mean) / sqrt(variance + eps)`.

    `x` has shape `(N, C, ...)`, and so has the result. The first two blobs have shape `(C,)`. Divided
    by the third, which holds one value, they are the mean and the variance; if it is 0, both are 0.
    Caffe keeps the scale and offset in a separate `Scale` layer.

    Examples:
        >>> print(caffe.batch_norm([[5, 5]], [10, 20], [40, 10], [10], eps=0))
        [[2. 3.]]
    """
    x, factor = of_rank_at_least(x, "x", 2), as_numbers(scale_factor, "scale_factor")
    check_per_channel(x.shape[1], mean_sum=mean_sum, variance_sum=variance_sum)
    if factor.size != 1:
        raise ValueError(f"scale_factor must hold one value, got shape {factor.shape}.")

    def average(blob: Input) -> Array:
        total = jnp.asarray(blob, float)
        divisor = jnp.asarray(factor, float).reshape(())
        return total / jnp.where(divisor == 0, jnp.inf, divisor)

    return jaxnorm.batch_norm(x, average(mean_sum), average(variance_sum), epsilon=eps, axis=1)
