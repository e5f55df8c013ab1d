"""Long sums that are accurate, and pairs of them that take one pass over memory."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxnorm import _sharding
from jaxnorm._lowering import Target, per_target
from jaxnorm._tuning.fusion import is_whole
from jaxnorm._types import Axes, Shape


class Blocks(NamedTuple):
    """How a long sum is cut into partial sums."""

    # The most terms in one. LLVM unrolls up to 14, and can then vectorise the loop around them.
    on_cpu: int = 14
    # About how many to make, so that enough threads run, and the fewest terms in one.
    on_gpu: tuple[int, int] = (2**15, 256)


# With fewer partial sums XLA writes the gradient of a ReLU to memory before it adds it up.
_GRADIENT = Blocks(on_gpu=(3 * 2**15, 128))
# A 16-bit gradient brings the casts of the layers after it into the loop, so fewer terms fit.
_NARROW_GRADIENT = _GRADIENT._replace(on_cpu=8)
# A sample is small, so its partial sums can be short.
SAMPLE = Blocks(on_gpu=(2**15, 16))
_VALUES = Blocks()
# XLA adds up to this many rows in one GPU kernel.
_GPU_BLOCK = 4096
# Below this many values, a second kernel costs a GPU more than it saves.
_GPU_SMALL = 2**19


def sums_to(dy: Array, *requests: tuple[Array, Shape]) -> Sequence[Array]:
    """Sum each array down to the shape beside it. The arrays have one shape, and are computed from `dy`."""
    if len({shape for _, shape in requests}) > 1:
        return [sums_to(dy, request)[0] for request in requests]
    arrays, (shape, *_) = zip(*requests, strict=True)
    axes = tuple(axis for axis, size in enumerate(shape) if size != arrays[0].shape[axis])
    return sums_over(axes, *arrays, blocks=_NARROW_GRADIENT if dy.dtype.itemsize < 4 else _GRADIENT)


def sums_over(axes: Axes, *arrays: Array, blocks: Blocks = _VALUES, portable: bool = False) -> Sequence[Array]:
    """The sums of arrays of one shape over `axes`, keeping dimensions."""
    if not axes:
        return arrays
    array_type = jax.typeof(arrays[0])

    def plainly(*arrays: Array) -> list[Array]:
        return [array.sum(axes, keepdims=True) for array in arrays]

    def spelling(target: Target, *arrays: Array) -> list[Array]:
        cuttable = [axis for axis in axes if not export.is_symbolic_dim(arrays[0].shape[axis])]
        is_fixed = not export.is_symbolic_dim(arrays[0].size)
        if not is_whole(target, arrays[0]):  # Blocks could cut across shards, and move data.
            return (
                [_sum_in_shards(array, axes, target.devices) for array in arrays]
                if target.is_cpu and is_fixed
                else plainly(*arrays)
            )
        if not target.is_cpu:
            return _in_two_kernels(arrays, axes, *blocks.on_gpu) if is_fixed else plainly(*arrays)
        if math.prod(arrays[0].shape[axis] for axis in cuttable) >= 4:
            arrays = _block_sums(arrays, cuttable, blocks.on_cpu)
        return [_sum_in_steps(array, axes) for array in arrays]

    def spread(_: Target, *sums: Array) -> list[Array]:
        return jax.linear_transpose(plainly, *[array_type] * len(sums))(list(sums))

    return plainly(*arrays) if portable else per_target(spelling, *arrays, transpose=spread)


def _in_two_kernels(arrays: Sequence[Array], axes: Axes, partials: int, least: int) -> list[Array]:
    """A GPU merges sibling sums into one kernel, but would then finish each long one in a kernel of its own."""
    shape = arrays[0].shape
    run = max(_runs(shape, axes), key=lambda run: math.prod(shape[axis] for axis in run))
    outer, length, inner = shape[: run[0]], math.prod(shape[axis] for axis in run), shape[run[-1] + 1 :]
    most = min(max(arrays[0].size // partials, least), _GPU_BLOCK)
    block = next((n for n in range(most, most // 4, -1) if length % n == 0), length) if inner else length
    if arrays[0].size < _GPU_SMALL or block == math.prod(shape[axis] for axis in axes):
        return [array.sum(axes, keepdims=True) for array in arrays]
    partial_sums = [array.reshape(*outer, length // block, block, *inner).sum(run[0] + 1) for array in arrays]
    # Without the barrier XLA makes one sum of the two steps again.
    partial_sums = lax.optimization_barrier([jnp.expand_dims(sums, run[1:]) for sums in partial_sums])
    if math.prod(partial_sums[0].shape[axis] for axis in axes) > _GPU_BLOCK // 2:  # Too many to risk adding in a row.
        return [sums.sum(axes, keepdims=True) for sums in partial_sums]
    return [jnp.expand_dims(total, axes) for total in _together(partial_sums, axes)]


def _together(arrays: Sequence[Array], axes: Sequence[int]) -> tuple[Array, ...]:
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    return lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(operator.add, a, b)), axes)


def _sum_in_steps(values: Array, axes: Axes) -> Array:
    """Over several axes at once, JAX 0.7 adds thousands of terms in a row, and their rounding piles up."""
    for axis in [axis for axis in axes if values.shape[axis] != 1][:0:-1]:
        values = lax.optimization_barrier(values.sum(axis, keepdims=True))
    return values.sum(axes, keepdims=True)


def _sum_in_shards(values: Array, axes: Axes, devices: int) -> Array:
    """`_sum_in_steps`, with no step but the last crossing between devices."""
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
    count = length // (halves * block) if block else 0

    def cut(array: Array) -> tuple[Array, Array]:
        body, rest = jnp.split(array.reshape(*outer, length, *inner), [halves * block * count], start)
        # Neighbours in memory go to different blocks, so that they can share a vector.
        return body.reshape(*outer, halves * block, count, *inner), rest

    def join(sums: Array, rest: Array) -> Array:
        return jnp.expand_dims(jnp.concatenate([sums, rest], start), range(start + 1, stop))

    bodies, rests = zip(*map(cut, arrays), strict=True)
    if halves == 2:
        return (join(operator.add(*_together(jnp.split(bodies[0], 2, start), [start])), rests[0]),)
    return tuple(map(join, _together(bodies, [start]), rests))


def _best_run(shape: tuple[int, ...], cuttable: list[int]) -> tuple[int, int]:
    """The start and stop of the adjacent axes to cut into blocks."""

    def merit(run: list[int]) -> tuple[float, int]:
        length = math.prod(shape[axis] for axis in run)
        # Blocks of the last axes need room beside them for a vector.
        return min(length / 32 if run[-1] == len(shape) - 1 else length, _VALUES.on_cpu), run[0]

    best = max(_runs(shape, cuttable), key=merit)
    return best[0], best[-1] + 1


def _runs(shape: Shape, axes: Sequence[int]) -> list[list[int]]:
    """`axes`, in groups of adjacent ones."""
    return [list(run) for is_in, run in itertools.groupby(range(len(shape)), key=axes.__contains__) if is_in]
