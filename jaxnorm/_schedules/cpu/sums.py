"""Long sums that a CPU vectorises, with no large array written."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm._plumbing.arrays import split
from jaxnorm._plumbing.descriptions import Axes, Pool, Shape
from jaxnorm._schedules.cpu import rows
from jaxnorm._schedules.plain import Spelling
from jaxnorm._schedules.tuned import TunedSchedule, runs, together

# LLVM unrolls a sum of up to this many terms, and can then vectorise the loop around it.
_LONGEST_BLOCK = 14
# A gradient brings the layers after it into the loop, such as a residual sum and its ReLU, so fewer terms fit.
_GRADIENT_BLOCK = 8
# A row up to this long is one block: the library is slow to add two or three partial sums.
_SHORT_ROW = 32
# How many blocks of a row lie side by side: a few vectors' worth.
_LANES = (16, 24)
# Before this version, XLA writes the squares to memory first.
_LIBRARY_SQUARES = jax.__version_info__ >= (0, 10)


@dataclasses.dataclass(frozen=True)
class CpuSchedule(TunedSchedule):
    reads_x_alone: bool = False  # In float32 or more, and with no mask. XLA's library can then square it as it adds.

    def run(self, spelling: Spelling, over: Any, *operands: Array) -> list[Array]:
        x, *others = operands
        if over is None:
            # In float32, short rows cost less than the pass that merging them adds to a ReLU.
            mergeable = range(x.ndim) if self.dtype.itemsize == 2 else ()
        else:
            # Write x, and dx, to memory, or every loop that reads one redoes whatever made it.
            mergeable, x = over.axes, lax.optimization_barrier(x)
        is_short = x.ndim and not export.is_symbolic_dim(x.shape[-1]) and x.shape[-1] < _LANES[0]
        start = rows.first_mergeable(mergeable, self.shards, x, *others) if is_short else x.ndim
        over = over and over.renumbered(lambda axis: min(axis, start))
        schedule = dataclasses.replace(self, reads_x_alone=not others and x.dtype.itemsize > 2)
        results = rows.in_long_rows(functools.partial(TunedSchedule.run, schedule, spelling, over), start, [x, *others])
        return [lax.optimization_barrier(dx) for dx in results] if self.gradients and over else results

    def spread(self, pool: Pool, x: Array, *statistics: Array) -> Sequence[Array]:
        """Finish them here, or the loop redoes their arithmetic."""
        return _stored(super().spread(pool, x, *statistics))

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        return dataclasses.replace(self, reads_x_alone=False), *super().sample(pool, x, mask)[1:]

    def needed_where(self, is_needed: Array, function: Callable[[], Array]) -> Array:
        if self.devices > 1:  # They would have to agree first.
            return function()
        return lax.cond(is_needed.any(), function, lambda: is_needed.astype(jax.eval_shape(function).dtype))

    def sums(self, axes: Axes, *terms: Array) -> Sequence[Array]:
        is_one_row_sum = _LIBRARY_SQUARES and self.reads_x_alone and len(terms) == 1 and axes == (terms[0].ndim - 1,)
        if is_one_row_sum or any(self.shards[axis] > 1 for axis in axes):  # Blocks could cut across shards.
            return [_in_steps(array, axes, self.shards) for array in terms]
        cuttable = [axis for axis in axes if not export.is_symbolic_dim(terms[0].shape[axis])]
        if math.prod(terms[0].shape[axis] for axis in cuttable) >= 4:
            terms = _block_sums(terms, cuttable, _GRADIENT_BLOCK if self.in_backward else _LONGEST_BLOCK)
        sums = [_in_steps(array, axes, self.shards) for array in terms]
        # If a parameter is frozen, XLA would drop its sum from the pair, and write the other's terms to memory.
        return _stored(sums) if self.in_backward and len(sums) > 1 else sums


def _stored(small: Sequence[Array]) -> Sequence[Array]:
    # JAX 0.10 fuses across a barrier, but not across a stack.
    return jnp.unstack(lax.optimization_barrier(jnp.stack(jnp.broadcast_arrays(*small))))


def _in_steps(values: Array, axes: Axes, shards: Shape) -> Array:
    """Over several axes at once, JAX 0.7 adds thousands of terms in a row, and their rounding piles up."""
    for axis in [axis for axis in axes if values.shape[axis] != 1][:0:-1]:
        # No step but the last crosses between devices.
        values = lax.optimization_barrier(split(values, axis, shards[axis]).sum(axis + 1))
    return values.sum(axes, keepdims=True)


def _block_sums(arrays: Sequence[Array], cuttable: list[int], most: int) -> tuple[Array, ...]:
    """Sums of short blocks, with the rank of the arrays.

    On CPU each reduction is a pass of its own, and a long one has its terms written to memory first.
    One short reduction of all the arrays computes its terms on the fly.
    """
    shape, first = arrays[0].shape, rows.first_mergeable(cuttable, (), arrays[0])
    shape = (*shape[:first], *(1,) * (len(shape) - first - 1), math.prod(shape[first:]))
    start, stop = _best_run(shape, cuttable)
    outer, length, inner = shape[:start], math.prod(shape[start:stop]), shape[stop:]
    # A lone reduction would go to a library that needs its terms in memory, so its two halves make the pair.
    halves = 2 if len(arrays) == 1 else 1
    block = next((size for size in range(most, 6, -1) if length % (halves * size) == 0), min(length // halves, most))
    block = length // halves if length <= _SHORT_ROW and not inner else block
    count = length // (halves * block) if block else 0

    # Neighbours in memory go to different blocks, so that they can share a vector. A row is cut into narrow tiles
    # first, or the loop would jump about in it, which defeats the prefetcher.
    lanes = next((lanes for lanes in _LANES if count % lanes == 0 and not inner), count)
    tiles = (count // lanes,) if lanes < count else ()
    axis = start + len(tiles)

    def cut(array: Array) -> tuple[Array, Array]:
        body, rest = jnp.split(array.reshape(*outer, length, *inner), [halves * block * count], start)
        return body.reshape(*outer, *tiles, halves * block, lanes if tiles else count, *inner), rest

    def join(sums: Array, rest: Array) -> Array:
        if tiles:  # Without the barrier XLA sums over tiles and lanes at once, with up to 768 terms in a row.
            sums = lax.optimization_barrier(sums.reshape(*outer, count))
        return jnp.expand_dims(jnp.concatenate([sums, rest], start), range(start + 1, stop))

    bodies, rests = zip(*map(cut, arrays), strict=True)
    if halves == 2:
        return (join(operator.add(*together(jnp.split(bodies[0], 2, axis), [axis])), rests[0]),)
    return tuple(map(join, together(bodies, [axis]), rests))


def _best_run(shape: Shape, cuttable: list[int]) -> tuple[int, int]:
    """The start and stop of the adjacent axes to cut into blocks."""

    def merit(run: list[int]) -> tuple[float, int]:
        length = math.prod(shape[axis] for axis in run)
        # Blocks of the last axes need room beside them for a vector.
        return min(length / 32 if run[-1] == len(shape) - 1 else length, _LONGEST_BLOCK), run[0]

    best = max(runs(shape, cuttable), key=merit)
    return best[0], best[-1] + 1
