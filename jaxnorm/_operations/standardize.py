"""Normalization with the statistics of `x` itself, as in training. Every norm but LRN is this, over some pool.

    r = (variance + epsilon)**-0.5
    z = (x - mean) * r
    y = z * scale + offset

The statistics come as an argument, but `dx` includes the paths through them. With means over the pool:

    g  = dy * scale
    dx = r * (g - mean(g) - z * mean(g * z))        RMS norm has no mean(g).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._operations.mean_square import mean_square
from jaxnorm._operations.moments import Statistics, moments
from jaxnorm._plumbing import collectives
from jaxnorm._plumbing.arrays import Padding, masked, nan_if_infinite, widen
from jaxnorm._plumbing.descriptions import Pool
from jaxnorm._plumbing.primitive import Operation
from jaxnorm._schedules.plain import Schedule

# RMS norm's backward sums x times this, which cannot overflow, and need not wait for the statistics' own factor.
_UNIT = 2.0**-16


def forward(schedule: Schedule, pool: Pool, *arguments: Any) -> Array:
    x, statistics, epsilon, scale, offset, padding = arguments
    statistics = _at_hand(schedule, pool, x, statistics, padding)
    d, rest, r, shown = _factors_of_z(schedule, pool, x, statistics, epsilon, padding)
    return masked((d - rest) * (r * scale) + offset, shown)


def backward(schedule: Schedule, pool: Pool, dy: Array, *arguments: Any) -> tuple:
    x, statistics, epsilon, scale, offset, padding = arguments
    statistics = _at_hand(schedule, pool, x, statistics, padding)
    is_centred = isinstance(statistics, Statistics)
    unit = 1.0 if is_centred else _UNIT
    d, rest, r, shown = _factors_of_z(schedule, pool, x, statistics, epsilon, padding, unit)
    dy, d = masked(dy, shown), masked(d, shown)

    # First sum along the pool's axes that no parameter varies on. Unless it is a row, that is the only large sum.
    sum_dy, sum_dy_d = schedule.partial_totals(pool, [epsilon, scale, offset, r], dy, dy * d)
    sum_dy_z = (sum_dy_d - rest * sum_dy if is_centred else sum_dy_d) * r
    dscale, doffset = schedule.sums_to((scale.shape, sum_dy_z), (offset.shape, sum_dy))
    (depsilon,) = schedule.sums_to((epsilon.shape, -0.5 * (sum_dy_z * scale * (r * unit)) * (r * unit)))

    sums = collectives.total(pool, *schedule.totals(pool, sum_dy_d * scale, *[sum_dy * scale] * is_centred))
    means = [schedule.repeat(pool, x, total / jnp.maximum(statistics.count, 1)) for total in sums]
    mean_g = means[1] if is_centred else 0
    mean_g_z = (means[0] - rest * mean_g) * r
    slope, intercept = schedule.spread(pool, x, r * mean_g_z, mean_g - rest * r * mean_g_z)  # A line in d.
    dx = (r * unit) * (dy * scale - padding.counted(slope * d + intercept))
    return masked(dx, shown), None, depsilon, dscale, doffset, None


def _at_hand(schedule: Schedule, pool: Pool, x: Array, statistics: Any, padding: Padding) -> Any:
    operation = moments if isinstance(statistics, Statistics) else mean_square
    return operation.forward(schedule, pool, x, padding.mask) if schedule.finds_statistics_again else statistics


def _factors_of_z(
    schedule: Schedule, pool: Pool, x: Array, of_x: Any, epsilon: Array, padding: Padding, unit: float = 0
) -> tuple:
    """`d`, `rest` and `r` with `z = (d - rest) * r`, of which only `d` is as large as `x`. Then where `y` shows `z`."""
    variance = jnp.where(of_x.count > 0, nan_if_infinite(of_x.variance), 1)
    if isinstance(of_x, Statistics):
        pivot, rest, r = schedule.spread(pool, x, of_x.pivot, of_x.rest, lax.rsqrt(variance + epsilon))
        d = widen(x) - pivot
    else:
        r = lax.rsqrt(variance + epsilon * of_x.factor * of_x.factor)
        factor, r = schedule.spread(pool, x, of_x.factor, r * (of_x.factor / unit) if unit else r)
        d, rest = widen(x) * (unit or factor), jnp.zeros((), r.dtype)
    return d, rest, r, padding.shown(d, schedule.repeat(pool, x, of_x.count) > 0)


standardize = Operation("standardize", forward, backward, held=1)


def with_own_statistics(
    pool: Pool, x: Array, parameters: tuple, padding: Padding, *, centred: bool = True, dtype: Any = None
) -> Array:
    statistics = (moments if centred else mean_square)(pool, x, padding.mask)
    return standardize(pool, x, statistics, *parameters, padding, dtype=dtype)
