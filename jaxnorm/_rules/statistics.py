"""The mean and variance of `x` in one pass, without cancellation.

With `d = x - pivot`, for any constant pivot:

    mean     = pivot + mean(d)
    variance = mean(d**2) - mean(d)**2

The pivot lies within a few deviations of the mean (see `_pivot`), so the subtraction cancels only a few bits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._arrays import masked, widen
from jaxnorm._derivatives import known_to_be, with_gradient
from jaxnorm._tuning.fusion import computed_once
from jaxnorm._tuning.reductions import sums_over
from jaxnorm._tuning.sampling import from_sample, largest_valid, sum_of_sample
from jaxnorm._types import Axes, Pool


class Statistics(NamedTuple):
    """Arrays of one shape, with the rank of `x`. The mean has two parts, which hold more digits than one float."""

    pivot: Array
    mean_minus_pivot: Array
    variance: Array
    count: Array


def _backward(
    pool: Pool, cotangents: Sequence[Array], d: Array, weight: Array, mask: Array | None
) -> tuple[Array | None, ...]:
    dfirst, dsecond = cotangents
    constant, slope = computed_once(weight * dfirst, 2 * weight * dsecond)
    return masked(constant + slope * masked(d, mask), mask), None, None


@with_gradient(_backward)
def _forward(pool: Pool, d: Array, weight: Array, mask: Array | None) -> Sequence[Array]:
    """This device's share of mean(d) and mean(d**2). `weight` is 1 / count."""
    d = masked(d, mask)
    # Weighted before they are squared or added, the terms overflow only if the result does.
    return sums_over(pool.axes, d * weight, d * weight * d)


def measure(pool: Pool, x: Array, mask: Array | None) -> Statistics:
    """The statistics of the values where `mask` is true, as constants. `track` gives them their derivatives."""
    x, mask = _sharding.align(lax.stop_gradient(x), mask)
    count = _count(x, mask, pool.axes)
    pivot = from_sample(_pivot, x, mask, pool.axes) if pool.centred else jnp.zeros_like(count)
    pivot, weight = computed_once(*jnp.broadcast_arrays(pivot, _reciprocal(count)))
    first, second = _forward(pool, *_sharding.align(widen(x) - pivot, weight, mask))
    first = first if pool.centred else jnp.zeros_like(first)
    variance = second - masked(first * first, jnp.isfinite(second))
    statistics = Statistics(*jnp.broadcast_arrays(pivot, first, variance, count))
    for names in _sharding.stages(pool.names, pool.index_groups):
        statistics = _merge(Statistics(*_sharding.gather(statistics, names, pool.index_groups)), 0)
    return statistics


def track(pool: Pool, known: Statistics, d: Array, mask: Array | None) -> tuple[Array, Array]:
    """The `known` mean and variance of `d`, which is `x - known.pivot`, as functions of `d`."""
    shares = _forward(pool, *_sharding.align(d, _reciprocal(known.count), mask))
    # The collective stays outside the rule, where JAX differentiates it correctly under every kind of map.
    first, second = _sharding.sum_over(shares, pool.names, pool.index_groups)
    mean = known_to_be(known.mean_minus_pivot, first) if pool.centred else known.mean_minus_pivot
    return mean, known_to_be(known.variance, second - mean * mean)


def _pivot(values: Array, mask: Array | None, axes: Axes, anchor: Array) -> Array:
    """The mean of a sample, as `anchor`, which is one of its values, plus the mean difference from that.

    The sum's rounding, in any order, is then small beside the differences, and so beside the deviation. A plain
    sum's is small only beside the mean. Equal values give exactly their value, and hence `d = 0`.
    """
    count, positions = _count(values, mask, axes), _count(values, None, axes)
    valid = values if mask is None else jnp.where(mask, values, anchor)
    total = sum_of_sample(axes, (widen(valid) - widen(anchor)) * _reciprocal(positions))
    return masked(widen(anchor) + total / (jnp.maximum(count, 1) / jnp.maximum(positions, 1)), count > 0)


def _merge(parts: Statistics, axis: int) -> Statistics:
    """The statistics of all the parts that lie along `axis`. No term of the variance is negative."""
    count = parts.count.sum(axis, keepdims=True)
    share = parts.count * _reciprocal(count)
    has_values = parts.count > 0
    pivot = _pivot(parts.pivot, has_values, (axis,), largest_valid(parts.pivot, has_values, (axis,)))
    means = masked((parts.pivot - pivot) + parts.mean_minus_pivot, has_values)
    mean = (share * means).sum(axis, keepdims=True)
    variance = (share * parts.variance + share * (means - mean) * (means - mean)).sum(axis, keepdims=True)
    return Statistics(*(field.squeeze(axis) for field in (pivot, mean, variance, count)))


def _count(x: Array, mask: Array | None, axes: Axes) -> Array:
    valid = jnp.ones((1,) * x.ndim, bool) if mask is None else mask
    repeats = jnp.asarray(math.prod(x.shape[axis] for axis in axes if valid.shape[axis] == 1), widen(x).dtype)
    return valid.sum(axes, dtype=repeats.dtype, keepdims=True) * repeats


def _reciprocal(count: Array) -> Array:
    return 1 / jnp.maximum(count, 1)
