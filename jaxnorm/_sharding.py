"""Many devices: what crosses between them, and the array types that JAX demands of a custom rule."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxnorm._arrays import masked
from jaxnorm._types import Axes, IndexGroups, Names


def sum_over(values: Sequence[Array], names: Names, groups: IndexGroups | None) -> list[Array]:
    """Sum arrays of one shape over the named axes, or over each group of them, in one all-reduce."""
    if not names:
        return list(values)
    stacked = jnp.stack(values)
    if groups is None:
        return list(jnp.unstack(lax.psum(stacked, names)))
    # psum takes no groups under vmap or a checked shard_map.
    own = _own_group(names, groups)
    return list(jnp.unstack(_pick(_sum_in_slots(stacked, names, own, len(groups)), own)))


def split_names(names: Names, groups: IndexGroups | None) -> tuple[Names, Names]:
    """The axes of `vmap`, over which sums are free, and those of a mesh. Groups of both kinds count as the first."""
    on_mesh = tuple(name for name in names if name in jax.sharding.get_abstract_mesh().manual_axes)
    mapped = tuple(name for name in names if name not in on_mesh)
    return (names, ()) if mapped and groups else (mapped, on_mesh)


def gather(values: Sequence[Array], names: Names, groups: IndexGroups | None) -> list[Array]:
    """Every device's arrays, along a new first axis, in one all-reduce. Those of other groups are zeros."""
    # Unlike all_gather's, the result of psum is typed as equal on all devices.
    gathered = _sum_in_slots(jnp.stack(values), names, lax.axis_index(names), lax.axis_size(names))
    if groups is not None:
        gathered = masked(gathered, _along_first(_group_numbers(groups) == _own_group(names, groups), gathered.ndim))
    return list(jnp.unstack(gathered, axis=1))


def _sum_in_slots(array: Array, names: Names, slot: Array, slots: int) -> Array:
    return lax.psum(masked(array[None], _is_slot(slot, slots, array.ndim + 1)), names)


def _pick(array: Array, slot: Array) -> Array:
    return masked(array, _is_slot(slot, len(array), array.ndim)).sum(0)


def _is_slot(slot: Array, slots: int, rank: int) -> Array:
    return _along_first(jnp.arange(slots, dtype=slot.dtype) == slot, rank)


def _along_first(vector: Array, rank: int) -> Array:
    return jnp.expand_dims(vector, range(1, rank))


def _own_group(names: Names, groups: IndexGroups) -> Array:
    return _group_numbers(groups)[lax.axis_index(names)]


def _group_numbers(groups: IndexGroups) -> Array:
    numbers = np.empty(sum(map(len, groups)), np.int32)
    for number, group in enumerate(groups):
        numbers[list(group)] = number
    return jnp.asarray(numbers)


def per_member(array: Array, names: Names) -> Array:
    """Give each member of a named `vmap` its own copy, so that its gradient is summed last, when small."""
    return jnp.where(lax.axis_index(names) < 0, 0, array) if names else array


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


def also_like(x: Array, *parameters: Array) -> Array:
    """On an explicit mesh, also shard `x` along the axes that parameters with its rank are sharded on."""
    for parameter in parameters:
        sharding, own = jax.typeof(parameter).sharding, tuple(jax.typeof(x).sharding.spec)
        spec = tuple(name or other for name, other in zip(own, sharding.spec, strict=True))
        names = jax.tree.leaves(spec)
        if spec != own and len(set(names)) == len(names):
            x = jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))
    return x


def unshard(x: Array, axes: Axes) -> Array:
    """On an explicit mesh, put the whole of each of `axes` on every device."""
    return _reshard(x, x, [a for a in range(x.ndim) if a not in axes])


def is_explicit(x: Array) -> bool:
    """Whether `x` lies on an explicit mesh, which refuses many reshapes."""
    return bool(jax.typeof(x).sharding.mesh.explicit_axes)


def visible_devices(x: Array) -> int:
    """How many devices the type of `x` says that it may be split over."""
    mesh = jax.typeof(x).sharding.mesh
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def looks_whole(x: Array) -> bool:
    """Whether, as far as its type shows, any reshape of `x` leaves its data in place."""
    return visible_devices(x) == 1 and not is_explicit(x)


def shards(x: Array, axis: int, devices: int) -> int:
    """A number of equal parts of `axis`, none of which lies on two of the devices."""
    sharding = jax.typeof(x).sharding
    if sharding.mesh.explicit_axes and not sharding.mesh.auto_axes:
        return x.shape[axis] // sharding.shard_shape(x.shape)[axis]
    return math.gcd(x.shape[axis], devices)


def split(x: Array, axis: int, parts: int) -> Array:
    """Reshape `axis` into `(parts, rest)`. Its sharding stays with the parts, so no data moves."""
    return _reshape(x, axis, 1, (parts, x.shape[axis] // parts))


def join(x: Array, axis: int) -> Array:
    """Undo `split`."""
    return _reshape(x, axis, 2, (x.shape[axis] * x.shape[axis + 1],))


def _reshape(x: Array, axis: int, count: int, sizes: tuple[int, ...]) -> Array:
    sharding = jax.typeof(x).sharding
    spec = (*sharding.spec[: axis + 1], *(None,) * (len(sizes) - 1), *sharding.spec[axis + count :])
    wanted = NamedSharding(sharding.mesh, PartitionSpec(*spec)) if is_explicit(x) else None
    return lax.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + count :]), out_sharding=wanted)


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
