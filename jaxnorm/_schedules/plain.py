"""The plain schedule: accurate, short and free of barriers. The others override what their platform does badly."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._plumbing.arrays import join, split, wide_dtype, widen
from jaxnorm._plumbing.descriptions import Axes, Pool, Shape

# An operation, or a derivative of one: from a schedule, what it runs over, and its operands.
Spelling = Callable[..., list[Array]]


@dataclasses.dataclass(frozen=True)
class Schedule:
    shards: Shape  # For each axis of x, into how many parts it may be split across devices.
    devices: int  # How many x is likely to be split over.
    dtype: np.dtype  # Of y and dy.
    gradients: tuple[int, ...] = ()  # The operands that get one. The first is x.
    is_differentiated: bool = False  # Whether this is a gradient, or the forward of one.
    in_backward: bool = False

    def for_backward(self) -> Self:
        return dataclasses.replace(self, in_backward=True)

    def with_shards(self, shards: Iterable[int]) -> Self:
        return dataclasses.replace(self, shards=tuple(shards))

    def run(self, spelling: Spelling, over: Any, *operands: Array) -> list[Array]:
        """Call `spelling`, on whichever view of the operands suits the schedule."""
        if not (isinstance(over, Pool) and over.channel_groups and self.gives_groups_an_axis(over, operands[0])):
            return spelling(self, over, *operands)
        axis, groups = over.channel_groups
        pool = over.renumbered(lambda other: other + (other > axis))
        pool = pool._replace(axes=tuple(sorted([axis + 1, *pool.axes])), channel_groups=None)
        shards = (*self.shards[:axis], math.gcd(self.shards[axis], groups), 1, *self.shards[axis + 1 :])
        results = self.with_shards(shards).run(spelling, pool, *(split(array, axis, groups) for array in operands))
        return [join(result, axis) for result in results]

    def gives_groups_an_axis(self, pool: Pool, x: Array) -> bool:
        return True

    def stored(self, array: Any) -> Any:
        """An array that is worth writing to memory whole."""
        return array

    def sums(self, axes: Axes, *terms: Array) -> Sequence[Array]:
        """The sums of arrays of one shape, keeping dimensions."""
        return [array.sum(axes, keepdims=True) for array in terms]

    def sums_to(self, *requests: tuple[Shape, Array]) -> Sequence[Array]:
        """Sum each array down to the shape before it: together, if those agree."""
        shapes, terms = zip(*requests, strict=True)
        if len(set(shapes)) > 1:
            return [self.sums_to(request)[0] for request in requests]
        axes = tuple(axis for axis, size in enumerate(shapes[0]) if size != terms[0].shape[axis])
        return self.sums(axes, *terms) if axes else terms

    def partial_totals(self, pool: Pool, parameters: Sequence[Array], *terms: Array) -> Sequence[Array]:
        """Sums over those of the pool's axes along which the parameters are constant."""
        axes = [axis for axis in pool.axes if all(parameter.shape[axis] == 1 for parameter in parameters)]
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(terms[0].shape))
        return self.sums_to(*((shape, array) for array in terms))

    def totals(self, pool: Pool, *terms: Array) -> Sequence[Array]:
        """The sums over this device's part of each pool."""
        return [in_groups(pool, jnp.sum, total) for total in self.partial_totals(pool, [], *terms)]

    def count(self, pool: Pool, x: Array, mask: Array | None) -> Array:
        valid = np.ones((1,) * x.ndim, bool) if mask is None else mask
        repeats = math.prod(x.shape[axis] for axis in pool.axes if valid.shape[axis] == 1)
        if pool.channel_groups and valid.shape[axis := pool.channel_groups[0]] == 1:
            repeats *= x.shape[axis] // pool.channel_groups[1]
        counts = in_groups(pool, jnp.sum, valid.sum(pool.axes, dtype=wide_dtype(x), keepdims=True))
        return counts * jnp.full(counts.shape, jnp.asarray(repeats, counts.dtype))

    def weight(self, pool: Pool, x: Array) -> Array:
        """Multiplied by this before they are squared, the terms of a mean overflow only if it does."""
        return 1 / jnp.sqrt(jnp.maximum(self.count(pool, x, None), 1))

    def repeat(self, pool: Pool, x: Array, statistic: Array) -> Array:
        """One value for each pool, as an array that broadcasts to `x`."""
        if not pool.channel_groups or statistic.shape[axis := pool.channel_groups[0]] == 1:
            return statistic
        return statistic.repeat(x.shape[axis] // statistic.shape[axis], axis)

    def spread(self, pool: Pool, x: Array, *statistics: Array) -> Sequence[Array]:
        """`repeat`, for values that a loop over all of `x` will read."""
        return [self.repeat(pool, x, statistic) for statistic in statistics]

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        """At least 1 in 32 of the valid values, with a schedule to sum them, their mask, and one for each pool."""
        lowest = jnp.finfo(x.dtype).min
        valid = x if mask is None else jnp.where(mask, x, lowest)
        return self, x, mask, widen(in_groups(pool, jnp.max, valid.max(pool.axes, keepdims=True, initial=lowest)))

    def needed_where(self, is_needed: Array, function: Callable[[], Array]) -> Array:
        """`function()`, of which the values that are not needed may come out as 0."""
        return function()

    def kept_or_found(self, kept: Any, statistics_of: Callable, pool: Pool, x: Array, mask: Array | None) -> Any:
        """The statistics that were kept, unless finding them again is cheaper than reading them."""
        return kept

    def on_each_device(self, statistics_of: Callable, pool: Pool, x: Array, mask: Array | None) -> Any:
        return statistics_of(self, pool, x, mask)


def in_groups(pool: Pool, reduce: Callable, array: Array) -> Array:
    """Reduce each group of adjacent channels to one value."""
    return reduce(split(array, *pool.channel_groups), pool.channel_groups[0] + 1) if pool.channel_groups else array
