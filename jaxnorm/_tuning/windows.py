"""Sums over a sliding window that is cut at both ends.

Every form adds only values that lie in the window. Running sums, differences of cumulative sums and
banded matrix products do not: in them, one huge or NaN value spoils distant results.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._tuning.fusion import barrier
from jaxnorm._tuning.platforms import by_platform
from jaxnorm._tuning.powers import is_cheap
from jaxnorm._types import Window

# Up to this width a window is unrolled. The limit bounds the size of the program.
_UNROLLED = 11
# A fused sum tests for the edges inside its consumer's loop. On CPU that stops the loop from vectorising beyond
# this width, along the last axis, beside exp and log, and beside several 16-bit inputs.
_FUSED_ON_CPU = 5
# A pass over memory costs about this many additions for each value.
_PASS = 6


def window_sum_of_squares(x: Array, window: Window, beta: float | None) -> Array:
    """For a loop that goes on to take the power `beta`, which is None if traced."""
    if not window:
        return x * x
    first, *rest = window
    squares = _sum_along(x, *first, _slices, jnp.square, fuse=is_cheap(beta))
    return window_sum(squares, tuple(rest), beta, x.dtype) if rest else squares


def window_sum(values: Array, window: Window, beta: float | None, dtype: np.dtype) -> Array:
    """The sum of costly `values`, for a loop that also takes the power `beta` and reads `dtype`."""
    fuse = is_cheap(beta) and dtype.itemsize > 2

    def add_up(values: Array, window: Window) -> Array:
        for span in window:
            values = _sum_along(values, *span, _reduce_window, lambda value: value, fuse)
        return values

    # The barrier keeps each value from being computed once for every window that holds it.
    # custom_linear_solve lets us name the transpose. The one that JAX derives writes a wider, padded array.
    return lax.custom_linear_solve(
        lambda values: values,
        barrier(values),
        solve=lambda _, values: add_up(values, window),
        transpose_solve=lambda _, values: add_up(values, mirrored(window)),
    )


def mirrored(window: Window) -> Window:
    """The positions whose windows hold a position."""
    return tuple((axis, after, before) for axis, before, after in window)


def afresh(x: Array, alpha: Array, window: Window, beta: float | None) -> tuple[Array, Array]:
    """Copies that a CPU computes on again, where it would keep earlier results in memory, which is slower.

    A sum of squares that is not fused is in memory anyway, so then only what follows it is redone.
    A costly power is better kept.
    """
    if not is_cheap(beta):
        return x, alpha
    if all(_fuses_on_cpu(x, axis, before + after + 1) for axis, before, after in window):
        return barrier(x), alpha
    return x, barrier(alpha)


def _sum_along(x: Array, axis: int, before: int, after: int, unfused: Callable, term: Callable, fuse: bool) -> Array:
    length = x.shape[axis]
    if x.size == 0:
        return x
    if isinstance(length, int):
        before, after = min(before, length - 1), min(after, length - 1)
        if before == after == length - 1:
            return jnp.broadcast_to(term(x).sum(axis, keepdims=True), x.shape)
    width = before + after + 1
    if width > _UNROLLED:
        return _wide(term(x), axis, before, after)
    shifts = functools.partial(_shifts, axis=axis, before=before, after=after, term=term)
    if fuse and _fuses_on_cpu(x, axis, width):
        return shifts(x)
    return by_platform(x, cpu=lambda x: unfused(term(x), axis, before, after), accelerator=shifts)


def _fuses_on_cpu(x: Array, axis: int, width: int) -> bool:
    return width <= _FUSED_ON_CPU and any(size != 1 for size in x.shape[axis + 1 :])


def _shifts(x: Array, axis: int, before: int, after: int, term: Callable) -> Array:
    """Add shifted copies. XLA fuses them all into the consumer, so nothing is written to memory."""
    return _add(term(_pad(x, axis, -k, k)) for k in range(-before, after + 1))


def _slices(x: Array, axis: int, before: int, after: int) -> Array:
    """Write one padded copy, and fuse its slices into the consumer."""
    padded, length = _pad(x, axis, before, after), x.shape[axis]
    return _add(lax.slice_in_dim(padded, k, k + length, axis=axis) for k in range(before + after + 1))


def _reduce_window(x: Array, axis: int, before: int, after: int) -> Array:
    return _sliding(x, axis, before + after + 1, padding=(before, after))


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
    total = _sliding(_sliding(x, axis, run, padding=(before, after - left_over)), axis, runs, step=run)
    return total + _sliding(x, axis, left_over, padding=(left_over - 1 - after, after)) if left_over else total


def _sliding(x: Array, axis: int, width: int, step: int = 1, padding: tuple[int, int] = (0, 0)) -> Array:
    return lax.reduce_window(
        x,
        np.zeros((), x.dtype),
        lax.add,
        window_dimensions=[width if a == axis else 1 for a in range(x.ndim)],
        window_strides=[1] * x.ndim,
        padding=[padding if a == axis else (0, 0) for a in range(x.ndim)],
        window_dilation=[step if a == axis else 1 for a in range(x.ndim)],
    )


def _pad(x: Array, axis: int, before: int, after: int) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [(before, after, 0) if a == axis else (0, 0, 0) for a in range(x.ndim)])


def _add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
