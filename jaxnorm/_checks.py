"""Checks of shapes and dtypes, made while tracing. Each returns its argument in canonical form."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._types import Axes, Axis, Input, Radius, Window


def real(value: Input, name: str) -> Array:
    """A floating array. Integers and booleans become the default float."""
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got {array.dtype}. Treat real and imaginary parts as separate channels.")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def wide_dtype(x: Array) -> np.dtype:
    """The dtype that arithmetic on `x` runs in: float32 at least."""
    return np.dtype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x))


def scalar(value: Input, name: str, x: Array) -> Array:
    array = real(value, name)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}. Use jax.vmap to try several values.")
    return array.astype(wide_dtype(x))


def shaped_like(value: Input, name: str, other: Array, other_name: str) -> Array:
    array = real(value, name)
    if array.shape != other.shape:
        raise ValueError(f"{name} must have the shape of {other_name}, {other.shape}, got {array.shape}.")
    return array


def axes(axis: Axis, x: Array, name: str = "axis") -> Axes:
    """Non-negative axes, in the order given."""
    given = (axis,) if isinstance(axis, int) else tuple(axis)
    if not all(isinstance(a, int) for a in given):
        raise TypeError(f"{name} must be an integer or a flat tuple of integers, got {axis}.")
    if not all(-x.ndim <= a < x.ndim for a in given):
        fix = f"Use {-x.ndim} to {x.ndim - 1}." if x.ndim else f"A scalar has no axes: add one, or pass {name}=()."
        raise ValueError(f"{name}={axis} is out of range for an array of shape {x.shape}. {fix}")
    result = tuple(a % x.ndim for a in given)
    if len(set(result)) != len(result):
        raise ValueError(f"{name}={axis} repeats an axis of an array of shape {x.shape}. Name each axis once.")
    return result


def window(depth_radius: Radius, axis: Axis, x: Array) -> Window:
    def is_pair(value: Any) -> bool:
        return isinstance(value, tuple) and len(value) == 2 and all(isinstance(side, int) for side in value)

    spanned = axes(axis, x)
    pairs: Any = depth_radius
    if isinstance(depth_radius, int):
        pairs = [(depth_radius, depth_radius)] * len(spanned)
    elif isinstance(axis, int):
        pairs = [depth_radius]
    if len(pairs) != len(spanned) or not all(map(is_pair, pairs)):
        form = "a pair (before, after)" if isinstance(axis, int) else "one pair (before, after) for each axis"
        raise ValueError(f"With axis={axis}, depth_radius must be an integer or {form}, got {depth_radius}.")
    if any(side < 0 for pair in pairs for side in pair):
        raise ValueError(f"depth_radius must be 0 or more, got {depth_radius}.")
    return tuple((a, before, after) for a, (before, after) in zip(spanned, pairs, strict=True))


def channel_shape(x: Array, channels: Axes, *, keepdims: bool = False) -> tuple[int, ...]:
    return tuple(size if a in channels else 1 for a, size in enumerate(x.shape) if keepdims or a in channels)


def _broadcasts(array: Array, x: Array) -> bool:
    return array.ndim == x.ndim and all(n == 1 or n == m for n, m in zip(array.shape, x.shape, strict=True))


def parameter(value: Input, name: str, x: Array, channels: Axes) -> Array:
    """A mean, variance, scale or offset, with the rank of `x` and in its arithmetic dtype."""
    array = real(value, name).astype(wide_dtype(x))
    if array.ndim == 0:
        return jnp.expand_dims(array, range(x.ndim))
    if array.shape == channel_shape(x, channels):
        return jnp.expand_dims(array, [a for a in range(x.ndim) if a not in channels])
    if _broadcasts(array, x):
        return array
    raise ValueError(
        f"{name} has shape {array.shape}, which does not fit an array of shape {x.shape} with channel axes "
        f"{channels}. Pass a scalar, shape {channel_shape(x, channels)}, or a shape of rank {x.ndim} that broadcasts, "
        f"such as {channel_shape(x, channels, keepdims=True)}. If the channels lie on another axis, name that axis."
    )


def mask(value: Input | None, x: Array) -> Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    if array.dtype != bool:
        raise TypeError(f"mask must be boolean, True where x is valid, got {array.dtype}. Pass mask != 0.")
    if _broadcasts(array, x):
        return array
    fix = "Each axis must have size 1 or the size that it has in x."
    if array.ndim < x.ndim:
        fix = f"Add the axes that it lacks, as in mask[{_index_that_fits(array, x)}]."
    raise ValueError(f"mask must have the rank of x and broadcast to its shape {x.shape}, got {array.shape}. {fix}")


def _index_that_fits(array: Array, x: Array) -> str:
    """Match the axes of `array` to those of `x` from the left, and put None in the gaps."""
    unmatched, index = list(array.shape), []
    for size in x.shape:
        matches = bool(unmatched) and unmatched[0] in (1, size)
        index.append(":" if matches else "None")
        unmatched = unmatched[matches:]
    return "..., None" if unmatched else ", ".join(index)
