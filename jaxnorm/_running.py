"""The statistics that a layer carries from step to step."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm._moments import Moments, checked_moments
from jaxnorm._plumbing import checks, sharding
from jaxnorm._plumbing.arguments import Axis, Flag, Fraction, jitted, record
from jaxnorm._plumbing.arrays import wide_dtype


@record
class RunningStats(NamedTuple):
    """Moving averages of a layer's `mean` and `variance`, for use at inference."""

    mean: Array
    variance: Array


def init_running(shape: Axis, dtype: DTypeLike | None = None) -> RunningStats:
    """Running statistics for a new layer: a mean of 0 and a variance of 1.

    Args:
        shape: The number of channels, or the shape of the channel axes.
        dtype: float32 or float64. By default JAX's default float.

    Returns:
        Statistics with that shape.

    Examples:
        >>> print(*jaxnorm.init_running(3))
        [0. 0. 0.] [1. 1. 1.]
    """
    sizes, dtype = checks.new_state(shape, dtype)
    return RunningStats(jnp.zeros(sizes, dtype), jnp.ones(sizes, dtype))


@jitted
def update_running(
    running: RunningStats, moments: Moments, *, decay: Fraction = 0.99, unbiased: Flag = False
) -> RunningStats:
    """Move the running statistics towards those of a batch.

        new = decay * old + (1 - decay) * batch

    A channel with no values or with non-finite moments keeps its old statistics, so one bad batch
    cannot spoil a model. No gradient passes through.

    Args:
        running: The old statistics.
        moments: The batch's moments, with the same shape.
        decay: The weight of the old value, from 0 to 1. This is Flax's and Keras's momentum, and 1
            minus PyTorch's.
        unbiased: Multiply the batch's variance by `count / (count - 1)`, as PyTorch does. A channel
            with one value then keeps its old variance.

    Returns:
        Statistics with the shape of `running`: in float64 if those or the batch's are, and otherwise in
        float32, since fewer digits would stall the average.

    Examples:
        >>> moments = jaxnorm.batch_moments([[1], [3]])
        >>> print(*jaxnorm.update_running(jaxnorm.init_running(1), moments, decay=0.9, unbiased=True))
        [0.2] [1.1]
    """
    return updated(running, checked_moments(moments, "moments"), checks.one_number(decay, "decay"), unbiased)


def updated(running: RunningStats, moments: Moments, decay: Fraction, unbiased: bool) -> RunningStats:
    """`update_running` of checked moments. Here the decay may differ for each channel."""
    old = [
        checks.shaped_like(field, f"running.{name}", moments.mean, "the batch's moments")
        for name, field in running._asdict().items()
    ]
    dtype = wide_dtype(*old, moments.mean)
    old_mean, old_variance, mean, variance, count = (
        sharding.like(lax.stop_gradient(field).astype(dtype), old[0]) for field in (*old, *moments)
    )
    weight = lax.stop_gradient(jnp.broadcast_to(jnp.asarray(decay, dtype), mean.shape))
    if unbiased:
        variance *= count / jnp.where(count > 1, count - 1, 1)

    new_mean, new_variance = moving_average(
        RunningStats(old_mean, old_variance), Moments(mean, variance, count), weight
    )
    usable = is_usable(Moments(new_mean, new_variance, count))
    return RunningStats(
        jnp.where(usable, new_mean, old_mean), jnp.where(usable & (count > int(unbiased)), new_variance, old_variance)
    )


def moving_average(running: RunningStats, moments: Moments, decay: Array) -> RunningStats:
    return RunningStats(*(decay * old + (1 - decay) * new for old, new in zip(running, moments[:2], strict=True)))


def is_usable(moments: Moments) -> Array:
    return (moments.count > 0) & jnp.isfinite(moments.mean) & jnp.isfinite(moments.variance)
