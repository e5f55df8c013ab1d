"""What Flax's two `BatchNorm` layers both do, on jaxnorm's functions."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnorm import RunningStats, _training
from jaxnorm._arguments import as_array, jitted

_step = jitted(_training.step)


def batch_norm(
    layer: Any,
    x: Array,
    running: RunningStats,
    scale: Array | None,
    bias: Array | None,
    *,
    mask: Array | None,
    training: bool,
    axis_name: Any,
    dtype: Any,
) -> tuple[Array, RunningStats]:
    """`y` in `dtype`, and the new running statistics. `layer` holds Flax's options."""
    if jnp.dtype(dtype).itemsize > x.dtype.itemsize:
        x = x.astype(dtype)
    if mask is not None:
        mask = jnp.asarray(as_array(mask, "mask"), bool)
        mask = jnp.expand_dims(mask, range(x.ndim - mask.ndim))
    groups = None if axis_name is None else layer.axis_index_groups
    y, running = _step(
        x, running, training, layer.momentum, False, scale, bias, layer.epsilon, layer.axis, mask, axis_name, groups, True
    )
    return y.astype(dtype), running
