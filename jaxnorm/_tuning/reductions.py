"""Long sums that are accurate, and pairs of them that take one pass over memory."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._tuning.platforms import by_platform
from jaxnorm._types import Axes

Pair = tuple[Array, Array]

# LLVM unrolls a sum of up to this many terms, and can then vectorise the loop around it.
_BLOCK = 14
# A 16-bit gradient brings the casts of the layers after it into the loop, so fewer terms fit.
_NARROW_BLOCK = 8


def sum_one(values: Array, axes: Axes) -> Array:
    """`values.sum(axes)`, keeping dimensions."""
    return by_platform(values, cpu=lambda v: _sum_in_steps(v, axes), accelerator=lambda v: v.sum(axes, keepdims=True))


def sum_pair(a: Array, b: Array, axes: Axes, source: np.dtype | None = None) -> tuple[Array, Array]:
    """`a.sum(axes)` and `b.sum(axes)`, keeping dimensions. `source` is the dtype of a gradient in them."""
    cuttable = [axis for axis in _sharding.reshapable_axes(a) if axis in axes]
    most = _NARROW_BLOCK if source is not None and source.itemsize < 4 else _BLOCK

    def on_cpu(a: Array, b: Array) -> tuple[Array, Array]:
        if math.prod(a.shape[axis] for axis in cuttable) >= 4:
            a, b = _block_sums((a, b), cuttable, most)
        return _sum_in_steps(a, axes), _sum_in_steps(b, axes)

    # On accelerators XLA merges sibling reductions by itself.
    return by_platform(
        a, b, cpu=on_cpu, accelerator=lambda a, b: (a.sum(axes, keepdims=True), b.sum(axes, keepdims=True))
    )


def _sum_in_steps(values: Array, axes: Sequence[int]) -> Array:
    """Over several axes at once, JAX 0.7 adds thousands of terms in a row, and their rounding piles up."""
    long_axes = [axis for axis in axes if values.shape[axis] != 1]
    for position, axis in reversed(list(enumerate(long_axes))):
        # A step along a sharded axis costs an all-reduce, so two axes that may be sharded stay together.
        if position > 1 or (position == 1 and axis in _sharding.whole_axes(values)):
            values = lax.optimization_barrier(values.sum(axis, keepdims=True))
    return values.sum(axes, keepdims=True)


def _block_sums(pair: Pair, cuttable: list[int], most: int) -> Pair:
    """Sums of short blocks, with the rank of the arrays.

    On CPU each reduction is a pass of its own, and a long one has its terms written to memory first.
    One short reduction of both arrays computes its terms on the fly.
    """
    shape = pair[0].shape
    start, stop = _best_run(shape, cuttable)
    outer, length, inner = shape[:start], math.prod(shape[start:stop]), shape[stop:]
    block = next((size for size in range(most, 6, -1) if length % size == 0), min(length, most))
    count = length // block

    def cut(array: Array) -> tuple[Array, Array]:
        body, rest = jnp.split(array.reshape(*outer, length, *inner), [count * block], start)
        # Neighbours in memory go to different blocks, so that they can share a vector.
        return body.reshape(*outer, block, count, *inner), rest

    def join(sums: Array, rest: Array) -> Array:
        return jnp.expand_dims(jnp.concatenate([sums, rest], start), range(start + 1, stop))

    (a, rest_a), (b, rest_b) = map(cut, pair)
    a, b = _sum_both((a, b), start)
    return join(a, rest_a), join(b, rest_b)


def _sum_both(pair: Pair, axis: int) -> Pair:
    """A variadic `lax.reduce` that JAX can transpose."""

    def spread_sums(_: object, pair: Pair) -> Pair:
        zero = np.zeros((), pair[0].dtype)
        sums = lax.reduce(pair, (zero, zero), lambda p, q: (p[0] + q[0], p[1] + q[1]), [axis])
        return jax.tree.map(lambda total: jnp.broadcast_to(jnp.expand_dims(total, axis), pair[0].shape), sums)

    def tie(a: Array, b: Array) -> Pair:
        # JAX 0.7 cannot transpose a pair with only one tangent, so each depends on the other. XLA drops this.
        return lax.select(True, a, b), lax.select(True, b, a)

    # Summing and spreading back is its own transpose, which custom_linear_solve can be told. XLA drops the spreading.
    spread = lax.custom_linear_solve(lambda pair: pair, tie(*pair), spread_sums, symmetric=True)
    return tie(*(lax.index_in_dim(array, 0, axis, keepdims=False) for array in spread))


def _best_run(shape: tuple[int, ...], cuttable: list[int]) -> tuple[int, int]:
    """The start and stop of the adjacent axes to cut into blocks."""
    groups = itertools.groupby(range(len(shape)), key=cuttable.__contains__)
    runs = [list(run) for is_cuttable, run in groups if is_cuttable]

    def merit(run: list[int]) -> tuple[float, int]:
        length = math.prod(shape[axis] for axis in run)
        # Blocks of the last axes need room beside them for a vector.
        return min(length / 32 if run[-1] == len(shape) - 1 else length, _BLOCK), run[0]

    best = max(runs, key=merit)
    return best[0], best[-1] + 1
