"""The one way in for every norm but LRN: the rules, with the tuning around them."""

import dataclasses
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._derivatives import portable_unless_differentiated, saving_only_arguments
from jaxnorm._groups import in_groups
from jaxnorm._lowering import MAY_CONVERT
from jaxnorm._rules.normalize import normalize
from jaxnorm._rules.standardize import standardize
from jaxnorm._rules.statistics import measure
from jaxnorm._tuning.fusion import fits_one_kernel, in_long_rows, in_memory, recomputed_on_accelerator
from jaxnorm._types import Affine, Axes, Pool, Statistics


def with_given_statistics(
    dtype: np.dtype, x: Array, channels: Axes, mean: Array, variance: Array, affine: Affine, mask: Array | None
) -> Array:
    y = normalize(dtype, x, mean, variance, affine, mask)
    # In float32, short rows cost less than the pass that merging them adds to a ReLU.
    if MAY_CONVERT or y.dtype.itemsize > 2:
        return y
    return in_long_rows(y, tuple(axis for axis in range(x.ndim) if axis not in channels))


def with_statistics(
    pool: Pool,
    x: Array,
    affine: Affine,
    mask: Array | None,
    corrected: Callable[[Statistics, Affine], Affine] | None = None,
) -> tuple[Array, Statistics]:
    """`y` and the statistics. `corrected` may change the scale and offset in the light of those."""
    x = in_memory(x, pool.axes)
    known = measure(pool, x, mask)
    y, statistics = _standardize(pool, x, known, corrected(known, affine) if corrected else affine, mask)
    return in_long_rows(y, pool.axes), statistics


def per_example(pool: Pool, x: Array, affine: Affine, mask: Array | None) -> Array:
    """`y`, for the norms that are the same in training and at inference, and so must convert to ONNX."""
    if pool.channel_groups and not pool.axes:
        return _with_groups_as_rows(pool, pool.channel_groups[0], x, affine, mask)
    x, known = _measure_example(pool, x, mask)
    return _standardize_example(pool, x, lax.stop_gradient(known), affine, mask)


def _with_groups_as_rows(pool: Pool, axis: int, x: Array, affine: Affine, mask: Array | None) -> Array:
    """Groups with no other axis to pool. Statistics for each channel would be as large as `x`."""

    def split(array: Array) -> Array:
        return jnp.expand_dims(array, axis) if array.shape[axis] == 1 else in_groups(array, pool)

    rows = dataclasses.replace(pool, axes=(axis + 1,), channel_groups=None)
    affine = affine._replace(scale=split(affine.scale), offset=split(affine.offset))
    y = per_example(rows, split(x), affine, None if mask is None else split(mask))
    return _sharding.like(_sharding.join(y, axis), x)


_standardize = saving_only_arguments(standardize)


@portable_unless_differentiated
def _measure_example(pool: Pool, x: Array, mask: Array | None) -> tuple[Array, Statistics]:
    x = x if pool.portable else in_memory(x, pool.axes)
    return x, measure(pool, x, mask)


@saving_only_arguments
@portable_unless_differentiated
def _standardize_example(pool: Pool, x: Array, known: Statistics, affine: Affine, mask: Array | None) -> Array:
    y, _ = standardize(pool, x, known, affine, mask)
    if pool.portable:
        return y
    y = in_long_rows(y, pool.axes)
    if not fits_one_kernel(pool, x):
        return y
    return recomputed_on_accelerator(y, partial(per_example, dataclasses.replace(pool, portable=True)), x, affine, mask)
