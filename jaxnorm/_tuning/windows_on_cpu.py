"""Window sums whose loops a CPU can vectorise."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._lowering import as_written
from jaxnorm._tuning.powers import is_cheap
from jaxnorm._tuning.taps import add, covers, mirrored, padded, shifted, sliding, whole_sum
from jaxnorm._types import Lrn, Window

# Up to this width a window is unrolled. The limit bounds the size of the program.
_UNROLLED = 11
# A fused sum tests for the edges inside its consumer's loop. That stops the loop from vectorising beyond
# this width, along the last axis, beside exp and log, and beside several 16-bit inputs.
_FUSED = 5
# A pass over memory costs about this many additions for each value.
_PASS = 6


def sum_of_squares(static: Lrn, x: Array) -> Array:
    if not static.window:
        return x * x
    first, rest = static.window[:1], static.window[1:]
    if is_cheap(static.beta) and fuses(first, x):
        squares = _shifts(x, *first[0], term=jnp.square)
    else:
        squares = _sum_along(x * x, *first[0], _slices)
    return _sum(rest, is_cheap(static.beta), lax.optimization_barrier(squares)) if rest else squares


def mirrored_sum(static: Lrn, values: Array, dtype: np.dtype) -> Array:
    """The sum over the windows that hold each position, for a loop that also takes the power and reads `dtype`."""
    fuse = is_cheap(static.beta) and dtype.itemsize > 2
    return as_written(functools.partial(_sum, mirrored(static.window), fuse), values)


def fuses(window: Window, x: Array) -> bool:
    return all(before + after < _FUSED and any(n != 1 for n in x.shape[axis + 1 :]) for axis, before, after in window)


def _sum(window: Window, fuse: bool, x: Array) -> Array:
    for span in window:
        x = _sum_along(x, *span, _shifts if fuse and fuses((span,), x) else _reduce_window)
    return x


def _sum_along(x: Array, axis: int, before: int, after: int, narrow: Callable[[Array, int, int, int], Array]) -> Array:
    if x.size == 0:
        return x
    if covers(x, axis, before, after):
        return whole_sum(x, axis)
    return (narrow if before + after < _UNROLLED else _wide)(x, axis, before, after)


def _shifts(x: Array, axis: int, before: int, after: int, term: Callable[[Array], Array] = lambda x: x) -> Array:
    """Add shifted copies. XLA fuses them all into the consumer, so nothing is written to memory."""
    return add(term(shifted(x, (axis,), (step,))) for step in range(-before, after + 1))


def _slices(x: Array, axis: int, before: int, after: int) -> Array:
    """Write one padded copy, and fuse its slices into the consumer."""
    copy, length = padded(x, axis, before, after), x.shape[axis]
    return add(lax.slice_in_dim(copy, k, k + length, axis=axis) for k in range(before + after + 1))


def _reduce_window(x: Array, axis: int, before: int, after: int) -> Array:
    return sliding(x, ((axis, before, after),))


def _wide(x: Array, axis: int, before: int, after: int) -> Array:
    """Sum short runs, then runs of those: about 2 * sqrt(width) additions for each value."""
    width = before + after + 1

    def cost(run: int) -> int:
        runs, left_over = divmod(width, run)
        return runs + (run > 1) * (run + _PASS) + (left_over > 0) * (left_over + 2 * _PASS)

    run = min(range(1, math.isqrt(width) + 1), key=cost)
    if run == 1:
        return _reduce_window(x, axis, before, after)
    runs, left_over = divmod(width, run)
    total = _runs(_runs(x, axis, run, padding=(before, after - left_over)), axis, runs, step=run)
    return total + _runs(x, axis, left_over, padding=(left_over - 1 - after, after)) if left_over else total


def _runs(x: Array, axis: int, width: int, step: int = 1, padding: tuple[int, int] = (0, 0)) -> Array:
    return lax.reduce_window(
        x,
        np.zeros((), x.dtype),
        lax.add,
        window_dimensions=[width if a == axis else 1 for a in range(x.ndim)],
        window_strides=[1] * x.ndim,
        padding=[padding if a == axis else (0, 0) for a in range(x.ndim)],
        window_dilation=[step if a == axis else 1 for a in range(x.ndim)],
    )
