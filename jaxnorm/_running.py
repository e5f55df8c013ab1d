"""The statistics that a layer carries from step to step."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _checks, _sharding
from jaxnorm._arguments import as_integers, jitted
from jaxnorm._moments import Moments, checked_moments
from jaxnorm._types import Input


class RunningStats(NamedTuple):
    """Moving averages of a layer's `mean` and `variance`, for use at inference."""

    mean: Array
    variance: Array


def init_running(shape: int | Sequence[int]) -> RunningStats:
    """Running statistics for a new layer: a mean of 0 and a variance of 1, in float32.

    Args:
        shape: The number of channels, or the shape of the channel axes.

    Returns:
        Statistics with that shape.

    Examples:
        >>> print(*jaxnorm.init_running(3))
        [0. 0. 0.] [1. 1. 1.]
    """
    shape = as_integers(shape, "shape")
    if np.any(np.less(shape, 0)):
        raise ValueError(f"shape must hold sizes of 0 or more, got {shape}.")
    return RunningStats(jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))


@jitted()
def update_running(
    running: RunningStats, moments: Moments, *, decay: Input = 0.99, unbiased: bool = False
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
        Statistics with the shape and dtype of `running`.

    Examples:
        >>> moments = jaxnorm.batch_moments([[1], [3]])
        >>> print(*jaxnorm.update_running(jaxnorm.init_running(1), moments, decay=0.9, unbiased=True))
        [0.2] [1.1]
    """
    mean, variance, count = checked_moments(lax.stop_gradient(moments), "moments")
    old_mean, old_variance = (
        lax.stop_gradient(_checks.shaped_like(value, f"running.{name}", mean, "the batch's moments"))
        for name, value in zip(RunningStats._fields, running, strict=True)
    )
    if unbiased:
        variance *= count / jnp.where(count > 1, count - 1, count)

    def average(old: Array, batch: Array) -> Array:
        weight = lax.stop_gradient(_checks.scalar(decay, "decay", old))
        return (weight * _checks.widen(old) + (1 - weight) * batch.astype(weight.dtype)).astype(old.dtype)

    def update(old: Array, new: Array, usable: Array) -> Array:
        return jnp.where(_sharding.like(usable, old), _sharding.like(new, old), old)

    new_mean, new_variance = average(old_mean, mean), average(old_variance, variance)
    usable = (count > 0) & jnp.isfinite(new_mean) & jnp.isfinite(new_variance)
    return RunningStats(
        update(old_mean, new_mean, usable), update(old_variance, new_variance, usable & (count > int(unbiased)))
    )
