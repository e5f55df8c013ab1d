"""What crosses between the members of a pool's named axes. Each function makes one all-reduce at most."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm._plumbing.arrays import masked
from jaxnorm._plumbing.descriptions import Pool
from jaxnorm._plumbing.sharding import varying

# A gather grows with its members, so more than this many are merged one named axis at a time.
MOST_GATHERED = 64


def rounds(pool: Pool) -> list[Pool]:
    if pool.index_groups or (pool.names and lax.axis_size(pool.names) <= MOST_GATHERED):
        return [pool]
    return [pool._replace(names=(name,)) for name in reversed(pool.names)]


def total(pool: Pool, *arrays: Array) -> Sequence[Array]:
    """Each array's sum over the members."""
    if pool.index_groups:  # psum takes no groups under vmap or a checked shard_map.
        return [members.sum(0) for members in gather(pool, *arrays)]
    return lax.psum(arrays, pool.names)


def total_of_cotangents(pool: Pool, x: Array, *cotangents: Array) -> Sequence[Array]:
    """The transpose of `total`. A `shard_map` that tracks what varies has summed them already."""
    return cotangents if varying(x) >= set(pool.names) and not pool.index_groups else total(pool, *cotangents)


def gather(pool: Pool, *arrays: Array) -> Array:
    """Two new axes: one for the arrays, and one for the members. Those of other index groups are zeros."""

    def gathered(array: Array) -> Array:
        own, count = lax.axis_index(pool.names), lax.axis_size(pool.names)
        members = np.arange(count, dtype=own.dtype).reshape(1, count, *(1,) * (array.ndim - 1))
        # Unlike all_gather's, the result of psum is typed as equal on all devices.
        slots = lax.psum(masked(array[:, None], members == own), pool.names)
        if not pool.index_groups:
            return slots
        numbers = {member: number for number, group in enumerate(pool.index_groups) for member in group}
        group_of = jnp.array([numbers[member] for member in range(count)])
        return masked(slots, group_of[members] == group_of[own])

    # They are listed in the order of their axes, so each map finds its own where the description has it.
    for name, axis in pool.mapped_names:
        gathered = jax.vmap(gathered, axis + 1, axis + 2, axis_name=name)
    return gathered(jnp.stack(jnp.broadcast_arrays(*arrays)))
