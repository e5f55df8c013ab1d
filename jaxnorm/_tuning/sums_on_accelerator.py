"""Long sums in the fewest GPU kernels."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._tuning.blocks import runs, together
from jaxnorm._types import Axes

# XLA adds up to this many rows in one kernel.
_LONGEST_BLOCK = 4096
# Below this many values, a second kernel costs more than it saves.
_SMALL = 2**19


def in_two_kernels(arrays: Sequence[Array], axes: Axes, partials: int, least: int) -> list[Array]:
    """A GPU merges sibling sums into one kernel, but would then finish each long one in a kernel of its own."""
    shape = arrays[0].shape
    run = max(runs(shape, axes), key=lambda run: math.prod(shape[axis] for axis in run))
    outer, length, inner = shape[: run[0]], math.prod(shape[axis] for axis in run), shape[run[-1] + 1 :]
    most = min(max(arrays[0].size // partials, least), _LONGEST_BLOCK)
    block = next((n for n in range(most, most // 4, -1) if length % n == 0), length) if inner else length
    if arrays[0].size < _SMALL or block == math.prod(shape[axis] for axis in axes):
        return [array.sum(axes, keepdims=True) for array in arrays]
    partial_sums = [array.reshape(*outer, length // block, block, *inner).sum(run[0] + 1) for array in arrays]
    # Without the barrier XLA makes one sum of the two steps again.
    partial_sums = lax.optimization_barrier([jnp.expand_dims(sums, run[1:]) for sums in partial_sums])
    if math.prod(partial_sums[0].shape[axis] for axis in axes) > _LONGEST_BLOCK // 2:
        # Too many for a joint reduction, which XLA may add in a row.
        return [sums.sum(axes, keepdims=True) for sums in partial_sums]
    return [jnp.expand_dims(total, axes) for total in together(partial_sums, axes)]
