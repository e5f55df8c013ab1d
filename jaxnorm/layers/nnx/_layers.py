"""The layers."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from jaxnorm import RunningStats, Stream
from jaxnorm._plumbing.arguments import Axis
from jaxnorm.layers import _shared


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`. A 16-bit `dtype` does not round the running statistics.

    Examples:
        >>> layer = nnx.BatchNorm(1, momentum=0.5, rngs=flax.nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0], [5.0]])).ravel(), layer.var[...])
        [-1.  1.] [2.5]
    """

    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, use_running_average, mask=mask)
        return _batch_norm(self, x, _is_training(self, use_running_average), mask)


class BatchRenorm(nnx.BatchNorm):
    """`jaxnorm.batch_renorm` with the arguments of `flax.nnx.BatchNorm`, and `steps` as a third `BatchStat`.

    Args:
        warmup_steps: For this many training steps it is a plain batch norm. The default is CrossQ's.
        rmax: As in `jaxnorm.batch_renorm`.
        dmax: As in `jaxnorm.batch_renorm`.

    Examples:
        >>> layer = nnx.BatchRenorm(1, warmup_steps=0, rngs=flax.nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0], [5.0]])).ravel(), layer.steps[...])
        [1. 5.] 1
    """

    def __init__(
        self, num_features: int, *, warmup_steps: int = 100_000, rmax: float = 3.0, dmax: float = 5.0, **options: Any
    ) -> None:
        super().__init__(num_features, **options)
        self.steps = nnx.BatchStat(jnp.zeros((), jnp.int32))
        self.warmup_steps, self.rmax, self.dmax = warmup_steps, rmax, dmax

    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        training = _is_training(self, use_running_average)
        y = _batch_norm(self, x, training, mask, **_shared.limits(self, self.steps[...]))
        if training:
            self.steps[...] += 1
        return y


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`.

    Examples:
        >>> print(nnx.LayerNorm(2, rngs=flax.nnx.Rngs(0))(jnp.array([9000.0, 9002.0])))
        [-1.  1.]
    """

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, mask=mask)
        return _normalize(self, x, mask, self.reduction_axes, self.feature_axes)


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`."""

    def __call__(self, x: Array, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, mask=mask)
        return _normalize(self, x, mask, self.reduction_axes, self.feature_axes, centred=False)


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`. Its mask may also broadcast over the channels."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, mask=mask)
        reduced = _shared.group_axes(self.reduction_axes, x, is_checked=False)
        return _normalize(self, x, mask, reduced, -1, num_groups=self.num_groups)


class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`."""

    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, mask=mask)
        return _normalize(self, x, mask, _shared.instance_axes(self.feature_axes, x), self.feature_axes)


class LocalResponseNorm(dataclasses.dataclass(_shared.with_lrn_options(nnx.Module), eq=False, repr=False)):  # type: ignore[misc]
    """`jaxnorm.lrn` as a layer, with the same options. It has no variables.

    Examples:
        >>> print(nnx.LocalResponseNorm(depth_radius=1, bias=2, beta=1)(jnp.arange(1, 5)))
        [0.1429 0.125  0.0968 0.1481]
    """

    def __init__(self, *options: Any, **named: Any) -> None:
        super().__init__(*map(_shared.hashable, options), **{k: _shared.hashable(v) for k, v in named.items()})

    def __call__(self, x: Array) -> Array:
        return _shared.lrn(self, x)


BATCH_NORMS = BatchNorm, BatchRenorm


def _is_training(layer: Any, use_running_average: bool | None) -> bool:
    if getattr(layer, "is_frozen", False):
        return False
    frozen = layer.use_running_average if use_running_average is None else use_running_average
    if frozen is None:
        raise ValueError(
            "use_running_average is not set. Pass it to the layer or the call, or use .train() or .eval()."
        )
    return not frozen


def _promoted(layer: Any, x: Array, *statistics: Array) -> tuple[Any, ...]:
    """`x`, the statistics, the scale and the bias as Flax would cast them, and then the dtype of the output."""
    parameters = [layer.scale, layer.bias] if hasattr(layer, "bias") else [layer.scale]
    arrays = (jnp.asarray(x), *statistics, *(None if p is None else p[...] for p in parameters))
    if hasattr(layer, "promote_dtype"):  # Older Flax has none.
        arrays = layer.promote_dtype(arrays, dtype=layer.dtype)
    arrays = (*arrays, None) if len(parameters) == 1 else arrays
    return *arrays, dtypes.canonicalize_dtype(arrays[0], *arrays[-2:], dtype=layer.dtype)


def _normalize(layer: Any, x: Array, mask: Array | None, reduced: Axis, features: Axis, **options: Any) -> Array:
    x, scale, bias, dtype = _promoted(layer, x)
    options |= _shared.flax_options(layer)
    return _shared.own_statistics(x, scale, bias, mask, dtype=dtype, reduced=reduced, features=features, **options)


def _batch_norm(layer: Any, x: Array, training: bool, mask: Array | None, **limits: Any) -> Array:
    running = RunningStats(layer.mean[...], layer.var[...])
    x, mean, var, scale, bias, dtype = _promoted(layer, x, *running)
    if not training and getattr(layer, "promote_dtype", None) is not dtypes.promote_dtype:
        running = RunningStats(mean, var)
    is_recomputed = hasattr(layer, "stream") and not getattr(layer, "is_frozen", False)  # See `recompute_statistics`.
    stream = Stream(*(field[...] for field in layer.stream)) if is_recomputed else None
    options = {"dtype": dtype, "training": training, "axis_name": layer.axis_name, **limits}
    y, state = _shared.flax_batch_norm(layer, x, running, stream, scale, bias, mask, **options)
    if is_recomputed:
        for variable, value in zip(layer.stream, state, strict=True):
            variable[...] = value
    elif training:
        store(layer, state)
    return y


def store(layer: Any, running: RunningStats) -> None:
    for variable, value in zip((layer.mean, layer.var), running, strict=True):
        if hasattr(variable, "set_value"):  # Where this exists, assigning to [...] keeps the old dtype.
            variable.set_value(value)
        else:
            variable[...] = value
