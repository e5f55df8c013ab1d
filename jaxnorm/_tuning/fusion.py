"""Where XLA's loop fusion should stop on CPU. It otherwise recomputes a value at each of its uses."""

import functools
import math

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm import _sharding
from jaxnorm._lowering import Target, per_target
from jaxnorm._types import Axes

# XLA loops over the last axis alone, and rows shorter than this vectorise badly.
_SHORT_ROW = 16


def in_memory(x: Array, axes: Axes) -> Array:
    """Write `x` and `dx` to memory, or every loop that reads one redoes whatever made it."""

    def spelling(target: Target, x: Array) -> list[Array]:
        return [lax.optimization_barrier(x) if target.is_cpu else x]

    def transpose(target: Target, dx: Array) -> list[Array]:
        return spelling(target, *_long_rows(axes, target, dx))

    return per_target(spelling, x, transpose=transpose)[0]


def computed_once(*values: Array) -> list[Array]:
    """Finish small arrays of one shape here, so that a loop over `x` does not redo their arithmetic."""

    def spelling(target: Target, *values: Array) -> list[Array]:
        # JAX 0.10 drops barriers before it fuses, but it does not fuse across a stack.
        return list(jnp.unstack(lax.optimization_barrier(jnp.stack(values))) if target.is_cpu else values)

    return per_target(spelling, *values, transpose=spelling)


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


def is_whole(target: Target, array: Array) -> bool:
    """Whether one device holds the whole array. Across devices a reshape or a slice can move data."""
    return target.devices == 1 and not _sharding.is_explicit(array)
