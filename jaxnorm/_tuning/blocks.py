"""What the block sums of both platforms are made of."""

import itertools
import operator
from collections.abc import Sequence

import numpy as np
from jax import Array, lax

from jaxnorm._types import Shape


def together(arrays: Sequence[Array], axes: Sequence[int]) -> tuple[Array, ...]:
    """The sums of arrays of one shape, as one reduction."""
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    return lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(operator.add, a, b)), axes)


def runs(shape: Shape, axes: Sequence[int]) -> list[list[int]]:
    """`axes`, in groups of adjacent ones."""
    return [list(run) for is_in, run in itertools.groupby(range(len(shape)), key=axes.__contains__) if is_in]
