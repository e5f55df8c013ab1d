"""Layers whose running statistics are right from the first step: Equinox's two modes of batch norm."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._moments import Moments
from jaxnorm._plumbing.arguments import Fraction, Input, jitted
from jaxnorm._plumbing.arrays import wide_dtype, widen
from jaxnorm._running import RunningStats, is_usable, moving_average, updated


def share_of_start(momentum: Any, steps: Any, mean: Array) -> Array:
    """Layers that are stacked for a scan have a count of steps each."""
    return jnp.broadcast_to(jnp.asarray(momentum, mean.dtype), mean.shape) ** jnp.asarray(steps, mean.dtype)[..., None]


@jitted
def debiased(running: RunningStats, steps: Input, momentum: Fraction) -> RunningStats:
    """A moving average of `steps` batches, without the share that its start, a mean of 0 and a variance of 1, has."""
    mean, variance = running
    start = share_of_start(momentum, steps, mean)
    start = jnp.where(start < 1, start, 0)  # Before the first batch the start is all there is.
    return RunningStats(mean / (1 - start), jnp.maximum(variance - start, 0) / (1 - start))


@jitted
def update_counted(
    running: RunningStats, steps: Input, moments: Moments, momentum: Fraction
) -> tuple[RunningStats, Array]:
    """The average that `debiased` reads after one more batch, and whether the batch counts as a step."""
    usable = is_usable(moments)
    # All channels share the count, so one that has no usable values is fed its own estimate.
    running = RunningStats(*map(widen, running))
    estimate = debiased(running, steps, momentum)
    mean, variance = (
        jnp.where(usable, new.astype(old.dtype), old) for new, old in zip(moments, estimate, strict=False)
    )
    count = jnp.broadcast_to(usable.any(), mean.shape).astype(mean.dtype)
    return updated(running, Moments(mean, variance, count), momentum, unbiased=False), usable.any()


@jitted
def update_seeded(
    running: RunningStats, is_first: Input, moments: Moments, momentum: Fraction
) -> tuple[RunningStats, RunningStats, Array]:
    """An average that the first batch replaces: to normalize with, to store, and whether the batch counted.

    The gradient flows through the first. The second leaves out what cannot be used.
    """
    dtype = wide_dtype(running.mean)
    running = RunningStats(*map(widen, running))
    weight = jnp.where(jnp.asarray(is_first), 0, jnp.asarray(momentum, dtype))
    moments = Moments(*(field.astype(dtype) for field in moments))
    blend = moving_average(running, moments, weight)
    return blend, updated(running, moments, weight, unbiased=False), is_usable(lax.stop_gradient(moments)).any()
