"""Normalization with given statistics.

    y = (x - mean) / sqrt(variance) * scale + offset

The four parameters have the rank of `x`, and each may vary along any axes. `variance` includes epsilon.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._arrays import masked, widen
from jaxnorm._derivatives import saving_only_arguments, with_gradient
from jaxnorm._tuning.reductions import sums_to


def _backward(
    _: np.dtype, dy: Array, x: Array, mean: Array, variance: Array, scale: Array, offset: Array, mask: Array | None
) -> tuple[Array | None, ...]:
    r = lax.rsqrt(variance)
    valid_dy, centred = masked(widen(dy), mask), masked(widen(x) - mean, mask)
    # First sum along the axes that no parameter varies on. In batch norm that is all the summing.
    shared = jnp.broadcast_shapes(mean.shape, variance.shape, scale.shape, offset.shape)
    total, moment = sums_to((valid_dy, shared), (valid_dy * centred, shared), source=dy.dtype)
    doffset, dscale = sums_to((total, offset.shape), (moment * r, scale.shape), source=dy.dtype)
    dmean, dvariance = sums_to(
        (-total * (scale * r), mean.shape), (-0.5 * (moment * r) * (scale * r) * r, variance.shape), source=dy.dtype
    )
    dx = masked(valid_dy * (scale * r), mask)
    return dx.astype(x.dtype), dmean, dvariance, dscale, doffset, None


@with_gradient(_backward)
def _forward(
    dtype: np.dtype, x: Array, mean: Array, variance: Array, scale: Array, offset: Array, mask: Array | None
) -> Array:
    # Subtract first: folding the mean into the offset would cancel badly when the mean is large.
    return masked((widen(x) - mean) * (scale * lax.rsqrt(variance)) + offset, mask).astype(dtype)


def apply(
    dtype: np.dtype,
    x: Array,
    mean: Array,
    variance: Array,
    scale: Array,
    offset: Array,
    epsilon: Array,
    mask: Array | None,
) -> Array:
    """`y`, rounded to `dtype`, and 0 where `mask` is false."""
    x, mean, variance, scale, offset, epsilon, mask = _sharding.align(x, mean, variance, scale, offset, epsilon, mask)
    return _forward(dtype, x, mean, variance + epsilon, scale, offset, mask)


normalize = saving_only_arguments(apply)
