"""What all layers have in common: their policy for dtypes, masks and sharding, on the way into the core."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, dtypes
from jax.sharding import NamedSharding, PartitionSpec

import jaxnorm
from jaxnorm import Moments, RunningStats, Stream, _training
from jaxnorm._operations.mean_square import mean_square
from jaxnorm._operations.moments import moments
from jaxnorm._operations.standardize import with_own_statistics
from jaxnorm._plumbing import checks
from jaxnorm._plumbing.arguments import (
    STATIC,
    AtLeastOne,
    Axis,
    AxisName,
    Count,
    Flag,
    Fraction,
    IndexGroups,
    Input,
    Mask,
    NonNegative,
    as_integers,
    jitted,
)
from jaxnorm._plumbing.arrays import Padding, wide_dtype
from jaxnorm._plumbing.descriptions import Axes, Pool, Shape

Dtype: TypeAlias = Annotated[Any, lambda value, _: dtypes.canonicalize_dtype(value), STATIC]


def _as_axes(value: Any, name: str) -> Any:
    """Flax reads its axes in the order of `x`, so it takes a set of them too."""
    return as_integers(sorted(value) if isinstance(value, set | frozenset) else value, name)


AxisSet: TypeAlias = Annotated[Any, _as_axes, STATIC]


def is_complex(*arrays_or_dtypes: Any) -> bool:
    """Complex numbers are handed to the original layer."""
    return any(
        np.issubdtype(jnp.result_type(item), np.complexfloating) for item in arrays_or_dtypes if item is not None
    )


def is_complex_in_flax(layer: Any, x: Array) -> bool:
    return is_complex(jnp.asarray(x), layer.dtype, layer.param_dtype)


def flax_options(layer: Any) -> dict[str, Any]:
    """The options that every norm of linen and NNX has."""
    return {"epsilon": layer.epsilon, "axis_name": layer.axis_name, "index_groups": layer.axis_index_groups}


def distinct_axes(axis: Axis, x: Array) -> Axes:
    """Axes as Flax reads them: in the order of `x`, and each once."""
    given = _as_axes(axis, "axis")
    return tuple(sorted({checks.axes(a, x)[0] for a in (given if isinstance(given, tuple) else (given,))}))


def feature_shape(axis: Axis, x: Array) -> Shape:
    return checks.channel_shape(x, distinct_axes(axis, x))


def instance_axes(feature_axes: Axis, x: Array) -> Axes:
    features = distinct_axes(feature_axes, x)
    if 0 in features:
        raise ValueError(f"feature_axes={feature_axes} includes axis 0 of shape {x.shape}, which holds the examples.")
    return tuple(axis for axis in range(1, x.ndim) if axis not in features)


def group_axes(reduction_axes: Axis | None, x: Array, *, is_checked: bool = True) -> Axes:
    """The axes, besides the channels, that Flax's group norm takes statistics over."""
    if reduction_axes is None:
        return tuple(range(1, x.ndim - 1))
    *others, last = distinct_axes(reduction_axes, x)
    if is_checked and last != x.ndim - 1:  # NNX takes the last one given for the channels, whichever it is.
        raise ValueError(f"reduction_axes must include the last axis, which holds the channels, got {reduction_axes}.")
    return tuple(others)


@jitted
def own_statistics(
    x: Input,
    scale: Input | None,
    offset: Input | None,
    mask: Mask | None = None,
    *,
    dtype: Dtype,
    reduced: AxisSet,
    features: AxisSet,
    epsilon: NonNegative,
    centred: Flag = True,
    num_groups: Count | None = None,
    axis_name: AxisName = None,
    index_groups: IndexGroups | None = None,
) -> Array:
    """Layer, RMS, group or instance norm, rounded to `dtype`."""
    x, channels, parameters = _prepared(x, scale, offset, epsilon, features, dtype)
    pool = checks.pool(distinct_axes(reduced, x), axis_name, None if axis_name is None else index_groups)
    pool = pool._replace(channel_groups=None if num_groups is None else checks.channel_groups(num_groups, x, channels))
    if any(parameters.epsilon.shape[axis] != 1 for axis in (*pool.axes, *(pool.channel_groups or ())[:1])):
        parameters = _with_one_epsilon(pool, x, parameters, _padding(_from_the_right(mask, x), x).mask, centred)
    return with_own_statistics(pool, x, parameters, _padding(_from_the_right(mask, x), x), centred=centred, dtype=dtype)


@jitted
def batch_statistics(
    x: Input,
    running: RunningStats,
    scale: Input | None,
    offset: Input | None,
    mask: Mask | None,
    *,
    dtype: Dtype,
    statistics_dtype: Dtype,
    training: Flag,
    features: AxisSet,
    epsilon: NonNegative,
    momentum: Fraction,
    axis_name: AxisName,
    index_groups: IndexGroups | None,
    rmax: AtLeastOne | None = None,
    dmax: NonNegative | None = None,
) -> tuple[Array, RunningStats, Moments | None]:
    """Flax's batch norm, or with limits batch renorm. The running statistics are widened to `statistics_dtype`."""
    x, channels, parameters = _prepared(x, scale, offset, epsilon, features, dtype)
    shape, mask = checks.channel_shape(x, channels), _from_the_right(mask, x)
    by_channel = RunningStats(*(field.reshape(shape) for field in running))
    if not training:
        # Flax ignores the mask here. One that fits still keeps NaN in the padding out of the gradients.
        padding = _padding(mask if mask is not None and checks.broadcasts(mask, x) else None, x)
        return _training.infer(x, by_channel, channels, parameters, padding, dtype), running, None

    pool = checks.batch_pool(x, channels, axis_name, None if axis_name is None else index_groups)
    renorm = None if rmax is None or dmax is None else _training.Renorm.of(by_channel, rmax, dmax, x, channels)
    y, batch = _training.train(pool, x, parameters, _padding(mask, x), renorm, dtype)
    new = _training.updated(by_channel, batch, momentum, unbiased=False)
    width = max(4, running.mean.dtype.itemsize, statistics_dtype.itemsize if statistics_dtype.kind == "f" else 0)
    stored = running.mean.shape
    running = RunningStats(*(field.astype(f"f{width}").reshape(stored) for field in new))
    return y, running, Moments(*(field.reshape(stored) for field in batch))


