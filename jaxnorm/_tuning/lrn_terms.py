"""Which of the terms of LRN's gradient are written to memory, and which are computed again."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays import widen
from jaxnorm._lowering import as_written
from jaxnorm._tuning import taps, windows_on_cpu
from jaxnorm._tuning.powers import is_cheap
from jaxnorm._tuning.windows_on_accelerator import sum_of_products
from jaxnorm._types import Lrn


class Terms(NamedTuple):
    denominator: Array
    direct: Array
    pull: Array


Pair = tuple[Array, Array]
# From dy, x, the window's sum of squares and, optionally, alpha.
Formula = Callable[..., Terms]


def sum_of_squares(static: Lrn, x: Array) -> Array:
    return windows_on_cpu.sum_of_squares(static, x) if static.on_cpu else sum_of_products(static.window, x, x)


def direct_and_pulls(static: Lrn, terms: Formula, dy: Array, x: Array, alpha: Array, lift: Array) -> Pair:
    """The direct term at each position, and the sum of the pulls of the windows that hold it."""
    # Stop XLA keeping the forward pass's terms in memory until now: recomputing them is faster than rereading them.
    squared, x = widen(x) * widen(x), lax.optimization_barrier(x)
    if static.on_cpu:
        return _writing_pulls(static, terms, dy, x, alpha)
    # In larger windows an H100 needs longer for the extra powers than for writing and reading an array.
    largest = 5 if is_cheap(static.beta) or x.dtype.itemsize > 2 else 3
    if taps.size(static.window) <= largest:
        return _recomputing_taps(static, terms, dy, x)
    if len(static.window) > 1 and taps.size(static.window) > 9:
        return _writing_both(static, terms, dy, x)
    return _writing_shares(static, terms, dy, x, squared, lift)


def _writing_pulls(static: Lrn, terms: Formula, dy: Array, x: Array, alpha: Array) -> Pair:
    pull = terms(widen(dy), widen(x), sum_of_squares(static, x)).pull
    pulls = windows_on_cpu.mirrored_sum(static, lax.optimization_barrier(pull))
    # Stop XLA reusing a cheap power, or squares that it would otherwise never write: both are faster to recompute.
    if windows_on_cpu.shifts_squares(static, x):
        x = lax.optimization_barrier(x)
    elif is_cheap(static.beta):
        alpha = lax.optimization_barrier(alpha)
    return terms(widen(dy), widen(x), sum_of_squares(static, x), alpha).direct, pulls


def _recomputing_taps(static: Lrn, terms: Formula, dy: Array, x: Array) -> Pair:
    """One kernel: each neighbour's terms come from shifted copies of `x` and `dy`, so no costly value is shared."""
    offsets = taps.offsets(static.window)

    def at(array: Array, *steps: tuple[int, ...]) -> Array:
        return taps.shifted(array, static.axes, tuple(map(sum, zip(*steps, strict=True))))

    def terms_at(step: tuple[int, ...]) -> Terms:
        squares = taps.add(jnp.square(widen(at(x, step, offset))) for offset in offsets)
        # Past the edge the window may hold only zeros, which a bias of 0 would turn into NaN.
        squares = jnp.where(at(jnp.ones(x.shape, bool), step), squares, 1)
        return terms(widen(at(dy, step)), widen(at(x, step)), squares)

    pulls = taps.add(terms_at(tuple(-n for n in offset)).pull for offset in offsets)
    return terms_at((0,) * len(static.axes)).direct, pulls


def _writing_both(static: Lrn, terms: Formula, dy: Array, x: Array) -> Pair:
    """Two kernels, with the fewest taps. Those of a box are dear, since each tests two edges."""
    _, direct, pull = terms(widen(dy), widen(x), sum_of_squares(static, x))
    direct, pull = lax.optimization_barrier((direct, pull))
    return direct, as_written(lambda pull: taps.sliding(pull, taps.mirrored(static.window)), pull)


def _writing_shares(static: Lrn, terms: Formula, dy: Array, x: Array, squared: Array, lift: Array) -> Pair:
    """Two kernels: the first writes `pull / x`, from which the second gets both terms without reading `dy`."""
    share = terms(widen(dy), jnp.ones_like(squared), sum_of_products(static.window, x, x, squared)).pull
    share, x = lax.optimization_barrier(share), lax.optimization_barrier(x)
    denominator = terms(share, widen(x), sum_of_products(static.window, x, x, squared)).denominator
    return share * (denominator / lift), sum_of_products(taps.mirrored(static.window), share, x)
