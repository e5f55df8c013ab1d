"""Batch normalization with the batch's own statistics."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm import _checks, _sharding
from jaxnorm._arguments import jitted
from jaxnorm._batch_norm import affine, batch_norm, normalize
from jaxnorm._derivatives import saving_sums
from jaxnorm._moments import Moments, moments_of
from jaxnorm._running import RunningStats, update_running
from jaxnorm._spread import spread_of
from jaxnorm._tuning import barrier, merge_rows
from jaxnorm._types import Axis, AxisName, Groups, Input

# From the batch's mean and variance and the given scale and offset, the scale and offset to apply.
_Correction = Callable[[Array, Array, Array, Array], tuple[Array, Array]]


def _train(
    x: Array,
    scale: Input | None,
    offset: Input | None,
    epsilon: Input,
    axis: Axis,
    mask: Input | None,
    axis_name: AxisName,
    groups: Groups | None,
    correct: _Correction | None = None,
) -> tuple[Array, Moments]:
    """The two rules composed, which gives the training gradient without a third."""
    channels = _checks.axes(axis, x)

    @saving_sums
    def layer(x: Array, scale: Array, offset: Array, epsilon: Array, mask: Array | None) -> tuple[Array, Moments]:
        spread = spread_of(x, channels, mask, axis_name, groups)
        # An overflowed variance must show in y, not flatten it. An empty channel's must not be divided by.
        variance = jnp.where(spread.variance == jnp.inf, jnp.nan, spread.variance)
        variance = jnp.where(spread.count > 0, variance, 1)
        if correct:
            scale, offset = correct(spread.pivot + spread.shift, variance, scale, offset)
        shift, variance = (_sharding.per_device(value, axis_name) for value in (spread.shift, variance))
        # Both rules get the same wide array: their parts of dx nearly cancel, so neither may be rounded alone.
        y = normalize(spread.shifted, shift, variance, scale, offset, epsilon, mask, x.dtype)
        return y, moments_of(spread, channels)

    arguments = *affine(scale, offset, x, channels), _checks.scalar(epsilon, "epsilon", x), _checks.mask(mask, x)
    # Several loops read x, and each would otherwise redo whatever made it. Likewise for dx.
    # Merging longer rows would gain less than is lost by not fusing with a ReLU.
    restore, merged = merge_rows(barrier(x), *arguments, untouched=channels, shorter_than=16)
    y, moments = layer(*merged)
    return restore(y), moments


@jitted()
def batch_norm_train(
    x: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: Input = 1e-3,
    axis: Axis = -1,
    mask: Input | None = None,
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
    return _train(_checks.real(x, "x"), scale, offset, epsilon, axis, mask, axis_name, axis_index_groups)


@jitted()
def batch_renorm(
    x: Input,
    running: RunningStats,
    *,
    rmax: Input = 3.0,
    dmax: Input = 5.0,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: Input = 1e-3,
    axis: Axis = -1,
    mask: Input | None = None,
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
    running_mean, running_variance = _parameters_of(running, x, axis)
    rmax, dmax = _checks.scalar(rmax, "rmax", x), _checks.scalar(dmax, "dmax", x)
    epsilon = _checks.scalar(epsilon, "epsilon", x)

    def correct(mean: Array, variance: Array, scale: Array, offset: Array) -> tuple[Array, Array]:
        deviation = jnp.sqrt(running_variance + epsilon)
        r = jnp.clip(jnp.sqrt(variance + epsilon) / deviation, 1 / rmax, rmax)
        d = jnp.clip((mean - running_mean) / deviation, -dmax, dmax)
        return lax.stop_gradient(r) * scale, lax.stop_gradient(d) * scale + offset

    return _train(x, scale, offset, epsilon, axis, mask, axis_name, axis_index_groups, correct)


@jitted()
def batch_norm_step(
    x: Input,
    running: RunningStats,
    *,
    training: bool,
    decay: Input = 0.99,
    unbiased: bool = False,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: Input = 1e-3,
    axis: Axis = -1,
    mask: Input | None = None,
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
    mean, variance = _parameters_of(running, x, axis)
    if not training:
        y = batch_norm(x, mean, variance, scale=scale, offset=offset, epsilon=epsilon, axis=axis, mask=mask)
        return y, RunningStats(*(_checks.real(value, "running") for value in running))
    y, moments = _train(x, scale, offset, epsilon, axis, mask, axis_name, axis_index_groups)
    return y, update_running(running, moments, decay=decay, unbiased=unbiased)


def _parameters_of(running: RunningStats, x: Array, axis: Axis) -> tuple[Array, Array]:
    channels = _checks.axes(axis, x)
    mean, variance = (
        _sharding.like(_checks.parameter(value, f"running.{name}", x, channels), x)
        for name, value in zip(RunningStats._fields, running, strict=True)
    )
    return mean, variance
