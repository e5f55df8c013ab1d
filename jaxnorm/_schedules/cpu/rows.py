"""Long inner loops. XLA loops over the last axis alone, and a CPU vectorises 14 or 27 values badly."""

import math
from collections.abc import Callable, Container, Sequence

from jax import Array, export, lax

from jaxnorm._plumbing.descriptions import Shape


def first_mergeable(axes: Container[int], shards: Shape, x: Array, *others: Array) -> int:
    """From where on the arrays' axes can be merged: all are among `axes`, and each array has all of them or none."""

    def can_merge(start: int) -> bool:
        last = x.shape[start:]
        is_fixed = all(axis in axes and not export.is_symbolic_dim(x.shape[axis]) for axis in range(start, x.ndim))
        is_whole = is_fixed and all(other.shape[start:] in (last, (1,) * len(last)) for other in others)
        return is_whole and math.prod(shards[start + 1 :]) == 1

    return next((start for start in range(x.ndim - 1) if can_merge(start)), x.ndim - 1)


def in_long_rows(function: Callable[..., list[Array]], start: int, operands: Sequence[Array]) -> list[Array]:
    """`function(*operands)`, computed with the axes from `start` on merged."""
    last = operands[0].shape[start:]
    if len(last) < 2 or math.prod(last) == 1:
        return function(*operands)
    # The barrier keeps XLA from moving the second reshape into the loop.
    return [
        lax.optimization_barrier(result).reshape(*result.shape[:start], *last)
        if result.shape[-1] != 1
        else lax.expand_dims(result, range(start + 1, start + len(last)))
        for result in function(*(lax.collapse(operand, start) for operand in operands))
    ]
