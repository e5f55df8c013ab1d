"""The mean and variance of a batch, on one device or many."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxnorm._operations.moments import Statistics, moments
from jaxnorm._plumbing import checks
from jaxnorm._plumbing.arguments import Axis, AxisName, IndexGroups, Input, Mask, jitted, record
from jaxnorm._plumbing.arrays import widen
from jaxnorm._plumbing.descriptions import Pool


@record
class Moments(NamedTuple):
    """The statistics of one batch. Each field has the shape of the channel axes.

    Attributes:
        mean: The mean.
        variance: The biased variance: the sum of squares divided by `count`.
        count: The number of values over all devices, as a float. Where it is 0, so are the others.
    """

    mean: Array
    variance: Array
    count: Array  # type: ignore[assignment]  # It hides tuple.count.


def moments_of(statistics: Statistics, pool: Pool) -> Moments:
    pivot, rest, variance, count = (field.squeeze(pool.axes) for field in statistics)
    return Moments(pivot + rest, variance, count)


@jitted
def batch_moments(
    x: Input,
    *,
    axis: Axis = -1,
    mask: Mask | None = None,
    axis_name: AxisName = None,
    axis_index_groups: IndexGroups | None = None,
) -> Moments:
    """The mean, biased variance and count of each channel, over all other axes.

        mean     = sum(x) / count
        variance = sum((x - mean)**2) / count

    The variance stays accurate when the mean is far from 0. Both have gradients.

    Args:
        x: An array of any shape.
        axis: The channel axis, or a tuple of them: the axes that the statistics keep.
        mask: Booleans with the rank of `x` that broadcast to it. False positions are left out,
            whatever they hold.
        axis_name: A named axis of `shard_map`, `pmap` or `vmap`, or a tuple of them, that the batch
            is spread over. Shards are weighted by their counts. Under plain `jit`, leave it out.
        axis_index_groups: Lists of indices along `axis_name` that share statistics, such as
            `[[0, 1], [2, 3]]`. By default all do.

    Returns:
        Moments with the shape of the channel axes, in float32, or in float64 if `x` is.

    Examples:
        >>> print(*jaxnorm.batch_moments([[10000], [10001], [10002], [10003]]))
        [10001.5] [1.25] [4.]
    """
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    pool = checks.batch_pool(x, channels, axis_name, axis_index_groups)
    return moments_of(moments(pool, x, checks.mask(mask, x)), pool)


def checked_moments(given: Moments, name: str) -> Moments:
    """Floating moments of one shape and one dtype. A scalar count stands for every channel."""
    mean, variance, count = given
    mean = widen(checks.real(mean, f"{name}.mean"))
    variance = checks.shaped_like(variance, f"{name}.variance", mean, f"{name}.mean")
    if jnp.ndim(count) == 0:
        count = jnp.broadcast_to(count, mean.shape)
    count = checks.shaped_like(count, f"{name}.count", mean, f"{name}.mean")
    return Moments(mean, variance.astype(mean.dtype), count.astype(mean.dtype))
