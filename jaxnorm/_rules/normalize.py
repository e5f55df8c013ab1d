"""Normalization with given statistics.

    r = variance**-0.5
    y = (x - mean) * r * scale + offset

With each sum over the axes along which that argument is broadcast:

    dx        = dy * scale * r
    dmean     = -sum(dy * scale) * r
    dvariance = -sum(dy * scale * (x - mean)) * r**3 / 2
    dscale    = sum(dy * (x - mean) * r)
    doffset   = sum(dy)

`variance` includes epsilon, and comes in multiples of a constant `unit`. The mean comes as `pivot + rest`, where `rest`
is at most a few deviations, so that it can be taken out of the sums afterwards. A part that is None counts as 0.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._arrays import masked, widen
from jaxnorm._derivatives import saving_only_arguments, with_gradient
from jaxnorm._tuning.reductions import sums_to
from jaxnorm._types import Affine

Part = Array | None


def _backward(
    _: np.dtype, dy: Array, x: Array, pivot: Part, rest: Part, variance: Array, unit: Array, *others: Array
) -> tuple[Part, ...]:
    def about_mean(total: Array, moment: Array) -> Array:
        return moment if rest is None else moment - rest * total

    scale, offset, mask = others
    r, valid_dy, d = lax.rsqrt(variance * unit), masked(widen(dy), mask), masked(_less(widen(x), pivot), mask)
    # First sum along the axes that no parameter varies on. In batch norm that is all the summing.
    shared = jnp.broadcast_shapes(r.shape, scale.shape, offset.shape)
    total, moment = sums_to(dy, (valid_dy, shared), (valid_dy * d, shared))
    doffset, dscale = sums_to(dy, (total, offset.shape), (about_mean(total, moment) * r, scale.shape))
    total, moment = sums_to(dy, (total * scale, r.shape), (moment * scale, r.shape))
    dpivot, drest = (None if part is None else -total * r for part in (pivot, rest))
    dvariance = -0.5 * about_mean(total, moment) * r * jnp.square(lax.rsqrt(variance))
    dx = masked(valid_dy * (scale * r), mask)
    return dx.astype(x.dtype), dpivot, drest, dvariance, None, dscale, doffset, None


@with_gradient(_backward)
def _forward(dtype: np.dtype, x: Array, pivot: Part, rest: Part, variance: Array, unit: Array, *others: Array) -> Array:
    scale, offset, mask = others
    # Subtract first: folding the mean into the offset would cancel badly when the mean is large.
    centred = _less(_less(widen(x), pivot), rest)
    return masked(centred * (scale * lax.rsqrt(variance * unit)) + offset, mask).astype(dtype)


def _less(values: Array, part: Part) -> Array:
    return values if part is None else values - part


def apply(
    dtype: np.dtype, x: Array, pivot: Part, rest: Part, variance: Array, unit: Array, affine: Affine, mask: Part
) -> Array:
    """`y`, rounded to `dtype`, and 0 where `mask` is false. The statistics have one shape, with the rank of `x`."""
    x, pivot, rest, variance, unit, scale, offset, epsilon, mask = _sharding.align(
        x, pivot, rest, variance, unit, *affine, mask
    )
    return _forward(dtype, x, pivot, rest, variance + epsilon / unit, unit, scale, offset, mask)


@saving_only_arguments
def normalize(dtype: np.dtype, x: Array, mean: Array, variance: Array, affine: Affine, mask: Part) -> Array:
    mean, variance = jnp.broadcast_arrays(_sharding.like(mean, x), _sharding.like(variance, x))
    return apply(dtype, x, mean, None, variance, jnp.ones_like(variance), affine, mask)
