"""Give a CPU long inner loops. XLA loops over the last axis alone, and 7 or 55 values vectorise badly."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxnorm import _sharding
from jaxnorm._tuning.fusion import barrier
from jaxnorm._types import Axes


def merge_rows(
    x: Array, *others: Any, untouched: Axes, shorter_than: int = 128
) -> tuple[Callable[[Array], Array], tuple]:
    """Merge the last axes of `x`, and of `others` that broadcast to it, into one, keeping the rank.

    Returns a function that gives a result the shape of `x` again, and the merged arrays.
    """
    last = range(max((0, *untouched)) + 1, x.ndim)
    start = last.start
    is_worthwhile = len(last) > 1 and set(last) <= set(_sharding.reshapable_axes(x)) and x.shape[-1] < shorter_than
    tails = {x.shape[start:], (1,) * len(last)}
    if not is_worthwhile or any(
        other is not None and other.ndim and other.shape[start:] not in tails for other in others
    ):
        return lambda result: result, (x, *others)

    def merge(array: Any) -> Any:
        if array is None or not array.ndim:
            return array
        return array.reshape(*array.shape[:start], *(1,) * (len(last) - 1), math.prod(array.shape[start:]))

    # The barriers keep XLA from moving the reshapes of the result and of dx into their loops.
    return lambda result: barrier(result).reshape(x.shape), (barrier(merge(x)), *map(merge, others))
