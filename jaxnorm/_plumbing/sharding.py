"""The types of arrays on a mesh: how they are sharded, and which `shard_map` axes they vary over."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, export, lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxnorm._plumbing.descriptions import Names, Shape


def varying(array: Array) -> frozenset[Any]:
    array_type = jax.typeof(array)
    return array_type.manual_axis_type.varying if hasattr(array_type, "manual_axis_type") else array_type.vma


def on_mesh(names: Names) -> Names:
    """Those of the names that belong to a `shard_map`."""
    return tuple(name for name in names if name in jax.sharding.get_abstract_mesh().manual_axes)


def varying_together(arrays: Sequence[Array], names: Names = ()) -> list[Array]:
    """Make all vary over the same axes. The gradient of this cast sums a shared parameter's over the devices."""
    wanted = frozenset(on_mesh(names)).union(*map(varying, arrays))

    def cast(array: Array) -> Array:
        if not (missing := tuple(sorted(wanted - varying(array), key=str))):
            return array
        if hasattr(lax, "pcast"):
            return lax.pcast(array, missing, to="varying")
        result = vars(lax)["pvary"](array, missing)  # JAX 0.7 sums its gradient even where nothing tracks what varies.
        return result if varying(result) else array

    return [cast(array) for array in arrays]


def like(array: Array, x: Array) -> Array:
    """On an explicit mesh, shard an array that broadcasts to `x` as `x` is."""
    own, wanted = jax.typeof(array).sharding, jax.typeof(x).sharding
    mesh = own.mesh if wanted.mesh.empty else wanted.mesh
    spec = tuple(wanted.spec[a] if array.shape[a] == x.shape[a] else None for a in range(array.ndim))
    if not mesh.explicit_axes or spec == tuple(own.spec):
        return array
    return jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec(*spec)))


def pullback_of(function: Callable[..., Array], dy: Array, x: Array, *others: Any) -> tuple:
    """The gradients of `function(x, *others)`, for a `dy` that is sharded in any way."""
    y, pullback = jax.vjp(function, varying_together([x, dy])[0], *others)
    return pullback(like(varying_together([dy, y])[0], y))


def possible_shards(x_type: Any, devices: int) -> Shape:
    """For each axis, a number of equal parts none of which lies on two of the devices, however XLA shards it."""
    mesh, sizes = x_type.sharding.mesh, x_type.shape
    automatic = max(devices // math.prod(mesh.shape[name] for name in mesh.explicit_axes), 1)
    explicit = (math.prod(mesh.shape[name] for name in jax.tree.leaves(names)) for names in x_type.sharding.spec)
    return tuple(
        1 if export.is_symbolic_dim(size) or size == 0 else math.gcd(size, known * automatic)
        for size, known in zip(sizes, explicit, strict=True)
    )


def left_to_xla(function: Callable[..., list[Array]], types: Sequence[Any], results: Sequence[Any]) -> Callable:
    """`function` with explicit mesh axes made automatic inside it, where they would refuse many reshapes."""
    meshes = [jax.sharding.get_abstract_mesh(), *(array_type.sharding.mesh for array_type in types)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
    if not mesh.explicit_axes:
        return function

    def run(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            specs = [result.sharding.spec for result in results]
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*arrays)

    return run
