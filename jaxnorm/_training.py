"""Batch normalization with the batch's own statistics."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _checks, _sharding
from jaxnorm._arguments import (
    AtLeastOne,
    Axis,
    AxisName,
    Flag,
    Fraction,
    Groups,
    Input,
    Mask,
    NonNegative,
    jitted,
)
from jaxnorm._core import with_given_statistics, with_statistics
from jaxnorm._moments import Moments, moments_of
from jaxnorm._running import RunningStats, updated
from jaxnorm._types import Affine, Axes, Pool, Statistics


@jitted
def batch_norm_train(
    x: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-3,
    axis: Axis = -1,
    mask: Mask | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups | None = None,
) -> tuple[Array, Moments]:
    """Normalize with the batch's own statistics (Ioffe and Szegedy, 2015).

        moments = batch_moments(x)
        y       = (x - moments.mean) / sqrt(moments.variance + epsilon) * scale + offset

    The gradient flows through the statistics too. `scale`, `offset` and `epsilon` are as in
    `batch_norm`; `axis`, `axis_name` and `axis_index_groups` are as in `batch_moments`.

    Args:
        x: An array of any shape.
        mask: Booleans with the rank of `x` that broadcast to it. False positions are left out of the
            statistics, come out as 0 and get a gradient of 0, whatever they hold.

    Returns:
        `y`, with the shape and dtype of `x`, and the batch's moments.

    Examples:
        >>> y, moments = jaxnorm.batch_norm_train([[1, 10], [3, 30]], epsilon=0)
        >>> print(y, moments.mean)
        [[-1. -1.]
         [ 1.  1.]] [ 2. 20.]
    """
    x = _checks.real(x, "x")
    channels = _checks.axes(axis, x)
    pool = _checks.batch_pool(x, channels, axis_name, axis_index_groups)
    return train(pool, x, _checks.affine(scale, offset, epsilon, x, channels), _checks.mask(mask, x))


@jitted
def batch_renorm(
    x: Input,
    running: RunningStats,
    *,
    rmax: AtLeastOne = 3.0,
    dmax: NonNegative = 5.0,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-3,
    axis: Axis = -1,
    mask: Mask | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups | None = None,
) -> tuple[Array, Moments]:
    """Train as if with the running statistics, for small or correlated batches (Ioffe, 2017).

    With `s = sqrt(variance + epsilon)` for the batch, and `S` likewise for the running statistics:

        r = clip(s / S, 1 / rmax, rmax)
        d = clip((mean - running.mean) / S, -dmax, dmax)
        y = ((x - mean) / s * r + d) * scale + offset

    No gradient flows through `r` and `d`. The other options are those of `batch_norm_train`.

    Args:
        x: An array of any shape.
        running: Statistics with the shape of the channel axes. Update them with `update_running`.
        rmax: A scalar, 1 or more.
        dmax: A scalar, 0 or more. With `rmax=1` and `dmax=0` this is `batch_norm_train`.

    Returns:
        `y`, with the shape and dtype of `x`, and the batch's moments.

    Examples:
        >>> running = jaxnorm.RunningStats(mean=jnp.array([0.5]), variance=jnp.array([2.25]))
        >>> print(jaxnorm.batch_renorm([[2], [8]], running, epsilon=0)[0])
        [[1.]
         [5.]]
    """
    x = _checks.real(x, "x")
    channels = _checks.axes(axis, x)
    pool = _checks.batch_pool(x, channels, axis_name, axis_index_groups)
    affine, limits = _checks.affine(scale, offset, epsilon, x, channels), Limits.of(running, rmax, dmax, x, channels)
    return train(pool, x, affine, _checks.mask(mask, x), limits)


@jitted
def batch_norm_step(
    x: Input,
    running: RunningStats,
    *,
    training: Flag,
    decay: Fraction = 0.99,
    unbiased: Flag = False,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-3,
    axis: Axis = -1,
    mask: Mask | None = None,
    axis_name: AxisName = None,
    axis_index_groups: Groups | None = None,
) -> tuple[Array, RunningStats]:
    """A whole layer: train and update the running statistics, or apply them.

        training:      y, moments = batch_norm_train(x); running = update_running(running, moments)
        not training:  y = batch_norm(x, running.mean, running.variance)

    `decay` and `unbiased` are as in `update_running`, and the other options as in `batch_norm_train`.

    Args:
        x: An array of any shape.
        running: Statistics with the shape of the channel axes, first made by `init_running`.
        training: Which of the two to do. Under `jit` it must be static.

    Returns:
        `y`, with the shape and dtype of `x`, and the statistics to pass to the next step.

    Examples:
        >>> y, running = jaxnorm.batch_norm_step([[1], [5]], jaxnorm.init_running(1), training=True, decay=0.5)
        >>> print(*running)
        [1.5] [2.5]
    """
    x = _checks.real(x, "x")
    channels = _checks.axes(axis, x)
    affine, mask = _checks.affine(scale, offset, epsilon, x, channels), _checks.mask(mask, x)
    if not training:
        y = infer(x.dtype, x, running, channels, affine, mask)
        return y, RunningStats(*(_checks.real(value, "running") for value in running))
    y, moments = train(_checks.batch_pool(x, channels, axis_name, axis_index_groups), x, affine, mask)
    return y, updated(running, moments, decay, unbiased)


class Limits(NamedTuple):
    """What batch renorm corrects towards, and how far."""

    mean: Array
    variance: Array
    rmax: Array
    dmax: Array

    @classmethod
    def of(cls, running: RunningStats, rmax: Input, dmax: Input, x: Array, channels: Axes) -> Limits:
        scalars = _checks.scalar(rmax, "rmax", x), _checks.scalar(dmax, "dmax", x)
        return cls(*_parameters_of(running, x, channels), *scalars)

    def correct(self, batch: Statistics, given: Affine) -> Affine:
        deviation = jnp.sqrt(self.variance + given.epsilon)
        r = jnp.clip(jnp.sqrt(batch.variance + given.epsilon) / deviation, 1 / self.rmax, self.rmax)
        d = jnp.clip(((batch.pivot - self.mean) + batch.mean_minus_pivot) / deviation, -self.dmax, self.dmax)
        r, d = lax.stop_gradient((r, d))
        return given._replace(scale=r * given.scale, offset=d * given.scale + given.offset)


def train(
    pool: Pool, x: Array, affine: Affine, mask: Array | None, limits: Limits | None = None
) -> tuple[Array, Moments]:
    y, statistics = with_statistics(pool, x, affine, mask, limits.correct if limits else None)
    return y, moments_of(statistics, pool)


def infer(
    dtype: np.dtype, x: Array, running: RunningStats, channels: Axes, affine: Affine, mask: Array | None
) -> Array:
    return with_given_statistics(dtype, x, channels, *_parameters_of(running, x, channels), affine, mask)


def _parameters_of(running: RunningStats, x: Array, channels: Axes) -> tuple[Array, Array]:
    mean, variance = (
        _sharding.like(_checks.parameter(value, f"running.{name}", x, channels), x)
        for name, value in running._asdict().items()
    )
    return mean, variance
