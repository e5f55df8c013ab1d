"""Normalization with the statistics of `x` itself, as in training. Every norm but LRN is this, over some pool.

    r = (variance + epsilon)**-0.5
    z = (x - mean) * r
    y = z * scale + offset

The statistics come as an argument, but `dx` includes the paths through them. With means over the pool:

    g  = dy * scale
    dx = r * (g - mean(g) - z * mean(g * z))        RMS norm has no mean(g).
"""

from typing import Any, NamedTuple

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
    z = _factors_of_z(schedule, pool, x, statistics, epsilon, padding)
    rest, r = schedule.spread(pool, x, z.rest, z.r)
    return masked((z.d - rest if z.is_centred else z.d) * (r * scale) + offset, z.shown)


def backward(schedule: Schedule, pool: Pool, dy: Array, *arguments: Any) -> tuple:
    x, statistics, epsilon, scale, offset, padding = arguments
    unit = 1.0 if isinstance(statistics, Statistics) else _UNIT
    z = _factors_of_z(schedule, pool, x, statistics, epsilon, padding, unit)
    rest, r = schedule.spread(pool, x, z.rest, z.r)
    dy, d = masked(dy, z.shown), masked(z.d, z.shown)

    # First sum along the pool's axes that no parameter varies on. Unless it is a row, that is the only large sum.
    sum_dy, sum_dy_d = schedule.partial_totals(pool, [epsilon, scale, offset, r], dy, dy * d)
    sum_dy_z = (sum_dy_d - rest * sum_dy if z.is_centred else sum_dy_d) * r
    dscale, doffset = schedule.sums_to((scale.shape, sum_dy_z), (offset.shape, sum_dy))
    (depsilon,) = schedule.sums_to((epsilon.shape, -0.5 * (sum_dy_z * scale * (r * unit)) * (r * unit)))

    sums = collectives.total(pool, *schedule.totals(pool, sum_dy_d * scale, *[sum_dy * scale] * z.is_centred))
    mean_g = sums[1] / z.count if z.is_centred else 0
    mean_g_z = (sums[0] / z.count - z.rest * mean_g) * z.r
    # mean(g) + z * mean(g * z) is a line in d.
    slope, intercept = schedule.spread(pool, x, z.r * mean_g_z, mean_g - z.rest * z.r * mean_g_z)
    projected = dy * scale - padding.counted(slope * d + intercept if z.is_centred else slope * d)
    return masked(r * unit, z.shown) * masked(projected, z.shown), None, depsilon, dscale, doffset, None


class _Factors(NamedTuple):
    """`z = (d - rest) * r`. `d` is as large as `x`, while `rest`, `r` and `count` have one value for each pool."""

    d: Array
    rest: Array
    r: Array
    count: Array  # type: ignore[assignment]  # It hides tuple.count.
    shown: Array | None  # The positions that reach y.
    is_centred: bool


def _factors_of_z(
    schedule: Schedule, pool: Pool, x: Array, of_x: Any, epsilon: Array, padding: Padding, unit: float = 0
) -> _Factors:
    is_centred = isinstance(of_x, Statistics)
    of_x = schedule.kept_or_found(of_x, (moments if is_centred else mean_square).forward, pool, x, padding.mask)
    variance = jnp.where(of_x.count > 0, nan_if_infinite(of_x.variance), 1)
    if is_centred:
        d, rest, r = widen(x) - schedule.spread(pool, x, of_x.pivot)[0], of_x.rest, lax.rsqrt(variance + epsilon)
    else:
        d, rest = widen(x) * (unit or schedule.spread(pool, x, of_x.factor)[0]), jnp.zeros_like(variance)
        r = lax.rsqrt(variance + epsilon * of_x.factor * of_x.factor) * (of_x.factor / unit if unit else 1)
    shown = padding.shown(d, schedule.repeat(pool, x, of_x.count) > 0)
    return _Factors(d, rest, r, jnp.maximum(of_x.count, 1), shown, is_centred)


standardize = Operation("standardize", forward, backward, held=1)


def with_own_statistics(
    pool: Pool,
    x: Array,
    parameters: tuple,
    padding: Padding,
    *,
    centred: bool = True,
    dtype: Any = None,
    segment_ids: Array | None = None,
) -> Array:
    statistics = (moments if centred else mean_square)(pool, x, padding.mask, segment_ids=segment_ids)
    return standardize(pool, x, statistics, *parameters, padding, dtype=dtype, segment_ids=segment_ids)
