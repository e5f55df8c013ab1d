"""Where XLA's fusion should stop, and where it should not."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm import _sharding
from jaxnorm._derivatives import known_to_be
from jaxnorm._groups import per_channel
from jaxnorm._lowering import Target, per_target
from jaxnorm._types import Axes, Pool

# XLA loops over the last axis alone, and rows shorter than this vectorise badly.
_SHORT_ROW = 16
# The longest row that XLA is known to normalize in one GPU kernel.
_LONGEST_ROW = 16384


def in_memory(x: Array, axes: Axes) -> Array:
    """Write `x` and `dx` to memory, or every loop that reads one redoes whatever made it."""

    def spelling(target: Target, x: Array) -> list[Array]:
        return [lax.optimization_barrier(x) if target.is_cpu else x]

    def transpose(target: Target, dx: Array) -> list[Array]:
        return spelling(target, *_long_rows(axes, target, dx))

    return per_target(spelling, x, transpose=transpose)[0]


def computed_once(*values: Array, portable: bool = False) -> list[Array]:
    """Finish small arrays of one shape here, so that a loop over `x` does not redo their arithmetic."""

    def spelling(target: Target, *values: Array) -> list[Array]:
        # JAX 0.10 drops barriers before it fuses, but it does not fuse across a stack.
        return list(jnp.unstack(lax.optimization_barrier(jnp.stack(values))) if target.is_cpu else values)

    if portable:
        return spelling(Target(is_cpu=True, devices=1), *values)
    return per_target(spelling, *values, transpose=spelling)


def for_each_channel(pool: Pool, x: Array, *statistics: Array) -> list[Array]:
    """Repeat each group's statistics here, so that a loop over `x` does not divide to find them."""
    repeated = [per_channel(array, pool, x) for array in statistics]
    return computed_once(*repeated, portable=pool.portable) if pool.channel_groups else repeated


def in_long_rows(y: Array, axes: Axes) -> Array:
    """If its rows are short, write `y` with one loop over those of `axes` that come last."""
    return per_target(functools.partial(_long_rows, axes), y, transpose=lambda _, dy: [dy])[0]


def _long_rows(axes: Axes, target: Target, array: Array) -> list[Array]:
    start = max(set(range(array.ndim)) - set(axes), default=0) + 1
    last = array.shape[start:]
    is_short = len(last) > 1 and not any(map(export.is_symbolic_dim, last)) and last[-1] < _SHORT_ROW
    if not (target.is_cpu and is_whole(target, array) and is_short):
        return [array]
    # The barrier keeps XLA from moving the second reshape into the loop.
    return [lax.optimization_barrier(array.reshape(*array.shape[:start], math.prod(last))).reshape(array.shape)]


def fits_one_kernel(pool: Pool, x: Array) -> bool:
    """Whether the statistics run over rows that a GPU holds in its registers, where a second pass is free."""
    is_a_row = pool.axes == (x.ndim - 1,) and not pool.names and not pool.channel_groups
    return is_a_row and not export.is_symbolic_dim(x.shape[-1]) and x.shape[-1] <= _LONGEST_ROW


def recomputed_on_accelerator(y: Array, function: Callable[..., Array], x: Array, *others: Any) -> Array:
    """`y`, which equals `function(x, *others)`. An accelerator calls that, and uses `y` for the gradient alone.

    XLA makes one kernel of a row norm only if no statistic leaves it. The gradient's first pass finds them again.
    """
    leaves, structure = jax.tree.flatten(others)

    def spelling(target: Target, y: Array, x: Array, *leaves: Array) -> list[Array]:
        return [y if target.is_cpu else function(x, *jax.tree.unflatten(structure, leaves))]

    return known_to_be(per_target(spelling, *lax.stop_gradient((y, _apart_from_gradient(x), *leaves)))[0], y)


@jax.custom_jvp
def _apart_from_gradient(x: Array) -> Array:
    """A barrier under a derivative, or XLA would share the statistics. With none, it may fuse whatever makes `x`."""
    return x


_apart_from_gradient.defjvp(lambda primals, tangents: (lax.optimization_barrier(*primals), *tangents))


def is_whole(target: Target, array: Array) -> bool:
    """Whether one device holds the whole array. Across devices a reshape or a slice can move data."""
    return target.devices == 1 and not _sharding.is_explicit(array)
