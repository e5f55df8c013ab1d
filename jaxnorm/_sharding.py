"""Many devices: sums across them, and the array types that JAX demands of a custom rule."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxnorm._types import Axes, AxisName, Groups


def sum_over_devices(values: Sequence[Array], axis_name: AxisName, groups: Groups | None) -> list[Array]:
    """Sum arrays of one shape over the named axis, or over each group of it, in one all-reduce."""
    if axis_name is None:
        if groups is not None:
            raise ValueError("axis_index_groups splits a named axis, but axis_name is None. Pass axis_name too.")
        return list(values)
    stacked = jnp.stack(values)
    if groups is None:
        return list(jnp.unstack(lax.psum(stacked, axis_name)))
    # psum takes no groups under vmap or a checked shard_map, so each group sums in a slot of its own.
    own = jnp.asarray(_group_numbers(groups, lax.axis_size(axis_name)))[lax.axis_index(axis_name)]
    is_own = jnp.expand_dims(jnp.arange(len(groups), dtype=own.dtype) == own, range(1, stacked.ndim + 1))
    slots = lax.psum(jnp.where(is_own, stacked[None], 0), axis_name)
    return list(jnp.unstack(jnp.where(is_own, slots, 0).sum(0)))


def _group_numbers(groups: Groups, size: int) -> np.ndarray:
    is_nested = isinstance(groups, tuple) and all(isinstance(group, tuple) for group in groups)
    if not is_nested or sorted(index for group in groups for index in group) != list(range(size)):
        raise ValueError(f"axis_index_groups must be lists that hold each of 0 to {size - 1} once, got {groups}.")
    numbers = np.empty(size, np.int32)
    for number, group in enumerate(groups):
        numbers[list(group)] = number
    return numbers


def per_device(array: Array, axis_name: AxisName) -> Array:
    """Give each member of a named `vmap` its own copy, so that its gradient is summed last, when small."""
    return array if axis_name is None else jnp.where(lax.axis_index(axis_name) < 0, 0, array)


def align(x: Array, *others: Any) -> tuple[Any, ...]:
    """Shard `others` as `x` is, and make all vary over the same `shard_map` axes.

    A rule's cotangents must have the types of its arguments. With these casts outside the rule,
    JAX itself adds the sums over devices that the gradients of shared parameters need.
    """
    varying = frozenset().union(*(_varying(array) for array in (x, *others) if isinstance(array, Array)))

    def cast(array: Array) -> Array:
        missing = tuple(sorted(varying - _varying(array), key=str))
        return like(_make_varying(array, missing) if missing else array, x)

    return tuple(cast(array) if isinstance(array, Array) else array for array in (x, *others))


def like(array: Array, x: Array) -> Array:
    """On an explicit mesh, shard an array that broadcasts to `x` as `x` is."""
    return _reshard(array, x, [a for a in range(array.ndim) if array.shape[a] == x.shape[a]])


def unshard(x: Array, axes: Axes) -> Array:
    """On an explicit mesh, put the whole of each of `axes` on every device."""
    return _reshard(x, x, [a for a in range(x.ndim) if a not in axes])


def whole_axes(x: Array) -> Axes:
    """The axes of `x` that can be sliced without moving data between devices."""
    sharding = jax.typeof(x).sharding
    if any(sharding.mesh.shape[name] > 1 for name in sharding.mesh.auto_axes):
        return ()
    # Sharding that is set by `in_shardings` alone does not show while tracing: suspect the batch axis.
    first = 1 if sharding.mesh.empty and jax.device_count() > 1 else 0
    return tuple(a for a in range(first, x.ndim) if sharding.spec[a] is None and isinstance(x.shape[a], int))


def reshapable_axes(x: Array) -> Axes:
    """The `whole_axes` that can also be split and merged. An explicit mesh refuses many such reshapes."""
    return () if jax.typeof(x).sharding.mesh.explicit_axes else whole_axes(x)


def _reshard(array: Array, x: Array, sharded: list[int]) -> Array:
    sharding = jax.typeof(x).sharding
    mesh = jax.typeof(array).sharding.mesh if sharding.mesh.empty else sharding.mesh
    spec = tuple(sharding.spec[a] if a in sharded else None for a in range(array.ndim))
    if not mesh.explicit_axes or spec == tuple(jax.typeof(array).sharding.spec):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def _varying(array: Array) -> frozenset[Any]:
    array_type = jax.typeof(array)
    return array_type.manual_axis_type.varying if hasattr(array_type, "manual_axis_type") else array_type.vma


def _make_varying(array: Array, names: tuple[Any, ...]) -> Array:
    if hasattr(lax, "pcast"):
        return lax.pcast(array, names, to="varying")
    return vars(lax)["pvary"](array, names)  # Its name in JAX 0.7.
