"""Batch normalization with the batch's own statistics."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._moments import Moments, moments_of
from jaxnorm._operations import moments as own
from jaxnorm._operations.normalize import normalize
from jaxnorm._operations.standardize import standardize
from jaxnorm._plumbing import checks, sharding
from jaxnorm._plumbing.arguments import (
    AtLeastOne,
    Axis,
    AxisName,
    Flag,
    Fraction,
    IndexGroups,
    Input,
    Mask,
    NonNegative,
    jitted,
)
from jaxnorm._plumbing.arrays import Padding
from jaxnorm._plumbing.checks import Parameters
from jaxnorm._plumbing.descriptions import Axes, Pool
from jaxnorm._running import RunningStats, updated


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
    axis_index_groups: IndexGroups | None = None,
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
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    pool = checks.batch_pool(x, channels, axis_name, axis_index_groups)
    return train(pool, x, checks.parameters(scale, offset, epsilon, x, channels), Padding(checks.mask(mask, x)))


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
    axis_index_groups: IndexGroups | None = None,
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
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    pool = checks.batch_pool(x, channels, axis_name, axis_index_groups)
    parameters = checks.parameters(scale, offset, epsilon, x, channels)
    return train(pool, x, parameters, Padding(checks.mask(mask, x)), Renorm.of(running, rmax, dmax, x, channels))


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
    axis_index_groups: IndexGroups | None = None,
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
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    parameters, padding = checks.parameters(scale, offset, epsilon, x, channels), Padding(checks.mask(mask, x))
    if not training:
        y = infer(x, running, channels, parameters, padding)
        return y, RunningStats(*(checks.real(value, "running") for value in running))
    y, moments = train(checks.batch_pool(x, channels, axis_name, axis_index_groups), x, parameters, padding)
    return y, updated(running, moments, checks.one_number(decay, "decay"), unbiased)


class Renorm(NamedTuple):
    """What batch renorm corrects towards, and how far."""

    mean: Array
    variance: Array
    rmax: Array
    dmax: Array

    @classmethod
    def of(cls, running: RunningStats, rmax: Input, dmax: Input, x: Array, channels: Axes) -> Renorm:
        scalars = checks.scalar(rmax, "rmax", x), checks.scalar(dmax, "dmax", x)
        return cls(*_parameters_of(running, x, channels), *scalars)

    def correct(self, batch: own.Statistics, given: Parameters) -> Parameters:
        deviation = jnp.sqrt(self.variance + given.epsilon)
        r = jnp.clip(jnp.sqrt(batch.variance + given.epsilon) / deviation, 1 / self.rmax, self.rmax)
        d = jnp.clip(((batch.pivot - self.mean) + batch.rest) / deviation, -self.dmax, self.dmax)
        r, d = lax.stop_gradient((r, d))
        return given._replace(scale=r * given.scale, offset=d * given.scale + given.offset)


def train(
    pool: Pool,
    x: Array,
    parameters: Parameters,
    padding: Padding,
    renorm: Renorm | None = None,
    dtype: np.dtype | None = None,
) -> tuple[Array, Moments]:
    statistics = own.moments(pool, x, padding.mask)
    parameters = renorm.correct(lax.stop_gradient(statistics), parameters) if renorm else parameters
    return standardize(pool, x, statistics, *parameters, padding, dtype=dtype), moments_of(statistics, pool)


def infer(
    x: Array,
    running: RunningStats,
    channels: Axes,
    parameters: Parameters,
    padding: Padding,
    dtype: np.dtype | None = None,
) -> Array:
    return normalize(None, x, *_parameters_of(running, x, channels), *parameters, padding, dtype=dtype)


def _parameters_of(running: RunningStats, x: Array, channels: Axes) -> tuple[Array, Array]:
    mean, variance = (
        sharding.like(checks.parameter(value, f"running.{name}", x, channels), x)
        for name, value in running._asdict().items()
    )
    return mean, variance
