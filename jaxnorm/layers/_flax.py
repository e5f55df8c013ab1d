"""What Flax's two `BatchNorm` layers both do, on jaxnorm's functions."""

from typing import Any

import jax.numpy as jnp
from jax import Array

import jaxnorm
from jaxnorm import RunningStats
from jaxnorm._checks import real, widen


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
    x = real(x, "x")
    if jnp.dtype(dtype).itemsize > x.dtype.itemsize:
        x = x.astype(dtype)
    affine = {"scale": scale, "offset": bias, "epsilon": layer.epsilon, "axis": layer.axis}
    devices = {"axis_name": axis_name, "axis_index_groups": None if axis_name is None else layer.axis_index_groups}
    if mask is None:
        y, running = jaxnorm.batch_norm_step(x, running, training=training, decay=layer.momentum, **affine, **devices)
        return y.astype(dtype), running

    # Flax leaves masked positions out of the statistics but normalizes them too, so the two steps are apart.
    mask = jnp.asarray(mask, bool)
    mask = jnp.expand_dims(mask, range(x.ndim - mask.ndim))
    x = widen(x)  # Once for both steps, so that their parts of dx cancel before any rounding.
    mean, variance = running
    if training:
        moments = jaxnorm.batch_moments(x, axis=layer.axis, mask=mask, **devices)
        mean, variance, _ = moments
        running = jaxnorm.update_running(running, moments, decay=layer.momentum)
    # Padding that is not finite comes out as 0, or it would reach the gradients.
    y = jaxnorm.batch_norm(x, mean, variance, mask=mask | jnp.isfinite(x), **affine)
    return y.astype(dtype), running
