"""LRN in loops that a CPU can vectorise."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm._plumbing.arrays import widen
from jaxnorm._plumbing.descriptions import Window
from jaxnorm._schedules.cpu import polynomials, rows
from jaxnorm._schedules.plain import Spelling
from jaxnorm._schedules.plain_lrn import LrnSchedule, Pair, Terms, add, half_power, is_in_quarters, shifted
from jaxnorm._schedules.tuned import TunedSchedule

# Each shifted copy tests for the edge inside its consumer's loop, which stops vectorising beyond this many.
_SHIFTED = 5
_LONG_ROW = 128
_VECTOR = 8


class CpuLrnSchedule(LrnSchedule, TunedSchedule):
    def run(self, spelling: Spelling, window: Window, *operands: Array) -> list[Array]:
        x = operands[0]
        row = x.shape[-1] if x.ndim else _LONG_ROW
        is_awkward = not export.is_symbolic_dim(row) and row < _LONG_ROW and row % _VECTOR
        after_window = range(max((0, *window.axes)) + 1, x.ndim)
        start = rows.first_mergeable(after_window, self.shards, *operands) if is_awkward else x.ndim
        return rows.in_long_rows(functools.partial(spelling, self, window), start, operands)

    def sum_of_squares(self, window: Window, x: Array) -> Array:
        if _shifts_squares(window, x):
            return add(jnp.square(shifted(x, window.axes, steps)) for steps in window.offsets)
        return super().sum_of_squares(window, x)

    def terms_of_dx(
        self, window: Window, terms: Callable[..., Terms], dy: Array, x: Array, alpha: Array, headroom: Array
    ) -> Pair:
        """Only the indirect term is written to memory. Barriers stop XLA reusing the rest, which is faster to redo."""
        x = lax.optimization_barrier(x)
        indirect = self.stored(terms(dy, widen(x), self.sum_of_squares(window, x)).indirect)
        # Along the last axis, LLVM copes with five shifts beside square roots. With three it is half as fast.
        if _can_shift(window, x) or (window.size == _SHIFTED and is_in_quarters(window.beta)):
            indirect = add(shifted(indirect, window.axes, steps) for steps in window.mirrored.offsets)
        else:
            indirect = self.window_sum(window.mirrored, indirect)
        if _shifts_squares(window, x):
            x = lax.optimization_barrier(x)
        elif is_in_quarters(window.beta):
            alpha = lax.optimization_barrier(alpha)
        return terms(dy, widen(x), self.sum_of_squares(window, x), alpha).direct, indirect

    def power(self, base: Array, exponent: float) -> Array:
        return (
            polynomials.power(base, exponent) if polynomials.can_take(base, exponent) else super().power(base, exponent)
        )

    def inverse_quarters(self, base: Array, quarters: int) -> Array:
        # rsqrt is slower than a root and a division, and JAX 0.10 writes a quotient with two uses to memory.
        return half_power(jnp.sqrt(base), 4 - quarters) / base


def _shifts_squares(window: Window, x: Array) -> bool:
    """Whether the loop that takes the power can also test for edges. Beside a general one, or in 16 bits, it cannot."""
    return _can_shift(window, x) and is_in_quarters(window.beta) and x.dtype.itemsize > 2


def _can_shift(window: Window, x: Array) -> bool:
    has_rows = all(any(length != 1 for length in x.shape[axis + 1 :]) for axis in window.axes)
    return has_rows and window.size <= _SHIFTED
