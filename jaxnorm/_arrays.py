"""Small operations that every formula uses."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._types import Axes


def wide_dtype(*arrays: Array) -> np.dtype:
    """The dtype that arithmetic on the arrays runs in: float32 at least."""
    return np.dtype(np.float64 if any(array.dtype.itemsize == 8 for array in arrays) else np.float32)


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x))


def masked(values: Array, mask: Array | None) -> Array:
    """Zero the padding by selection: a product would let NaN through."""
    return values if mask is None else jnp.where(mask, values, 0)


def nan_if_infinite(divisor: Array) -> Array:
    """An overflowed divisor must show in the result, not turn it into zeros."""
    # Selecting a NaN constant would set off jax_debug_nans on healthy input.
    return divisor + 0 * divisor


def count_along(x: Array, counts: Array | None, axes: Axes) -> Array:
    """The sum over `axes` of `counts`, or of a mask, once broadcast to `x`."""
    counts = jnp.ones((1,) * x.ndim, bool) if counts is None else counts
    repeats = jnp.asarray(math.prod(x.shape[axis] for axis in axes if counts.shape[axis] == 1), wide_dtype(x))
    return counts.sum(axes, dtype=repeats.dtype, keepdims=True) * repeats


def reciprocal(count: Array) -> Array:
    """The weight of one value. Where there is none, it weighs only zeros."""
    return 1 / jnp.maximum(count, 1)
