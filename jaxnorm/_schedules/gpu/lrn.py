"""LRN with window sums that a GPU computes inside their consumer's kernel, and few large arrays written."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxnorm._plumbing.arrays import masked, nan_if_infinite, split, widen
from jaxnorm._plumbing.descriptions import Window
from jaxnorm._schedules.plain_lrn import LrnSchedule, Pair, Terms, add, is_in_quarters, padded, shifted
from jaxnorm._schedules.tuned import TunedSchedule

# Up to this many values a window is unrolled.
_UNROLLED = 33
# In a wider one, this many neighbours share the sum of what their windows have in common.
_RUN = 8


class GpuLrnSchedule(LrnSchedule, TunedSchedule):
    def sum_of_squares(self, window: Window, x: Array) -> Array:
        return self._sum_of_products(window, x, x)

    def power(self, base: Array, exponent: float) -> Array:
        return jnp.exp2(exponent / math.log(2) * jnp.log(nan_if_infinite(base)))  # exp2 is one instruction.

    def terms_of_dx(
        self, window: Window, terms: Callable[..., Terms], dy: Array, x: Array, alpha: Array, headroom: Array
    ) -> Pair:
        # Stop XLA keeping the forward pass's terms in memory until now: recomputing them is faster than rereading them.
        squared, x = widen(x) * widen(x), lax.optimization_barrier(x)
        # In larger windows an H100 needs longer for the extra powers than for writing and reading an array.
        if window.size <= (5 if is_in_quarters(window.beta) or x.dtype.itemsize > 2 else 3):
            return _in_one_kernel(window, terms, dy.astype(self.dtype), x)
        if len(window.spans) > 1 and window.size > 9:  # A box's taps are dear, since each tests two edges.
            direct, indirect = self.stored(terms(dy, widen(x), self.sum_of_squares(window, x))[1:])
            return direct, _sliding(indirect, window.mirrored)
        # One kernel writes `indirect / x`, from which a second gets both terms without reading dy.
        share = terms(dy, jnp.ones_like(squared), self._sum_of_products(window, x, x, squared)).indirect
        share, x = self.stored(share), lax.optimization_barrier(x)
        denominator = terms(share, widen(x), self._sum_of_products(window, x, x, squared)).denominator
        return share * (denominator / headroom), self._sum_of_products(window.mirrored, share, x)

    def _sum_of_products(self, window: Window, a: Array, b: Array, products: Array | None = None) -> Array:
        """The window's sum of `a * b`. Pass `products` to reuse the small sums that were made from it before."""

        def tap(*steps: int) -> Array:
            # XLA fuses shifted copies of arrays that are in memory, but would write their product out.
            return widen(shifted(a, window.axes, steps)) * widen(shifted(b, window.axes, steps))

        if window.size <= _UNROLLED:
            return add(tap(*steps) for steps in window.offsets)
        products = widen(a) * widen(b) if products is None else products
        (axis, before, after), length = window.spans[0], a.shape[window.axes[0]]
        if len(window.spans) > 1 or export.is_symbolic_dim(length):
            return _sliding(products, window)
        if before == after == length - 1:
            return self.window_sum(window, products)

        # The windows of a run of neighbours have whole blocks in common. The rest of each is added tap by tap.
        spare = _RUN - 1
        blocks, left_over = divmod(window.size - spare, _RUN)
        whole, lead = divmod(before - spare, _RUN)
        count = math.ceil((lead + length) / _RUN)
        totals = split(padded(products, [(axis, lead, count * _RUN - lead - length)]), axis, count).sum(axis + 1)
        common = _sliding(totals, Window(((axis, whole, blocks - 1 - whole),)))
        place = lax.broadcasted_iota(np.int32, a.shape, axis) % _RUN
        before_blocks = [masked(tap(k - before), place + k < spare) for k in range(spare)]
        after_blocks = [masked(tap(after - k), k < place + left_over) for k in range(spare + left_over)]
        return add(
            [lax.slice_in_dim(jnp.repeat(common, _RUN, axis), 0, length, axis=axis), *before_blocks, *after_blocks]
        )


def _in_one_kernel(window: Window, terms: Callable[..., Terms], dy: Array, x: Array) -> Pair:
    """Each neighbour's terms come from shifted copies of `x` and `dy`, so no costly value is shared."""

    def at(array: Array, *steps: tuple[int, ...]) -> Array:
        return shifted(array, window.axes, map(sum, zip(*steps, strict=True)))

    def terms_at(step: tuple[int, ...]) -> Terms:
        squares = add(jnp.square(widen(at(x, step, offset))) for offset in window.offsets)
        # Past the edge the window may hold only zeros, which a bias of 0 would turn into NaN.
        squares = jnp.where(at(jnp.ones(x.shape, bool), step), squares, 1)
        return terms(widen(at(dy, step)), widen(at(x, step)), squares)

    return terms_at((0,) * len(window.axes)).direct, add(terms_at(step).indirect for step in window.mirrored.offsets)


def _sliding(x: Array, window: Window) -> Array:
    reach = {axis: (before, after) for axis, before, after in window.spans}
    padding = [reach.get(axis, (0, 0)) for axis in range(x.ndim)]
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, [sum(sides) + 1 for sides in padding], None, padding)
