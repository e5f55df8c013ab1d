"""What all layers have in common: their policy for dtypes, masks and sharding, on the way into the core."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, dtypes
from jax.sharding import NamedSharding, PartitionSpec

import jaxnorm
from jaxnorm import RunningStats, _training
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
from jaxnorm._plumbing.arrays import Padding
from jaxnorm._plumbing.descriptions import Axes, Shape

Dtype: TypeAlias = Annotated[Any, lambda value, _: dtypes.canonicalize_dtype(value), STATIC]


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
    given = as_integers(axis, "axis")
    return tuple(sorted({checks.axes(a, x)[0] for a in (given if isinstance(given, tuple) else (given,))}))


def feature_shape(axis: Axis, x: Array) -> Shape:
    return checks.channel_shape(x, distinct_axes(axis, x))


def instance_axes(feature_axes: Axis, x: Array) -> Axes:
    features = distinct_axes(feature_axes, x)
    if 0 in features:
        raise ValueError(f"feature_axes={feature_axes} includes axis 0 of shape {x.shape}, which holds the examples.")
    return tuple(axis for axis in range(1, x.ndim) if axis not in features)


def group_axes(reduction_axes: Axis | None, x: Array) -> Axes:
    """The axes, besides the channels, that Flax's group norm takes statistics over."""
    if reduction_axes is None:
        return tuple(range(1, x.ndim - 1))
    *others, last = distinct_axes(reduction_axes, x)
    if last != x.ndim - 1:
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
    reduced: Axis,
    features: Axis,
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
    features: Axis,
    epsilon: NonNegative,
    decay: Fraction,
    axis_name: AxisName,
    index_groups: IndexGroups | None,
    rmax: AtLeastOne | None = None,
    dmax: NonNegative | None = None,
) -> tuple[Array, RunningStats]:
    """Flax's batch norm, or with limits batch renorm. The running statistics are widened to `statistics_dtype`."""
    x, channels, parameters = _prepared(x, scale, offset, epsilon, features, dtype)
    shape, mask = checks.channel_shape(x, channels), _from_the_right(mask, x)
    by_channel = RunningStats(*(field.reshape(shape) for field in running))
    if not training:
        # Flax ignores the mask here. One that fits still keeps NaN in the padding out of the gradients.
        padding = _padding(mask if mask is not None and checks.broadcasts(mask, x) else None, x)
        return _training.infer(x, by_channel, channels, parameters, padding, dtype), running

    pool = checks.batch_pool(x, channels, axis_name, None if axis_name is None else index_groups)
    renorm = None if rmax is None or dmax is None else _training.Renorm.of(by_channel, rmax, dmax, x, channels)
    y, moments = _training.train(pool, x, parameters, _padding(mask, x), renorm, dtype)
    new = _training.updated(by_channel, moments, decay, unbiased=False)
    width = max(4, running.mean.dtype.itemsize, statistics_dtype.itemsize if statistics_dtype.kind == "f" else 0)
    return y, RunningStats(*(field.astype(f"f{width}").reshape(running.mean.shape) for field in new))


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
    # NNX keeps its parameters flat.
    scale, offset = (None if p is None else p.reshape(checks.channel_shape(x, channels)) for p in (scale, offset))
    parameters = checks.parameters(scale, offset, epsilon, x, channels)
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
    return None if mask is None else jnp.expand_dims(mask.astype(bool), range(x.ndim - mask.ndim))


_LRN_DEFAULTS = {name: p.default for name, p in inspect.signature(jaxnorm.lrn).parameters.items() if name != "x"}


def with_lrn_options(base: type, field: Callable[[Any], Any] = lambda default: default, **defaults: Any) -> Any:
    """A subclass of `base` that has the options of `jaxnorm.lrn` as its fields."""
    fields = {name: field(default) for name, default in (_LRN_DEFAULTS | defaults).items()}
    return type(base)("LrnOptions", (base,), {"__annotations__": dict.fromkeys(fields, Any), **fields})


def hashable(option: Any) -> Any:
    return as_integers(option, "An axis or a radius") if np.iterable(option) else option


def lrn(layer: Any, x: Array) -> Array:
    return jaxnorm.lrn(x, **{name: getattr(layer, name) for name in _LRN_DEFAULTS})
