"""Checks of shapes and dtypes, made while tracing. Each returns its argument in canonical form."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, dtypes, export, lax
from jax.typing import DTypeLike

from jaxnorm._plumbing.arguments import Axis, AxisName, Input, Radius, as_integers
from jaxnorm._plumbing.arrays import wide_dtype
from jaxnorm._plumbing.descriptions import Axes, Pool, Shape, Window

# Along a symbolic axis a window cannot be cut to the axis's length, so its cost grows with its radius.
_SYMBOLIC_REACH = 1024


def real(value: Input, name: str) -> Array:
    """A floating array. Integers and booleans become the default float."""
    array = jnp.asarray(value)
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got {array.dtype}. Treat real and imaginary parts as separate channels.")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def one_number(value: Input, name: str) -> Array:
    array = real(value, name)
    if array.ndim:
        raise ValueError(f"{name} must be a scalar, got shape {array.shape}. Use jax.vmap to try several values.")
    return array


def scalar(value: Input, name: str, x: Array) -> Array:
    """A scalar, with the rank of `x` and in its arithmetic dtype."""
    return jnp.expand_dims(one_number(value, name).astype(wide_dtype(x)), range(x.ndim))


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
    """The window, with no side that reaches further than its axis is long."""

    def is_pair(value: Any) -> bool:
        return isinstance(value, tuple) and len(value) == 2 and all(isinstance(side, int) for side in value)

    def cut(side: int, length: int) -> Any:
        return side if export.is_symbolic_dim(length) else min(side, max(length - 1, 0))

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
    for a, pair in zip(spanned, pairs, strict=True):
        if export.is_symbolic_dim(x.shape[a]) and max(pair) > _SYMBOLIC_REACH:
            raise ValueError(
                f"depth_radius must be at most {_SYMBOLIC_REACH} along an axis of symbolic length {x.shape[a]}, "
                f"got {depth_radius}. Export that axis with a fixed length."
            )
    reaches = zip(spanned, pairs, strict=True)
    return Window(tuple((a, cut(before, x.shape[a]), cut(after, x.shape[a])) for a, (before, after) in reaches))


def new_state(shape: Axis, dtype: DTypeLike | None) -> tuple[Shape, np.dtype]:
    """The shape and dtype of new statistics."""
    sizes = as_integers(shape, "shape")
    if np.any(np.less(sizes, 0)):
        raise ValueError(f"shape must hold sizes of 0 or more, got {sizes}.")
    dtype = dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"dtype must be float32 or float64, since statistics stall in less, got {dtype}.")
    return sizes, dtype


def other_axes(x: Array, axes: Axes) -> Axes:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


def channel_shape(x: Array, channels: Axes, *, keepdims: bool = False) -> tuple[int, ...]:
    return tuple(size if a in channels else 1 for a, size in enumerate(x.shape) if keepdims or a in channels)


def broadcasts(array: Array, x: Array) -> bool:
    return array.ndim == x.ndim and all(n == 1 or n == m for n, m in zip(array.shape, x.shape, strict=True))


def parameter(value: Input, name: str, x: Array, channels: Axes) -> Array:
    """A mean, variance, scale or offset, with the rank of `x` and in its arithmetic dtype."""
    array = real(value, name).astype(wide_dtype(x))
    if array.ndim == 0:
        return jnp.expand_dims(array, range(x.ndim))
    if array.shape == channel_shape(x, channels):
        return jnp.expand_dims(array, other_axes(x, channels))
    if broadcasts(array, x):
        return array
    from_the_right = (1,) * (x.ndim - array.ndim) + array.shape
    fix = f"such as {channel_shape(x, channels, keepdims=True)}. If the channels lie on another axis, name that axis."
    # Naming more axes would fit such a parameter too, but change which values share their statistics.
    if array.ndim > len(channels) and broadcasts(array.reshape(from_the_right), x):
        fix = f"such as {from_the_right}, which keeps the statistics as they are."
    raise ValueError(
        f"{name} has shape {array.shape}, which does not fit an array of shape {x.shape} with channel axes "
        f"{channels}. Pass a scalar, shape {channel_shape(x, channels)}, or a shape of rank {x.ndim} that broadcasts, "
        + fix
    )


class Parameters(NamedTuple):
    """What every norm but LRN takes besides its statistics, each with the rank of `x`."""

    epsilon: Array
    scale: Array
    offset: Array


def parameters(scale: Input | None, offset: Input | None, epsilon: Input, x: Array, channels: Axes) -> Parameters:
    return Parameters(
        scalar(epsilon, "epsilon", x),
        parameter(1.0 if scale is None else scale, "scale", x, channels),
        parameter(0.0 if offset is None else offset, "offset", x, channels),
    )


def pool(reduced: Axes, axis_name: AxisName, groups: Any = None) -> Pool:
    names = () if axis_name is None else tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    try:
        size = lax.axis_size(names) if names else 1
    except NameError as error:
        raise NameError(
            f"axis_name={axis_name!r} is no axis of a shard_map, pmap or vmap around this call. "
            "Leave it out under plain jit, and for export to ONNX, which has no named axes."
        ) from error
    if groups is not None:
        if not names:
            raise ValueError("axis_index_groups splits a named axis, but axis_name is None. Pass axis_name too.")
        is_nested = isinstance(groups, tuple) and all(isinstance(group, tuple) for group in groups)
        if not is_nested or sorted(index for group in groups for index in group) != list(range(size)):
            raise ValueError(f"axis_index_groups must be lists that hold each of 0 to {size - 1} once, got {groups}.")
    return Pool(reduced, names, index_groups=groups)


def batch_pool(x: Array, channels: Axes, axis_name: AxisName, groups: Any) -> Pool:
    """The values that share batch statistics: all of one channel."""
    if len(channels) == x.ndim and axis_name is None:
        raise ValueError(
            f"x has shape {x.shape} and only channel axes, so there is no batch to take statistics over. "
            "Under jax.vmap, name the mapped axis and pass it as axis_name. For one channel, pass axis=()."
        )
    return pool(other_axes(x, channels), axis_name, groups)


def row_pool(x: Array, channels: Axes, axis_name: AxisName) -> Pool:
    """The values that share the statistics of layer or RMS norm: all channels at one position."""
    if not channels and axis_name is None:
        raise ValueError("axis=() leaves no axis to take statistics over. Name the channel axes.")
    return pool(tuple(sorted(channels)), axis_name)


def example_pool(x: Array, channels: Axes, batch_axis: Axis, axis_name: AxisName, num_groups: Any = None) -> Pool:
    """The values that share the statistics of group or instance norm: one example's group, or its channel."""
    batch = axes(batch_axis, x, "batch_axis")
    if set(batch) & set(channels):
        raise ValueError(
            f"batch_axis={batch_axis} is also a channel axis of an array of shape {x.shape}. "
            "Name the axis that holds the examples, or pass batch_axis=() for a single example."
        )
    groups = None if num_groups is None else channel_groups(num_groups, x, channels)
    reduced = other_axes(x, (*batch, *channels))
    if not reduced and axis_name is None and groups is None:
        raise ValueError(
            f"x has shape {x.shape} and only batch and channel axes, so each value would be normalized alone, to 0. "
            "For a single example, pass batch_axis=()."
        )
    return pool(reduced, axis_name)._replace(channel_groups=groups)