def flax_batch_norm(
    layer: Any, x: Array, running: RunningStats, stream: Stream | None, *arrays: Any, **options: Any
) -> tuple:
    """`y`, and the new running statistics. With a stream, as `recompute_statistics` gives, the new stream instead."""
    options |= {"features": layer.axis, "epsilon": layer.epsilon, "index_groups": layer.axis_index_groups}
    options |= {"statistics_dtype": layer.dtype or x.dtype, "momentum": layer.momentum}
    if stream is not None:
        options |= {"training": True, "rmax": None, "dmax": None}
    y, running, batch = batch_statistics(x, running, *arrays, **options)
    return y, running if stream is None or batch is None else jaxnorm.update_stream(stream, batch)


def _with_one_epsilon(
    pool: Pool, x: Array, given: checks.Parameters, mask: Array | None, centred: bool
) -> checks.Parameters:
    """Values that share statistics must share their epsilon too, so its differences go into the scale."""
    statistics = (moments if centred else mean_square)(pool, x, mask)
    variance, unit = statistics.variance, 1 if centred else statistics.factor**2
    if pool.channel_groups:
        axis, groups = pool.channel_groups
        variance = variance.repeat(x.shape[axis] // groups, axis)
    largest = given.epsilon.max(keepdims=True)
    ratio = (variance + largest * unit) / (variance + given.epsilon * unit)
    return given._replace(epsilon=largest, scale=given.scale * jnp.sqrt(ratio))


def limits(layer: Any, steps: Array) -> dict[str, Any]:
    """A renorm layer's `rmax` and `dmax`. During its warm-up they make it a plain batch norm."""
    is_warm = steps >= layer.warmup_steps
    return {"rmax": jnp.where(is_warm, layer.rmax, 1), "dmax": jnp.where(is_warm, layer.dmax, 0)}


def _prepared(
    x: Any, scale: Any, offset: Any, epsilon: Any, features: Axis, dtype: np.dtype
) -> tuple[Array, Axes, checks.Parameters]:
    x = checks.real(x, "x")
    x = x.astype(dtype) if dtype == np.float64 else x
    channels = distinct_axes(features, x)
    shape = checks.channel_shape(x, channels)

    def shaped(parameter: Any) -> Any:
        """NNX keeps its parameters flat, and Equinox lets them broadcast."""
        if parameter.ndim == 0:
            return parameter
        return parameter.reshape(shape) if parameter.size == math.prod(shape) else jnp.broadcast_to(parameter, shape)

    parameters = checks.Parameters(
        checks.parameter(_to_rank_of(checks.real(epsilon, "epsilon").astype(wide_dtype(x)), x), "epsilon", x, ()),
        checks.parameter(1.0 if scale is None else shaped(scale), "scale", x, channels),
        checks.parameter(0.0 if offset is None else shaped(offset), "offset", x, channels),
    )
    return _sharded_also_like(x, parameters.scale, parameters.offset), channels, parameters


def _sharded_also_like(x: Array, *parameters: Array) -> Array:
    """On an explicit mesh, also shard `x` along the axes that parameters with its rank are sharded on."""
    for parameter in parameters:
        sharding, own = jax.typeof(parameter).sharding, tuple(jax.typeof(x).sharding.spec)
        spec = tuple(name or other for name, other in zip(own, sharding.spec, strict=True))
        names = jax.tree.leaves(spec)
        if spec != own and len(set(names)) == len(names):
            x = jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec(*spec)))
    return x


def _padding(mask: Array | None, x: Array) -> Padding:
    return Padding(checks.mask(mask, x), is_normalized=True)


def _from_the_right(mask: Any, x: Array) -> Array | None:
    """Flax's masks hold any numbers, and broadcast as in NumPy."""
    return None if mask is None else _to_rank_of(mask.astype(bool), x)


def _to_rank_of(array: Array, x: Array) -> Array:
    return jnp.expand_dims(array, range(x.ndim - array.ndim))


_LRN_DEFAULTS = {name: p.default for name, p in inspect.signature(jaxnorm.lrn).parameters.items() if name != "x"}


def with_lrn_options(base: type, field: Callable[[Any], Any] = lambda default: default, **defaults: Any) -> Any:
    """A subclass of `base` that has the options of `jaxnorm.lrn` as its fields."""
    fields = {name: field(default) for name, default in (_LRN_DEFAULTS | defaults).items()}
    return type(base)("LrnOptions", (base,), {"__annotations__": dict.fromkeys(fields, Any), **fields})


def hashable(option: Any) -> Any:
    return as_integers(option, "An axis or a radius") if np.iterable(option) else option


def lrn(layer: Any, x: Array) -> Array:
    return jaxnorm.lrn(x, **{name: getattr(layer, name) for name in _LRN_DEFAULTS})
