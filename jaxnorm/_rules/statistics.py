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
from jaxnorm._groups import in_groups
from jaxnorm._rules.parts import merge_along, merge_pool
from jaxnorm._tuning.fusion import computed_once, fits_one_kernel, for_each_channel
from jaxnorm._tuning.reductions import sums_over
from jaxnorm._tuning.sampling import from_sample, sum_of_sample
from jaxnorm._types import Pool, Statistics


def _backward(pool: Pool, cotangents: Sequence[Array], d: Array, factor: Array, mask: Array | None) -> tuple:
    scaled = masked(d, mask) * factor
    if not pool.centred:
        return masked(2 * factor * cotangents[0] * scaled, mask), None, None
    dsquares, dtotal = cotangents
    slope, constant = computed_once(2 * factor * dsquares, factor * dtotal)
    return masked(constant + slope * scaled, mask), None, None


@with_gradient(_backward)
def _forward(pool: Pool, d: Array, factor: Array, mask: Array | None) -> Sequence[Array]:
    """This device's sum of `(d * factor)**2` and, if the pool is centred, of `d * factor`."""
    scaled = masked(d, mask) * factor
    terms = (jnp.square(scaled), scaled) if pool.centred else (jnp.square(scaled),)
    return list(sums_over(pool.axes, *terms, portable=pool.portable))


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


def track(pool: Pool, known: Statistics, d: Array, mask: Array | None) -> tuple[Statistics, Array, Array]:
    """The `known` statistics as functions of `d`, which is `x - known.pivot`.

    Also the variance in multiples of a unit, and each channel's unit: the gradient of a huge variance would underflow.
    """
    if pool.portable:
        return known, known.variance, jnp.ones((1,) * d.ndim, d.dtype)
    bits, root = jnp.finfo(d.dtype).maxexp, _root(known.count)
    is_huge = known.variance > 2.0 ** (bits // 2)
    length, per_length = (jnp.where(is_huge, 2.0**power, d.dtype.type(1)) for power in (bits // 3, -(bits // 3)))
    factor, unit = for_each_channel(pool, d, root / length, length * length)
    shares = _forward(pool, *_sharding.align(d, factor, mask))
    if pool.channel_groups:
        shares = [in_groups(share, pool).sum(pool.channel_groups[0] + 1) for share in shares]
    # The collective stays outside the rule, where JAX differentiates it correctly under every kind of map.
    second, *total = _sharding.sum_over(shares, pool.names, pool.index_groups)
    first = known_to_be(known.mean_minus_pivot * per_length, total[0] * root) if total else jnp.zeros_like(second)
    variance = known_to_be(known.variance * per_length * per_length, second - first * first)
    mean = known_to_be(known.mean_minus_pivot, first * length)
    return known._replace(mean_minus_pivot=mean, variance=variance * length * length), variance, unit


def _in_one_pass(pool: Pool, x: Array, mask: Array | None) -> Statistics:
    count = count_along(x, mask, pool.axes)
    if not pool.centred:
        (second,) = _forward(pool, *_sharding.align(widen(x), _root(count), mask))
        return Statistics(*jnp.broadcast_arrays(*[jnp.zeros_like(second)] * 2, second, count))
    pivot = from_sample(_pivot, pool, x, mask)
    pivot, root = computed_once(*jnp.broadcast_arrays(pivot, _root(count)), portable=pool.portable)
    second, total = _forward(pool, *_sharding.align(widen(x) - pivot, root, mask))
    first = total * root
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
    """Multiplied by this before they are squared or added, the terms of a mean overflow only if it does."""
    return jnp.sqrt(reciprocal(count))
