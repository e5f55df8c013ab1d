"""What the CPU's and the GPU's schedules share: a sampled pivot, and groups that are summed channel by channel."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxnorm._plumbing import collectives
from jaxnorm._plumbing.arrays import join, split, widen
from jaxnorm._plumbing.descriptions import Pool, Shape
from jaxnorm._schedules.plain import Schedule

# The mean of 1 value in 32, however they are picked, lies within sqrt(32) deviations of the mean of all.
_RATE = 32
# With fewer positions than this, a sum for each channel of a group is too large an array.
_FEW_POSITIONS = 16


class TunedSchedule(Schedule):
    def stored(self, array: Any) -> Any:
        return lax.optimization_barrier(array)

    def gives_groups_an_axis(self, pool: Pool, x: Array) -> bool:
        positions = math.prod(x.shape[axis] for axis in pool.axes)
        return not export.is_symbolic_dim(positions) and positions < _FEW_POSITIONS

    def on_each_device(self, statistics_of: Callable, pool: Pool, x: Array, mask: Array | None) -> Any:
        """Give each shard of the batch a pivot of its own, so that one all-reduce is enough."""
        parts = self.shards[0] if 0 in pool.axes else 1
        if parts == 1 or pool.names or jax.sharding.get_abstract_mesh().manual_axes:
            return statistics_of(self, pool, x, mask)
        names: list[str] = []

        def of_parts(parts: int, x: Array, mask: Array | None) -> Any:
            if parts == 1:
                schedule = dataclasses.replace(
                    self, shards=(1, *self.shards[1:]), devices=self.devices // self.shards[0]
                )
                return statistics_of(schedule, pool._replace(names=tuple(names)), x, mask)
            names.append(f"jaxnorm_shards_{len(names)}")
            count = next((n for n in range(collectives.MOST_GATHERED, 1, -1) if parts % n == 0), parts)
            mask = None if mask is None else jnp.broadcast_to(mask, (len(x), *mask.shape[1:]))
            arrays = jax.tree.map(lambda array: split(array, 0, count), (x, mask))
            return jax.vmap(functools.partial(of_parts, parts // count), 0, None, names[-1])(*arrays)

        return of_parts(parts, x, mask)

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        x, mask = self._share(pool, x, mask, _RATE)
        # The first value costs no kernel, but a slice of a sharded axis moves data. Any valid one will do.
        if any(self.shards[axis] > 1 for axis in pool.axes):
            return self, x, mask, super().sample(pool, *self._share(pool, x, mask, 4))[-1]
        if mask is not None or x.size == 0:
            return super().sample(pool, x, mask)
        first = x[tuple(slice(1 if axis in pool.axes else None) for axis in range(x.ndim))]
        if pool.channel_groups:
            axis, groups = pool.channel_groups
            first = lax.slice_in_dim(first, 0, None, x.shape[axis] // groups, axis)
        return self, x, None, widen(first)

    def _share(self, pool: Pool, x: Array, mask: Array | None, rate: float) -> tuple[Array, Array | None]:
        """At least 1 in `rate` of the valid values, taken without moving any between devices."""
        for axis in pool.axes:
            if not export.is_symbolic_dim(length := x.shape[axis] // self.shards[axis]):
                kept = math.ceil(length / rate)
                if kept < length:
                    x, mask, thinned_by = _thinned(x, mask, axis, self.shards[axis], kept)
                    rate /= thinned_by
        return x, mask


def _thinned(x: Array, mask: Array | None, axis: int, parts: int, kept: int) -> tuple[Array, Array | None, float]:
    """Keep `kept` positions in each part of `axis`. Also return the most that this divides the valid values by."""
    length = x.shape[axis] // parts
    if (mask is None or mask.shape[axis] == 1) and parts == 1:
        return lax.slice_in_dim(x, 0, kept, axis=axis), mask, length / kept
    x = split(x, axis, parts)
    if mask is None or mask.shape[axis] == 1:
        return join(lax.slice_in_dim(x, 0, kept, axis=axis + 1), axis), mask, length / kept

    # Padding may lie anywhere, so cut the axis into runs and take a valid position from each run that has one.
    run = length // kept
    kept = math.ceil(length / run)
    widths = [(0, kept * run - length if a == axis + 1 else 0) for a in range(x.ndim)]
    in_runs = split(jnp.pad(split(mask, axis, parts), widths), axis + 1, kept)
    first = in_runs.argmax(axis + 2)
    positions = first + run * lax.broadcasted_iota(first.dtype, first.shape, axis + 1)
    picked = jnp.take_along_axis(x, positions, axis + 1, mode="promise_in_bounds")
    return join(picked, axis), join(in_runs.any(axis + 2), axis), run


def together(arrays: Sequence[Array], axes: Sequence[int]) -> tuple[Array, ...]:
    """The sums of arrays of one shape, as one reduction."""
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    return lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(operator.add, a, b)), axes)


def runs(shape: Shape, axes: Sequence[int]) -> list[list[int]]:
    """`axes`, in groups of adjacent ones."""
    return [list(run) for is_in, run in itertools.groupby(range(len(shape)), key=axes.__contains__) if is_in]
