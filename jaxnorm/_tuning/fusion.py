"""Where XLA's loop fusion should stop on CPU. It otherwise recomputes a value at each of its uses."""

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._tuning.platforms import by_platform


def barrier(array: Array) -> Array:
    return by_platform(array, cpu=lax.optimization_barrier, accelerator=lambda array: array)


def once_per_channel(*values: Array) -> list[Array]:
    """Finish small arrays of one shape here, so that a loop over `x` does not redo their arithmetic."""
    # JAX 0.10 drops barriers before it fuses, but it does not fuse across a stack.
    return list(jnp.unstack(barrier(jnp.stack(values))))
