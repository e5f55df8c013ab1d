"""Normalization with the statistics of `x` itself, as in training. Every norm but LRN is this, over some axes.

    r = (variance + epsilon)**-0.5
    z = (x - mean) * r
    y = z * scale + offset

Its gradient is the sum of two rules' parts. With `g = dy * scale`, and means over the values that share statistics:

    dx = r * g                               from `normalize`, directly
       - r * mean(g) - r * z * mean(g * z)   from `statistics`, through the mean and through the variance
"""

import jax.numpy as jnp
from jax import Array

from jaxnorm import _sharding
from jaxnorm._arrays import widen
from jaxnorm._rules import normalize
from jaxnorm._rules.statistics import track
from jaxnorm._tuning.fusion import for_each_channel
from jaxnorm._types import Affine, Pool, Statistics


def standardize(
    pool: Pool, x: Array, known: Statistics, affine: Affine, mask: Array | None
) -> tuple[Array, Statistics]:
    """`y`, and the statistics that `measure` has made `known`, now with their derivatives.

    Call it under `saving_only_arguments`, or the backward pass keeps a float32 copy of `x`.
    """
    pivot, count = for_each_channel(pool, x, known.pivot, known.count)
    # Both rules get the same wide array: their parts of dx nearly cancel, so neither may be rounded alone.
    d = widen(x) - pivot if pool.centred else widen(x)
    statistics, variance, unit = track(pool, known, d, mask)

    # An overflowed variance must show in y, not flatten it: its remainder is NaN. An empty channel's must not be 0.
    divisor = jnp.where(known.count > 0, jnp.fmod(variance, jnp.finfo(variance.dtype).max), 1)
    own = (_sharding.per_member(value, pool.names) for value in (statistics.mean_minus_pivot, divisor))
    rest, divisor = for_each_channel(pool, x, *own)
    if pool.keep_padding and mask is not None:
        mask |= jnp.isfinite(d) & (count > 0)
    dtype = x.dtype if pool.dtype is None else pool.dtype
    return normalize.apply(dtype, d, None, rest if pool.centred else None, divisor, unit, affine, mask), statistics
