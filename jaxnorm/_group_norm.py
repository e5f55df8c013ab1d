"""Group norm and instance norm: statistics over the positions of one example."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnorm._operations.standardize import with_own_statistics
from jaxnorm._plumbing import checks
from jaxnorm._plumbing.arguments import Axis, AxisName, Count, Ids, Input, Mask, NonNegative, jitted
from jaxnorm._plumbing.arrays import Padding
from jaxnorm._plumbing.descriptions import Axes, Pool


@jitted
def group_norm(
    x: Input,
    num_groups: Count,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-5,
    axis: Axis = -1,
    batch_axis: Axis = 0,
    mask: Mask | None = None,
    axis_name: AxisName = None,
    segment_ids: Ids | None = None,
    num_segments: Count | None = None,
) -> Array:
    """Normalize each group of adjacent channels in each example (Wu and He, 2018).

        y = (x - mean) / sqrt(variance + epsilon) * scale + offset

    The statistics run over a group's channels, and over every axis but `axis` and `batch_axis`.
    `scale`, `offset`, `epsilon` and `mask` are as in `layer_norm`.

    Args:
        x: An array of any shape.
        num_groups: A number that divides the number of channels.
        axis: The channel axis.
        batch_axis: The axis that holds the examples, a tuple of them, or `()` for a single example.
        axis_name: A named axis of `shard_map`, `pmap` or `vmap`, or a tuple of them, that the
            statistics also run over, such as a sharded sequence. Under plain `jit`, leave it out.
        segment_ids: For a batch of graphs, point clouds or packed sound: integers with the rank of `x`
            that broadcast to it, with size 1 along the channels. Within an example, positions with the
            same id share their statistics, in any order. An id outside `range(num_segments)` is padding.
        num_segments: How many ids there are. Under `jit` it must be static.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.group_norm([[1, 3, 10, 30]], 2, epsilon=0))
        [[-1.  1. -1.  1.]]
        >>> nodes, graphs = [[1], [10], [3], [30]], [[0], [1], [0], [1]]
        >>> print(jaxnorm.group_norm(nodes, 1, batch_axis=(), segment_ids=graphs, num_segments=2).ravel())
        [-1. -1.  1.  1.]
    """
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    pool = checks.example_pool(x, channels, batch_axis, axis_name, num_groups)
    parameters = checks.parameters(scale, offset, epsilon, x, channels)
    return _normalized(pool, x, channels, parameters, checks.mask(mask, x), segment_ids, num_segments)


@jitted
def instance_norm(
    x: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-5,
    axis: Axis = -1,
    batch_axis: Axis = 0,
    mask: Mask | None = None,
    axis_name: AxisName = None,
    segment_ids: Ids | None = None,
    num_segments: Count | None = None,
) -> Array:
    """Normalize each channel of each example (Ulyanov, Vedaldi and Lempitsky, 2016).

    This is `group_norm` with one channel in each group, and has its options. `axis` may be a tuple.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.instance_norm([[[1, 10], [3, 30]]], epsilon=0))
        [[[-1. -1.]
          [ 1.  1.]]]
    """
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    pool = checks.example_pool(x, channels, batch_axis, axis_name)
    parameters = checks.parameters(scale, offset, epsilon, x, channels)
    return _normalized(pool, x, channels, parameters, checks.mask(mask, x), segment_ids, num_segments)


def _normalized(
    pool: Pool, x: Array, channels: Axes, parameters: checks.Parameters, mask: Array | None, ids: Any, count: Any
) -> Array:
    if ids is not None or count is not None:
        ids = checks.segment_ids(ids, count, x, channels, pool)
        in_range = (ids >= 0) & (ids < count)
        mask, ids = in_range if mask is None else mask & in_range, jnp.where(in_range, ids, 0)
        pool = pool._replace(segments=(pool.axes[0], count))
    return with_own_statistics(pool, x, parameters, Padding(mask), segment_ids=ids)
