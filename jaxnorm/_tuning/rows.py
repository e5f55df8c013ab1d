"""Give LRN long inner loops on CPU. XLA loops over the last axis alone, and 27 or 55 values vectorise badly."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import Array, export, lax

from jaxnorm import _sharding
from jaxnorm._types import Lrn

F = TypeVar("F", bound=Callable[..., Any])

_LONG_ROW = 128
_VECTOR = 8


def with_merged_rows(function: F) -> F:
    """Run `function(static, *arrays)` with the axes after the window merged. The arrays have one shape, or none."""

    @functools.wraps(function)
    def merged(static: Lrn, x: Array, *others: Array) -> Any:
        start = max((0, *static.axes)) + 1
        last = x.shape[start:]
        if not static.on_cpu or not _sharding.looks_whole(x) or len(last) < 2 or any(map(export.is_symbolic_dim, last)):
            return function(static, x, *others)
        if last[-1] >= _LONG_ROW or last[-1] % _VECTOR == 0:
            return function(static, x, *others)
        arrays = (array.reshape(*x.shape[:start], math.prod(last)) if array.ndim else array for array in (x, *others))
        # The barrier keeps XLA from moving the reshape into the loop.
        return jax.tree.map(
            lambda result: lax.optimization_barrier(result).reshape(x.shape) if result.ndim else result,
            function(static, *arrays),
        )

    return cast(F, merged)
