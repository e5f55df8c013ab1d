"""Between arrays with a value for each channel, and those with one for each group of adjacent channels."""

import jax.numpy as jnp
from jax import Array

from jaxnorm import _sharding
from jaxnorm._types import Pool


def in_groups(array: Array, pool: Pool) -> Array:
    """An array with its channel axis split into groups. A group may lie on several devices, so it is gathered."""
    axis, count = pool.channel_groups or (0, 1)
    return _sharding.split(_sharding.unshard(array, (axis,)), axis, count)


def per_channel(array: Array, pool: Pool, x: Array) -> Array:
    """Statistics that broadcast to `x`: those of a group are repeated for each of its channels."""
    if pool.channel_groups:
        axis, count = pool.channel_groups
        shape = (*array.shape[: axis + 1], x.shape[axis] // count, *array.shape[axis + 1 :])
        array = _sharding.join(jnp.broadcast_to(jnp.expand_dims(array, axis + 1), shape), axis)
    return _sharding.like(array, x)
