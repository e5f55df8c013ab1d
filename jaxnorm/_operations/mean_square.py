"""The mean square of each pool of `x`, for any finite `x`. RMS norm takes it for the variance, and 0 for the mean.

    variance = mean((x * factor)**2)
    dx       = 2 * dvariance * (x * factor) * factor / count

`factor` is 1, or a small power of two where that would overflow. Neither sum waits for the other, as in LAPACK's nrm2.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxnorm._plumbing import collectives
from jaxnorm._plumbing.arrays import masked, wide_dtype, widen
from jaxnorm._plumbing.descriptions import Pool
from jaxnorm._plumbing.primitive import Operation
from jaxnorm._schedules.plain import Schedule


class MeanSquare(NamedTuple):
    factor: Array
    variance: Array
    count: Array  # type: ignore[assignment]  # It hides tuple.count.


def forward(schedule: Schedule, pool: Pool, x: Array, mask: Array | None) -> MeanSquare:
    small = wide_dtype(x).type(2.0 ** -(jnp.finfo(wide_dtype(x)).maxexp * 3 // 4))

    def sum_of_squares(factor: Any) -> Array:
        return schedule.totals(pool, jnp.square(masked(widen(x), mask) * factor))[0]

    squares = sum_of_squares(1)
    small_squares = schedule.needed_where(squares * small > 1, lambda: sum_of_squares(small))
    squares, small_squares, count = collectives.total(pool, squares, small_squares, schedule.count(pool, x, mask))
    overflows = jnp.isinf(squares)
    variance = jnp.where(overflows, small_squares, squares) / jnp.maximum(count, 1)
    return MeanSquare(*jnp.broadcast_arrays(jnp.where(overflows, small, 1), variance, count))


def backward(schedule: Schedule, pool: Pool, d: MeanSquare, of_x: MeanSquare, x: Array, mask: Array | None) -> tuple:
    (slope,) = collectives.total_of_cotangents(pool, x, 2 * d.variance * of_x.factor / jnp.maximum(of_x.count, 1))
    slope, factor = schedule.spread(pool, x, slope, of_x.factor)
    return masked(slope * (masked(widen(x), mask) * factor), mask), None


mean_square = Operation("mean_square", forward, backward, statistics=MeanSquare)
