"""The mean and variance of `x` in one pass, without cancellation.

With `d = x - pivot`, for any constant pivot:

    mean     = pivot + mean(d)
    variance = mean(d**2) - mean(d)**2
    dx       = (dmean + 2 * dvariance * (x - mean)) / count

The pivot lies within a few deviations of the mean (see `_pivot`), so the subtraction cancels only a few bits.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._arrays import count_along, masked, reciprocal, wide_dtype, widen
from jaxnorm._derivatives import known_to_be, with_gradient
from jaxnorm._rules.parts import merge_along, merge_pool
from jaxnorm._tuning.fusion import computed_once, fits_one_kernel
from jaxnorm._tuning.reductions import sums_over
from jaxnorm._tuning.sampling import from_sample, sum_of_sample
from jaxnorm._types import Pool, Statistics


def _backward(pool: Pool, cotangents: Sequence[Array], d: Array, root: Array, mask: Array | None) -> tuple:
    if not pool.centred:
        return masked(2 * root * root * cotangents[0] * masked(d, mask), mask), None, None
    dsecond, dfirst = cotangents
    slope, constant = computed_once(2 * root * root * dsecond, root * root * dfirst)
    return masked(constant + slope * masked(d, mask), mask), None, None


@with_gradient(_backward)
def _forward(pool: Pool, d: Array, root: Array, mask: Array | None) -> Sequence[Array]:
    """This device's share of mean(d**2) and, if the pool is centred, of mean(d). `root` is 1 / sqrt(count)."""
    # Scaled before they are squared or added, the terms overflow only if the result does.
    scaled = masked(d, mask) * root
    if not pool.centred:
        return list(sums_over(pool.axes, jnp.square(scaled), portable=pool.portable))
    second, first = sums_over(pool.axes, jnp.square(scaled), scaled, portable=pool.portable)
    return [second, first * root]


def measure(pool: Pool, x: Array, mask: Array | None) -> Statistics:
    """The statistics of the values where `mask` is true, as constants. `track` gives them their derivatives."""
    x, mask = _sharding.align(lax.stop_gradient(x), mask)
    # Where a second pass is free, each value is a part of its own.
    if pool.centred and (not pool.axes or (pool.portable and fits_one_kernel(pool, x))):
        zero = jnp.zeros((), wide_dtype(x))
        singles = Statistics(widen(x), zero, zero, count_along(x, mask, ()))
        statistics = Statistics(*jnp.broadcast_arrays(*merge_along(singles, pool.axes)))
    else:
        statistics = _in_one_pass(pool, x, mask)
    return merge_pool(statistics, pool)


def track(pool: Pool, known: Statistics, d: Array, mask: Array | None) -> tuple[Array, Array]:
    """The `known` mean and variance of `d`, which is `x - known.pivot`, as functions of `d`."""
    if pool.portable:
        return known.mean_minus_pivot, known.variance
    shares = _forward(pool, *_sharding.align(d, _sharding.per_channel(_root(known.count), pool, d), mask))
    if pool.channel_groups:
        shares = [_sharding.in_groups(share, pool).sum(pool.channel_groups[0] + 1) for share in shares]
    # The collective stays outside the rule, where JAX differentiates it correctly under every kind of map.
    totals = _sharding.sum_over(shares, pool.names, pool.index_groups)
    if not pool.centred:
        return known.mean_minus_pivot, known_to_be(known.variance, *totals)
    second, first = totals
    mean = known_to_be(known.mean_minus_pivot, first)
    return mean, known_to_be(known.variance, second - mean * mean)


def _in_one_pass(pool: Pool, x: Array, mask: Array | None) -> Statistics:
    count = count_along(x, mask, pool.axes)
    if not pool.centred:
        (second,) = _forward(pool, *_sharding.align(widen(x), _root(count), mask))
        return Statistics(*jnp.broadcast_arrays(*[jnp.zeros_like(second)] * 2, second, count))
    pivot = from_sample(_pivot, pool, x, mask)
    pivot, root = computed_once(*jnp.broadcast_arrays(pivot, _root(count)), portable=pool.portable)
    second, first = _forward(pool, *_sharding.align(widen(x) - pivot, root, mask))
    # An overflowed variance is infinite, not inf - inf.
    return Statistics(*jnp.broadcast_arrays(pivot, first, second - masked(first * first, jnp.isfinite(second)), count))


def _pivot(pool: Pool, values: Array, mask: Array | None, anchor: Array) -> Array:
    """The mean of a sample, as `anchor`, which is one of its values, plus the mean difference from that.

    The sum's rounding, in any order, is then small beside the differences, and so beside the deviation. A plain
    sum's is small only beside the mean. Equal values give exactly their value, and hence `d = 0`.
    """
    count, positions = count_along(values, mask, pool.axes), count_along(values, None, pool.axes)
    valid = values if mask is None else jnp.where(mask, values, anchor)
    total = sum_of_sample(pool, (widen(valid) - widen(anchor)) * reciprocal(positions))
    return masked(widen(anchor) + total / (jnp.maximum(count, 1) / jnp.maximum(positions, 1)), count > 0)


def _root(count: Array) -> Array:
    return jnp.sqrt(reciprocal(count))
