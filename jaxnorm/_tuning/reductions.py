"""Two sums over the same axes, in one pass over memory."""

import functools
import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._tuning.platforms import by_platform
from jaxnorm._types import Axes

# LLVM unrolls a sum of up to this many terms, and can then vectorise the loop around it.
_BLOCK = 14
# A 16-bit gradient brings the casts of the layers after it into the loop, so fewer terms fit.
_NARROW_BLOCK = 8


def sum_pair(a: Array, b: Array, axes: Axes, source: np.dtype | None = None) -> tuple[Array, Array]:
    """`a.sum(axes)` and `b.sum(axes)`, keeping dimensions. `source` is the dtype of a gradient in them."""
    plain = functools.partial(_plain, axes=axes)
    cuttable = [axis for axis in _sharding.reshapable_axes(a) if axis in axes]
    if math.prod(a.shape[axis] for axis in cuttable) < 4:
        return plain(a, b)
    most = _NARROW_BLOCK if source is not None and source.itemsize < 4 else _BLOCK
    return by_platform(
        a, b, cpu=functools.partial(_blocked, axes=axes, cuttable=cuttable, most=most), accelerator=plain
    )


def _plain(a: Array, b: Array, axes: Axes) -> tuple[Array, Array]:
    """On accelerators XLA merges sibling reductions by itself."""
    return a.sum(axes, keepdims=True), b.sum(axes, keepdims=True)


def _blocked(a: Array, b: Array, axes: Axes, cuttable: list[int], most: int) -> tuple[Array, Array]:
    """Sum short blocks, then the few partial sums.

    On CPU each reduction is a pass of its own, and a long one has its terms written to memory first.
    Packed into a complex number, the two sums are one short reduction that computes its terms on the
    fly. A variadic `lax.reduce` would be too, but JAX cannot transpose that.
    """
    start, stop = _best_run(a.shape, cuttable)
    outer, length, inner = a.shape[:start], math.prod(a.shape[start:stop]), a.shape[stop:]
    block = next((size for size in range(most, 6, -1) if length % size == 0), min(length, most))
    count = length // block

    pairs = lax.complex(a, b).reshape(*outer, length, *inner)
    pairs, rest = jnp.split(pairs, [count * block], start) if length % block else (pairs, None)
    # Neighbours in memory go to different blocks, so that they can share a vector.
    partial = pairs.reshape(*outer, block, count, *inner).sum(start)
    if rest is not None:
        partial = jnp.concatenate([partial, rest], start)
    partial = jnp.expand_dims(partial, range(start + 1, stop))

    totals = jnp.stack([partial.real, partial.imag]).sum([axis + 1 for axis in axes], keepdims=True)
    first, second = jnp.unstack(totals)
    return first, second


def _best_run(shape: tuple[int, ...], cuttable: list[int]) -> tuple[int, int]:
    """The start and stop of the adjacent axes to cut into blocks."""
    groups = itertools.groupby(range(len(shape)), key=cuttable.__contains__)
    runs = [list(run) for is_cuttable, run in groups if is_cuttable]

    def merit(run: list[int]) -> tuple[float, int]:
        length = math.prod(shape[axis] for axis in run)
        # Blocks of the last axes need room beside them for a vector.
        return min(length / 12 if run[-1] == len(shape) - 1 else length, _BLOCK), run[0]

    best = max(runs, key=merit)
    return best[0], best[-1] + 1
