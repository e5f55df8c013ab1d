"""The plain schedule for LRN's window sums and powers.

Every sum, here and on each platform, adds only values that lie in the window. Running sums, differences of cumulative
sums and banded matrix products do not: in them, one huge or NaN value spoils distant results.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import xlogy

from jaxnorm._plumbing.arrays import nan_if_infinite, widen
from jaxnorm._plumbing.descriptions import Axes, Window
from jaxnorm._schedules.plain import Schedule

Pair: TypeAlias = tuple[Array, Array]

# One loop adds up to this many slices. Wider windows first take the sums of short runs.
_UNROLLED = 17
_LONGEST_RUN = 8


class Terms(NamedTuple):
    denominator: Array
    direct: Array
    indirect: Array


class LrnSchedule(Schedule):
    def sum_of_squares(self, window: Window, x: Array) -> Array:
        return self.window_sum(window, jnp.square(widen(x)))

    def terms_of_dx(
        self, window: Window, terms: Callable[..., Terms], dy: Array, x: Array, alpha: Array, headroom: Array
    ) -> Pair:
        """The direct term at each position, and the sum of the indirect terms of the windows that hold it.

        `terms` takes `dy`, `x`, the sum of squares and, if given, alpha.
        """
        _, direct, indirect = terms(dy, widen(x), self.sum_of_squares(window, x))
        return direct, self.window_sum(window.mirrored, indirect)

    def window_sum(self, window: Window, values: Array) -> Array:
        """From slices of one padded copy."""
        if values.size == 0:
            return values
        whole = [span for span in window.spans if span[1] == span[2] == values.shape[span[0]] - 1]
        sliding = [span for span in window.spans if span not in whole]
        for axis, _, _ in whole:
            # XLA would divide by a broadcast array through its reciprocal, which underflows near the largest floats.
            values = self.stored(jnp.broadcast_to(values.sum(axis, keepdims=True), values.shape))
        values = self.padded(values, sliding)
        for axis, before, after in sliding:
            values = self._sum_of_slices(values, axis, before + after + 1)
        return values

    def padded(self, values: Array, spans: Iterable[tuple[int, int, int]]) -> Array:
        return padded(values, spans)

    def _sum_of_slices(self, values: Array, axis: int, count: int, step: int = 1) -> Array:
        """Each position's sum of `count` values that lie `step` apart, wherever all of them exist."""
        length = values.shape[axis] - (count - 1) * step

        def slices(places: range) -> list[Array]:
            return [lax.slice_in_dim(values, place * step, place * step + length, axis=axis) for place in places]

        if count <= _UNROLLED:
            return add(slices(range(count)))
        run = min(math.ceil(count / _UNROLLED) + 1, _LONGEST_RUN)
        runs = self.stored(self._sum_of_slices(values, axis, run, step))
        in_runs = lax.slice_in_dim(self._sum_of_slices(runs, axis, count // run, step * run), 0, length, axis=axis)
        return add([in_runs, *slices(range(count - count % run, count))])

    def divide_by_power(self, window: Window, values: Array, base: Array, beta: Array) -> Array:
        """`values * base**-beta`, or NaN where `base` has overflowed. XLA's own power is slower than the rest of LRN.

        It multiplies by one factor at a time, since the whole power can underflow where the result does not.
        """
        if not window.beta:  # xlogy makes 0 ** 0 come out as 1.
            root = jnp.exp(xlogy(-beta / 2, nan_if_infinite(base)))
            return values * root * root
        if not is_in_quarters(window.beta):
            root = self.power(base, -window.beta / 2)
            return values * root * root
        whole, quarters = divmod(int(4 * window.beta), 4)
        values = values * self.inverse_quarters(base, quarters) if quarters else values
        return values / nan_if_infinite(base) if whole else values

    def power(self, base: Array, exponent: float) -> Array:
        return jnp.exp(exponent * jnp.log(nan_if_infinite(base)))

    def inverse_quarters(self, base: Array, quarters: int) -> Array:
        return half_power(lax.rsqrt(nan_if_infinite(base)), quarters)


def is_in_quarters(beta: float | None) -> bool:
    """Whether the power is a product of square roots."""
    return beta is not None and (4 * beta).is_integer() and 0 < beta < 2


def half_power(base: Array, halves: int) -> Array:
    """`base**(halves / 2)`, for 1 to 3 halves."""
    return base if halves == 2 else jnp.sqrt(base) if halves == 1 else base * jnp.sqrt(base)


def padded(x: Array, spans: Iterable[tuple[int, int, int]]) -> Array:
    reach = {axis: (before, after, 0) for axis, before, after in spans}
    return lax.pad(x, np.zeros((), x.dtype), [reach.get(axis, (0, 0, 0)) for axis in range(x.ndim)])


def shifted(x: Array, axes: Axes, steps: Iterable[int]) -> Array:
    """At each position, the value that lies `steps` further along `axes`, or 0 past the edge."""
    return padded(x, [(axis, -step, step) for axis, step in zip(axes, steps, strict=True)])


def add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
