"""Sums over segments: the positions of an example that have the same id. The formulas need nothing else for them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxnorm._plumbing.arrays import wide_dtype, widen
from jaxnorm._plumbing.descriptions import Axes, Pool
from jaxnorm._schedules.plain import Schedule

# A scatter adds its terms in a row. Beyond this many positions it takes two steps, or their rounding would pile up.
_ONE_STEP = 256
# Multiples of 2**32 over the golden ratio spread any regular pattern of positions evenly.
_GOLDEN = np.uint32(2654435769)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SegmentSchedule(Schedule):
    """Statistics have one position for each segment, on the axis that the pool names for them."""

    dense: type[Schedule] = Schedule  # The schedule for sums along axes.
    ids: Any = None  # Padding has a valid id too, and is left out by the mask.

    def sums(self, axes: Axes, *terms: Array) -> Sequence[Array]:
        dense = self.dense(self.shards, self.devices, self.dtype)
        return (dense.for_backward() if self.in_backward else dense).sums(axes, *terms)

    def partial_totals(self, pool: Pool, parameters: Sequence[Array], *terms: Array) -> Sequence[Array]:
        return super().partial_totals(pool, [self.ids, *parameters], *terms)

    def totals(self, pool: Pool, *terms: Array) -> Sequence[Array]:
        return [self._by_segment(_segment_sum, pool, array) for array in self.partial_totals(pool, [], *terms)]

    def count(self, pool: Pool, x: Array, mask: Array | None) -> Array:
        assert mask is not None
        shape = tuple(x.shape[axis] if axis in pool.axes else size for axis, size in enumerate(mask.shape))
        return self.totals(pool, jnp.broadcast_to(mask.astype(wide_dtype(x)), shape))[0]

    def weight(self, pool: Pool, x: Array) -> Array:
        return lax.rsqrt(jnp.maximum(Schedule.count(self, pool, x, None), 1))

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        assert mask is not None
        axis, count = pool.segments or (0, 0)
        valid = dataclasses.replace(self, ids=jnp.where(mask, self.ids, count))
        members = x[tuple(slice(1 if a in pool.axes and size == 1 else None) for a, size in enumerate(valid.ids.shape))]
        anchor = widen(valid._by_segment(_one_member, pool, members))
        if export.is_symbolic_dim(length := self.ids.shape[axis]) or length <= _ONE_STEP:
            return self, x, mask, anchor
        # About 1 position in 16. A segment that has none of them is short, so any member is near its mean.
        picked = np.flatnonzero(np.arange(length, dtype=np.uint32) * _GOLDEN < 2**28).astype(np.int32)
        x, mask, ids = (jnp.take(array, picked, axis, mode="clip") for array in (x, mask, self.ids))
        return dataclasses.replace(self, ids=ids), x, mask, anchor

    def repeat(self, pool: Pool, x: Array, statistic: Array) -> Array:
        return jnp.take_along_axis(statistic, self.ids, (pool.segments or (0,))[0], mode="promise_in_bounds")

    def _by_segment(self, reduce: Callable, pool: Pool, array: Array) -> Array:
        """Apply `reduce(rows, ids, count)` to each example."""
        slots, count = pool.segments or (0, 0)
        examples = [axis for axis in range(array.ndim) if axis not in pool.axes and self.ids.shape[axis] != 1]
        order = (*examples, *pool.axes, *(axis for axis in range(array.ndim) if axis not in (*examples, *pool.axes)))
        positions = range(len(examples), len(examples) + len(pool.axes))

        def of_example(rows: Array, ids: Array) -> Array:
            return reduce(lax.collapse(rows, 0, len(pool.axes)), ids.ravel(), count)

        for _ in examples:
            of_example = jax.vmap(of_example)
        results = of_example(array.transpose(order), self.ids.transpose(order))
        results = jnp.expand_dims(results, [axis for axis in positions if order[axis] != slots])
        return results.transpose(np.argsort(order))


def _one_member(rows: Array, ids: Array, count: int) -> Array:
    if rows.size == 0:
        return jnp.zeros_like(rows, shape=(count, *rows.shape[1:]))
    return jnp.take(rows, jax.ops.segment_max(lax.iota(ids.dtype, ids.shape[0]), ids, count), 0, mode="clip")


def _segment_sum(rows: Array, ids: Array, count: int) -> Array:
    """Each segment gets partial sums in proportion to its size, so their number does not grow with the largest."""
    if export.is_symbolic_dim(length := ids.shape[0]) or length <= _ONE_STEP:
        return jax.ops.segment_sum(rows, ids, count)
    block = max(math.isqrt(length), _ONE_STEP)
    parts = jax.ops.segment_sum(jnp.ones_like(ids), ids, count) // block + 1
    ends, most = jnp.cumsum(parts, dtype=ids.dtype), length // block + count
    scattered = ((lax.iota(np.uint32, length) * _GOLDEN) >> 16).astype(ids.dtype)
    partial_sums = jax.ops.segment_sum(rows, (ends - parts)[ids] + scattered % parts[ids], most)
    segment_of_part = jnp.cumsum(jnp.zeros_like(ends, shape=most).at[ends].add(1, mode="drop"), dtype=ids.dtype)
    return jax.ops.segment_sum(partial_sums, segment_of_part, count, indices_are_sorted=True)
