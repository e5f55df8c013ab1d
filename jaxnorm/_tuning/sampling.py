"""Read a small share of an array, without moving any of it between devices."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm import _sharding
from jaxnorm._lowering import Target, per_target
from jaxnorm._tuning.fusion import is_whole
from jaxnorm._tuning.reductions import SAMPLE, sums_over
from jaxnorm._types import Axes, Pool

# The mean of 1 value in 32, however they are picked, lies within sqrt(32) deviations of the mean of all.
_RATE = 32

# How many devices a portable program allows for, when the type of `x` shows none.
_UNSEEN_DEVICES = 8

# From the pool, its values, their mask, and one valid value for each channel.
Summary = Callable[[Pool, Array, Array | None, Array], Array]


def from_sample(summary: Summary, pool: Pool, x: Array, mask: Array | None) -> Array:
    """The `summary` of at least 1 in 32 of the valid values along the pool's axes."""
    axes = pool.axes

    def spelling(target: Target, x: Array, mask: Array | None = None) -> list[Array]:
        rate = float(_RATE)
        for axis in axes:
            if export.is_symbolic_dim(x.shape[axis]) or x.shape[axis] == 0:
                continue
            parts = _sharding.shards(x, axis, target.devices)
            length = x.shape[axis] // parts
            kept = math.ceil(length / rate)
            if kept < length:
                x, mask, thinned_by = _thin(x, mask, axis, parts, kept)
                rate /= thinned_by
        # The first value costs no kernel, but a slice of a sharded axis moves data.
        is_at_hand = mask is None and is_whole(target, x) and x.size != 0
        first = tuple(slice(1 if axis in axes else None) for axis in range(x.ndim))
        return [summary(pool, x, mask, x[first] if is_at_hand else largest_valid(x, mask, axes))]

    if pool.portable:
        return spelling(Target(False, max(_sharding.visible_devices(x), _UNSEEN_DEVICES)), x, mask)[0]
    return per_target(spelling, x, *([] if mask is None else [mask]))[0]


def sum_of_sample(pool: Pool, values: Array) -> Array:
    # In longer blocks a GPU would write the terms to memory first.
    return sums_over(pool.axes, values, blocks=SAMPLE, portable=pool.portable)[0]


def largest_valid(x: Array, mask: Array | None, axes: Axes) -> Array:
    """The largest valid value along `axes`, or some finite number if there is none."""
    if mask is None:
        return x.max(axes, keepdims=True) if x.size != 0 else x.sum(axes, keepdims=True)
    lowest = jnp.finfo(x.dtype).min  # -inf would set off jax_debug_infs.
    return jnp.where(mask, x, lowest).max(axes, keepdims=True, initial=lowest)


def _thin(x: Array, mask: Array | None, axis: int, parts: int, kept: int) -> tuple[Array, Array | None, float]:
    """Keep `kept` positions in each part of `axis`. Also return the most that this divides the valid values by."""
    length = x.shape[axis] // parts
    if (mask is None or mask.shape[axis] == 1) and parts == 1:
        return lax.slice_in_dim(x, 0, kept, axis=axis), mask, length / kept
    x = _sharding.split(x, axis, parts)
    if mask is None or mask.shape[axis] == 1:
        return _sharding.join(lax.slice_in_dim(x, 0, kept, axis=axis + 1), axis), mask, length / kept

    # Padding may lie anywhere, so cut the axis into runs and take a valid position from each run that has one.
    run = length // kept
    kept = math.ceil(length / run)
    widths = [(0, kept * run - length if a == axis + 1 else 0) for a in range(x.ndim)]
    runs = _sharding.split(jnp.pad(_sharding.split(mask, axis, parts), widths), axis + 1, kept)
    first = runs.argmax(axis + 2)
    positions = first + run * lax.broadcasted_iota(first.dtype, first.shape, axis + 1)
    picked = jnp.take_along_axis(x, positions, axis + 1, mode="promise_in_bounds")
    return _sharding.join(picked, axis), _sharding.join(runs.any(axis + 2), axis), run