def channel_groups(num_groups: Any, x: Array, channels: Axes) -> tuple[int, int] | None:
    if len(channels) != 1:
        raise ValueError(f"Groups are made along one channel axis, got axis={channels}. Reshape those axes into one.")
    size = x.shape[channels[0]]
    if not isinstance(num_groups, int) or num_groups < 1 or size % num_groups != 0:
        raise ValueError(
            f"num_groups must be a positive integer that divides the {size} channels on axis {channels[0]} of an "
            f"array of shape {x.shape}, got {num_groups}. If the channels lie on another axis, name that axis."
        )
    return None if num_groups == size else (channels[0], num_groups)


def mask(value: Input | None, x: Array) -> Array | None:
    if value is None:
        return None
    array = jnp.asarray(value)
    if array.dtype != bool:
        raise TypeError(f"mask must be boolean, True where x is valid, got {array.dtype}. Pass mask != 0.")
    if broadcasts(array, x):
        return array
    fix = "Each axis must have size 1 or the size that it has in x."
    if array.ndim < x.ndim:
        fix = f"Add the axes that it lacks, as in mask[{_index_that_fits(array, x)}]."
    raise ValueError(f"mask must have the rank of x and broadcast to its shape {x.shape}, got {array.shape}. {fix}")


def segment_ids(value: Input | None, count: Any, x: Array, channels: Axes, pool: Pool) -> Array:
    """As int32, with -1 for an id that does not fit."""
    if value is None or count is None:
        raise ValueError("segment_ids and num_segments go together. Pass both, or neither.")
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"num_segments must be a positive integer, got {count}.")
    array = jnp.asarray(value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"segment_ids must be integers, got {array.dtype}.")
    if not pool.axes:
        raise ValueError(
            f"x has shape {x.shape} and only batch and channel axes, so it has no positions to split into segments. "
            "If its first axis holds the nodes or points, pass batch_axis=()."
        )
    if not broadcasts(array, x) or any(array.shape[axis] != 1 for axis in channels):
        fix = f" Add the axes that it lacks, as in segment_ids[{_index_that_fits(array, x)}]." * (array.ndim < x.ndim)
        raise ValueError(
            f"segment_ids must have the rank of x, broadcast to its shape {x.shape}, and have size 1 along the "
            f"channel axes {channels}, got {array.shape}.{fix}"
        )
    narrow = array.astype(np.int32)
    return jnp.where(narrow.astype(array.dtype) == array, narrow, -1)


def _index_that_fits(array: Array, x: Array) -> str:
    """Match the axes of `array` to those of `x` from the left, and put None in the gaps."""
    unmatched, index = list(array.shape), []
    for size in x.shape:
        matches = bool(unmatched) and unmatched[0] in (1, size)
        index.append(":" if matches else "None")
        unmatched = unmatched[matches:]
    return "..., None" if unmatched else ", ".join(index)
