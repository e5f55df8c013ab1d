"""Accurate graphs of elementary operators, for calls where jax2onnx makes long ones of the plain schedule."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxnorm._onnx.nodes import affine, node, reduced, reshaped
from jaxnorm._plumbing.arrays import widen
from jaxnorm._plumbing.descriptions import Pool
from jaxnorm._schedules.plain_lrn import LrnSchedule


def standardize(pool: Pool, x: Array, is_centred: bool, epsilon: Any, scale: Any, offset: Any) -> Array:
    """Each node is a pass anyway, so the pivot is the rounded mean, and the variance gets a pass of its own."""
    d = widen(x)
    if is_centred:
        d = d - _pooled("ReduceMean", pool, d)
        d = d - _pooled("ReduceMean", pool, d)
    if pool.channel_groups:
        # Converted to float16, the reshapes of groups hold 16 bits even on a CPU. Squares of values up to 1 fit them.
        largest = jnp.maximum(_pooled("ReduceMax", pool, jnp.abs(d)), epsilon**0.5)
        d, epsilon = d / largest, epsilon / largest / largest
    deviation = jnp.sqrt(_pooled("ReduceMean", pool, d * d) + epsilon)
    return affine(d / (deviation + (deviation - deviation)), scale, offset)  # An overflow gives NaN, and not zeros.


def _pooled(operator: str, pool: Pool, values: Array) -> Array:
    of_channels = reduced(operator, values, pool.axes)
    if not pool.channel_groups:
        return of_channels
    axis, groups = pool.channel_groups
    before, channels, after = of_channels.shape[:axis], of_channels.shape[axis], of_channels.shape[axis + 1 :]
    of_groups = reduced(operator, reshaped(of_channels, (*before, groups, channels // groups, *after)), (axis + 1,))
    group_of_channel = np.arange(channels) // (channels // groups)
    return node(
        "Gather",
        reshaped(of_groups, (*before, groups, *after)),
        shape=of_channels.shape,
        integers=group_of_channel.tolist(),
        axis=axis,
    )


class OnnxLrnSchedule(LrnSchedule):
    def padded(self, values: Array, spans: Any) -> Array:
        """jax2onnx cannot pad an array with a symbolic shape."""
        sides = np.zeros((2, values.ndim), int)
        for axis, before, after in spans:
            sides[:, axis] = before, after
        shape = tuple(size + int(more) for size, more in zip(values.shape, sides.sum(0), strict=True))
        return node("Pad", values, shape=shape, integers=sides.ravel().tolist())
