"""The pieces that window sums are made of.

Every sum adds only values that lie in the window. Running sums, differences of cumulative sums and
banded matrix products do not: in them, one huge or NaN value spoils distant results.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._types import Axes, Window


def mirrored(window: Window) -> Window:
    """The positions whose windows hold a position."""
    return tuple((axis, after, before) for axis, before, after in window)


def size(window: Window) -> int:
    return math.prod(before + after + 1 for _, before, after in window)


def offsets(window: Window) -> list[tuple[int, ...]]:
    return list(itertools.product(*(range(-before, after + 1) for _, before, after in window)))


def padded(x: Array, *window: tuple[int, int, int]) -> Array:
    return lax.pad(x, np.zeros((), x.dtype), [(*sides, 0) for sides in _reach(window, x)])


def shifted(x: Array, axes: Axes, steps: tuple[int, ...]) -> Array:
    """At each position, the value that lies `steps` further along `axes`, or 0 past the edge."""
    by = dict(zip(axes, steps, strict=True))
    return lax.pad(x, np.zeros((), x.dtype), [(-by.get(axis, 0), by.get(axis, 0), 0) for axis in range(x.ndim)])


def sliding(x: Array, window: Window) -> Array:
    padding = _reach(window, x)
    return lax.reduce_window(x, np.zeros((), x.dtype), lax.add, [sum(sides) + 1 for sides in padding], None, padding)


def _reach(window: Window, x: Array) -> list[tuple[int, int]]:
    reach = {axis: (before, after) for axis, before, after in window}
    return [reach.get(axis, (0, 0)) for axis in range(x.ndim)]


def covers(x: Array, axis: int, before: int, after: int) -> bool:
    return before == after == x.shape[axis] - 1


def whole_sum(x: Array, axis: int) -> Array:
    # XLA would divide by a broadcast array through its reciprocal, which underflows near the largest floats.
    return lax.optimization_barrier(jnp.broadcast_to(x.sum(axis, keepdims=True), x.shape))


def add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)
