"""The mean and variance of each pool of `x`, in one pass and without cancellation.

With `d = x - pivot`, for any constant pivot:

    mean     = pivot + mean(d)
    variance = mean(d**2) - mean(d)**2
    dx       = (dmean + 2 * dvariance * (x - mean)) / count

The pivot lies within a few deviations of the mean, so the subtraction cancels only a few bits.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._operations.merge import merge
from jaxnorm._plumbing import collectives
from jaxnorm._plumbing.arrays import masked, widen
from jaxnorm._plumbing.descriptions import Pool
from jaxnorm._plumbing.primitive import Operation
from jaxnorm._schedules.plain import Schedule


class Statistics(NamedTuple):
    """The mean is `pivot + rest`: two parts hold more digits than one float."""

    pivot: Array
    rest: Array
    variance: Array
    count: Array  # type: ignore[assignment]  # It hides tuple.count.


def forward(schedule: Schedule, pool: Pool, x: Array, mask: Array | None) -> Statistics:
    return schedule.on_each_device(_of_all_devices, pool, x, mask)


def backward(schedule: Schedule, pool: Pool, d: Statistics, of_x: Statistics, x: Array, mask: Array | None) -> tuple:
    count = jnp.maximum(of_x.count, 1)
    dmean, dvariance = collectives.total_of_cotangents(pool, x, d.rest / count, d.variance / count)
    pivot, rest, dmean, dvariance = schedule.spread(pool, x, of_x.pivot, of_x.rest, dmean, dvariance)
    return masked(dmean + 2 * dvariance * masked((widen(x) - pivot) - rest, mask), mask), None


def _of_all_devices(schedule: Schedule, pool: Pool, x: Array, mask: Array | None) -> Statistics:
    statistics = _of_one_device(schedule, pool, x, mask)
    for devices in collectives.rounds(pool):
        pivots, rests, variances, counts = schedule.stored(collectives.gather(devices, *statistics))
        # The pivot of the fullest part is within a few deviations of the mean too.
        pivot = lax.stop_gradient(jnp.where(counts == counts.max(0, keepdims=True), pivots, -jnp.inf).max(0))
        statistics = Statistics(pivot, *merge((pivots - pivot[None]) + rests, variances, counts), counts.sum(0))
    return statistics


def _of_one_device(schedule: Schedule, pool: Pool, x: Array, mask: Array | None) -> Statistics:
    count, weight = schedule.count(pool, x, mask), schedule.weight(pool, x)
    pivot = masked(lax.stop_gradient(_pivot(schedule, pool, x, mask)), count > 0)
    d = masked(widen(x) - schedule.spread(pool, x, pivot)[0], mask) * weight
    squares, total = schedule.totals(pool, jnp.square(d), d)
    weighted_count = jnp.maximum(count, 1) * weight
    rest, mean_square = total / weighted_count, squares / (weighted_count * weight)
    variance = mean_square - masked(rest * rest, jnp.isfinite(mean_square))  # An overflow is inf, not inf - inf.
    return Statistics(*jnp.broadcast_arrays(pivot, rest, variance, count))


def _pivot(schedule: Schedule, pool: Pool, x: Array, mask: Array | None) -> Array:
    """The mean of a sample, as one of its values plus the mean difference from that.

    The sum's rounding, in any order, is then small beside the differences, and so beside the deviation. A plain
    sum's is small only beside the mean. Equal values give exactly their value, and hence `d = 0`.
    """
    schedule, values, mask, anchor = schedule.sample(pool, x, mask)
    count, weight = schedule.count(pool, values, mask), schedule.weight(pool, values) ** 2
    (total,) = schedule.totals(pool, masked(widen(values) - schedule.repeat(pool, x, anchor), mask) * weight)
    return anchor + total / (jnp.maximum(count, 1) * weight)


moments = Operation("moments", forward, backward, statistics=Statistics)
