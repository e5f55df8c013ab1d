"""The mean and variance of a batch, on one device or many."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxnorm import _checks, _sharding
from jaxnorm._arguments import jitted
from jaxnorm._batch_norm import masked
from jaxnorm._checks import widen
from jaxnorm._derivatives import saving_sums
from jaxnorm._spread import Spread, spread_of
from jaxnorm._types import Axes, Axis, AxisName, Groups, Input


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


def moments_of(spread: Spread, channels: Axes) -> Moments:
    reduced = [axis for axis in range(spread.pivot.ndim) if axis not in channels]
    return Moments(*(jnp.squeeze(m, reduced) for m in (spread.pivot + spread.shift, spread.variance, spread.count)))


@jitted()
def batch_moments(
    x: Input,
    *,
    axis: Axis = -1,
    mask: Input | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups | None = None,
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
    x = _checks.real(x, "x")
    channels = _checks.axes(axis, x)

    @saving_sums
    def moments(x: Array, mask: Array | None) -> Moments:
        return moments_of(spread_of(x, channels, mask, axis_name, axis_index_groups), channels)

    return moments(x, _checks.mask(mask, x))


@jitted()
def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of two batches, as if they were one.

    With `p` and `q` the two batches' shares of the total count (Chan, Golub and LeVeque, 1979):

        mean     = p * a.mean + q * b.mean
        variance = p * a.variance + q * b.variance + p * q * (b.mean - a.mean)**2

    Args:
        a: The moments of one batch. A channel whose count is 0 adds nothing.
        b: The moments of another, with the same shape.

    Returns:
        Moments with that shape.

    Examples:
        >>> a, b = jaxnorm.batch_moments([[0], [2]]), jaxnorm.batch_moments([[10], [12], [14], [16]])
        >>> print(*jaxnorm.merge_moments(a, b))
        [9.] [35.6667] [6.]
    """
    a, b = checked_moments(a, "a"), checked_moments(b, "b")
    _checks.shaped_like(b.mean, "b.mean", a.mean, "a.mean")
    dtype = max(a.mean.dtype, b.mean.dtype, key=lambda dtype: dtype.itemsize)
    b = Moments(*(_sharding.like(field, a.mean) for field in b))
    a, b = (Moments(*(masked(field.astype(dtype), m.count > 0) for field in m)) for m in (a, b))

    count = a.count + b.count
    p, q = (m.count / jnp.where(count > 0, count, 1) for m in (a, b))
    gap = b.mean - a.mean
    # Step from the larger batch's mean, which is exact when the other is empty or agrees with it.
    mean = jnp.where(p >= q, a.mean + q * gap, b.mean - p * gap)
    return Moments(mean, p * a.variance + q * b.variance + (p * gap) * (q * gap), count)


def checked_moments(moments: Moments, name: str) -> Moments:
    """Floating moments of one shape and one dtype. A scalar count stands for every channel."""
    mean, variance, count = moments
    mean = widen(_checks.real(mean, f"{name}.mean"))
    variance = _checks.shaped_like(variance, f"{name}.variance", mean, f"{name}.mean")
    if jnp.ndim(count) == 0:
        count = jnp.broadcast_to(count, mean.shape)
    count = _checks.shaped_like(count, f"{name}.count", mean, f"{name}.mean")
    return Moments(mean, variance.astype(mean.dtype), count.astype(mean.dtype))
