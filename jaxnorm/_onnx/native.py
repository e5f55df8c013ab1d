"""ONNX's own operators. Each function returns None for a call that its operator cannot express."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export

from jaxnorm._onnx.nodes import affine, node, reshaped
from jaxnorm._plumbing.arrays import widen
from jaxnorm._plumbing.descriptions import Axes, Pool, Shape, Window


def normalize(x: Array, mean: Any, variance: Any, epsilon: Any, scale: Any, offset: Any) -> Array | None:
    """In float32 at least: the statistics need more digits than 16 bits have."""
    parameters = scale, offset, mean, variance
    channels = _varying_axes(*parameters) or (x.ndim - 1,)
    if len(channels) > 1 or x.ndim < 2 or not _are_numbers(epsilon) or export.is_symbolic_dim(x.shape[channels[0]]):
        return None
    others = [axis for axis in range(x.ndim) if axis not in channels]

    def operator(x: Array) -> Array:
        vectors = (_filled(parameter, x.shape[1:2], x.dtype) for parameter in parameters)
        return node("BatchNormalization", x, *vectors, epsilon=epsilon.item())

    return _transposed(operator, widen(x), (others[0], *channels, *others[1:]))


def standardize(
    opset: int, pool: Pool, x: Array, is_centred: bool, epsilon: Any, scale: Any, offset: Any
) -> Array | None:
    kept = [axis for axis in range(x.ndim) if axis not in pool.axes]
    varying = _varying_axes(scale, offset)
    if not _are_numbers(epsilon) or not (pool.axes or pool.channel_groups):
        return None
    if pool.channel_groups:
        return _by_channel(pool, x, pool.channel_groups[0], epsilon, scale, offset) if opset >= 21 else None
    is_last = kept == list(range(len(kept)))
    has_own_channel = not set(varying) & set(pool.axes) and (not is_last or varying == tuple(kept[-1:]))
    if is_centred and kept and has_own_channel and (0 in pool.axes or len(kept) > 1):
        return _by_channel(pool, x, varying[0] if len(varying) == 1 else kept[-1], epsilon, scale, offset)
    row = tuple(x.shape[axis] for axis in pool.axes)
    if opset < (17 if is_centred else 23) or any(map(export.is_symbolic_dim, row)):
        return _by_channel(pool, x, kept[-1], epsilon, scale, offset) if is_centred and kept else None

    # RMSNormalization has no offset, and runtimes differ on parameters that vary from row to row.
    inside = [set(varying) <= set(pool.axes), set(varying) <= set(pool.axes) and is_centred]
    (inner_scale, scale), (inner_offset, offset) = (
        _taken_inside(scale, 1, inside[0]),
        _taken_inside(offset, 0, inside[1]),
    )

    def operator(x: Array) -> Array:
        rows = [_filled(p.squeeze(tuple(a for a in kept if p.ndim)), row, x.dtype) for p in (inner_scale, inner_offset)]
        name, parameters = ("LayerNormalization", rows) if is_centred else ("RMSNormalization", rows[:1])
        return node(name, x, *parameters, axis=len(kept), epsilon=epsilon.item())

    return _then(_transposed(operator, x, (*kept, *pool.axes)), scale, offset)


def _by_channel(pool: Pool, x: Array, channel: int, epsilon: Any, scale: Any, offset: Any) -> Array | None:
    """Group or instance norm."""
    batch = [axis for axis in range(x.ndim) if axis not in (channel, *pool.axes)]
    if export.is_symbolic_dim(x.shape[channel]):
        return None
    inside = set(_varying_axes(scale, offset)) <= {channel}
    (inner_scale, scale), (inner_offset, offset) = _taken_inside(scale, 1, inside), _taken_inside(offset, 0, inside)
    name = "GroupNormalization" if pool.channel_groups else "InstanceNormalization"
    options: Any = {"num_groups": pool.channel_groups[1]} if pool.channel_groups else {}

    def operator(x: Array) -> Array:
        examples = reshaped(x, (math.prod(x.shape[: len(batch)]), *x.shape[len(batch) :], *(1,) * (not pool.axes)))
        vectors = (_filled(parameter, examples.shape[1:2], x.dtype) for parameter in (inner_scale, inner_offset))
        return reshaped(node(name, examples, *vectors, epsilon=epsilon.item(), **options), x.shape)

    return _then(_transposed(operator, x, (*batch, channel, *pool.axes)), scale, offset)


def lrn(window: Window, x: Array, bias: Any, alpha: Any, beta: Any) -> Array | None:
    """onnxruntime takes only odd windows, four axes, and an alpha and a beta above 0."""
    if (
        len(window.spans) != 1
        or window.size % 2 == 0
        or window != window.mirrored
        or not _are_numbers(bias, alpha, beta)
    ):
        return None
    if min(alpha.item(), beta.item()) <= 0:
        return None
    others = [axis for axis in range(x.ndim) if axis not in window.axes]
    options = {"size": window.size, "alpha": alpha.item() * window.size, "beta": beta.item(), "bias": bias.item()}

    def operator(x: Array) -> Array:
        shape = (*(1,) * (x.ndim == 1), *x.shape, 1, 1)
        return reshaped(node("LRN", reshaped(x, (*shape[:3], math.prod(shape[3:]))), **options), x.shape)

    return _transposed(operator, x, (*others[:1], *window.axes, *others[1:]))


def _transposed(operator: Callable[[Array], Array], x: Array, order: Axes) -> Array:
    return operator(x.transpose(order)).transpose(np.argsort(order).tolist())


def _taken_inside(parameter: Any, neutral: float, is_inside: bool) -> tuple[Any, Any]:
    """What the operator applies, and what is left to apply after it."""
    nothing = np.array(neutral, parameter.dtype)
    return (parameter, nothing) if is_inside else (nothing, parameter)


def _then(y: Array, scale: Any, offset: Any) -> Array:
    return affine(y, scale.astype(y.dtype), offset.astype(y.dtype))


def _filled(parameter: Any, shape: Shape, dtype: np.dtype) -> Any:
    """Flat for one axis, and broadcast to the shape. A constant stays one."""
    parameter = reshaped(parameter, (parameter.size,)) if len(shape) == 1 else parameter
    return (np if isinstance(parameter, np.ndarray) else jnp).broadcast_to(parameter.astype(dtype), shape)


def _varying_axes(*arrays: Any) -> Axes:
    return tuple(axis for axis in range(arrays[0].ndim) if any(array.shape[axis] != 1 for array in arrays))


def _are_numbers(*arrays: Any) -> bool:
    """An operator's attributes must be known when it is exported."""
    return all(isinstance(array, np.ndarray) and array.size == 1 for array in arrays)
