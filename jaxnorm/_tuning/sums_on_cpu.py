"""Long sums that a CPU vectorises, with no large array written."""

import itertools
import math
import operator
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm import _sharding
from jaxnorm._tuning.blocks import runs, together
from jaxnorm._types import Axes, Shape

# LLVM unrolls a sum of up to this many terms, and can then vectorise the loop around it.
LONGEST_BLOCK = 14
# A row up to this long is one block: the library is slow to add two or three partial sums.
_SHORT_ROW = 32
# How many blocks of a row lie side by side: a few vectors' worth.
_LANES = (16, 24)


def in_blocks(arrays: Sequence[Array], axes: Axes, most: int) -> list[Array]:
    cuttable = [axis for axis in axes if not export.is_symbolic_dim(arrays[0].shape[axis])]
    if math.prod(arrays[0].shape[axis] for axis in cuttable) >= 4:
        arrays = _block_sums(arrays, cuttable, most)
    return [_in_steps(array, axes) for array in arrays]


def _in_steps(values: Array, axes: Axes) -> Array:
    """Over several axes at once, JAX 0.7 adds thousands of terms in a row, and their rounding piles up."""
    for axis in [axis for axis in axes if values.shape[axis] != 1][:0:-1]:
        values = lax.optimization_barrier(values.sum(axis, keepdims=True))
    return values.sum(axes, keepdims=True)


def in_shards(values: Array, axes: Axes, devices: int) -> Array:
    """`_in_steps`, with no step but the last crossing between devices."""
    for axis in axes[:0:-1] if values.size else ():
        values = _sharding.split(values, axis, _sharding.shards(values, axis, devices)).sum(axis + 1)
        values = lax.optimization_barrier(values)
    return values.sum(axes, keepdims=True)


def _block_sums(arrays: Sequence[Array], cuttable: list[int], most: int) -> tuple[Array, ...]:
    """Sums of short blocks, with the rank of the arrays.

    On CPU each reduction is a pass of its own, and a long one has its terms written to memory first.
    One short reduction of all the arrays computes its terms on the fly.
    """
    shape = arrays[0].shape
    # XLA loops over the last axis alone, so make it long.
    last = list(itertools.takewhile(cuttable.__contains__, reversed(range(len(shape)))))
    if last:
        shape = (*shape[: last[-1]], *(1,) * (len(last) - 1), math.prod(shape[last[-1] :]))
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
        return min(length / 32 if run[-1] == len(shape) - 1 else length, LONGEST_BLOCK), run[0]

    best = max(runs(shape, cuttable), key=merit)
    return best[0], best[-1] + 1
