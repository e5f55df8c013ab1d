"""The layers."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from jax import Array

from jaxnorm import RunningStats
from jaxnorm._plumbing.arguments import Axis
from jaxnorm.layers import _shared

STREAM = "jaxnorm_stream"  # See `recompute_statistics`.


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`.

    Examples:
        >>> layer, x = linen.BatchNorm(use_running_average=False, momentum=0.5), jnp.array([[1.0], [5.0]])
        >>> y, state = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
        >>> print(y.ravel(), state["batch_stats"]["var"])
        [-1.  1.] [2.5]
    """

    @nn.compact
    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, use_running_average, mask=mask)
        return _batch_norm(self, x, _is_training(self, use_running_average), mask)


class BatchRenorm(nn.BatchNorm):
    """`jaxnorm.batch_renorm` with the arguments of `flax.linen.BatchNorm`, and `steps` among its `batch_stats`.

    Attributes:
        warmup_steps: For this many training steps it is a plain batch norm. The default is CrossQ's.
        rmax: As in `jaxnorm.batch_renorm`.
        dmax: As in `jaxnorm.batch_renorm`.

    Examples:
        >>> layer, x = linen.BatchRenorm(use_running_average=False, warmup_steps=0), jnp.array([[1.0], [5.0]])
        >>> y, state = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
        >>> print(y.ravel(), state["batch_stats"]["steps"])
        [1. 5.] 1
    """

    warmup_steps: int = 100_000
    rmax: float = 3.0
    dmax: float = 5.0

    @nn.compact
    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        training = _is_training(self, use_running_average)
        steps = self.variable("batch_stats", "steps", jnp.zeros, (), jnp.int32)
        y = _batch_norm(self, x, training, mask, **_shared.limits(self, steps.value))
        if training and not self.is_initializing():
            steps.value += 1
        return y


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm`.

    Examples:
        >>> print(linen.LayerNorm().init_with_output(jax.random.key(0), jnp.array([9000.0, 9002.0]))[0])
        [-1.  1.]
    """

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, mask=mask)
        return _normalize(self, x, mask, self.reduction_axes, self.feature_axes)


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm`."""

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, mask=mask)
        return _normalize(self, x, mask, self.reduction_axes, self.feature_axes, centred=False)


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm`. Its mask may also broadcast over the channels."""

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        one_is_given = (self.num_groups is None) != (self.group_size is None)
        # Flax has the errors for groups that are given twice, or that do not fit.
        if _shared.is_complex_in_flax(self, x) or not one_is_given or x.shape[-1] % (self.group_size or 1):
            return super().__call__(x, mask=mask)
        num_groups = self.num_groups if self.group_size is None else x.shape[-1] // self.group_size
        return _normalize(self, x, mask, _shared.group_axes(self.reduction_axes, x), -1, num_groups=num_groups)


class InstanceNorm(nn.InstanceNorm):
    """`flax.linen.InstanceNorm`."""

    @nn.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        if _shared.is_complex_in_flax(self, x):
            return super().__call__(x, mask=mask)
        return _normalize(self, x, mask, _shared.instance_axes(self.feature_axes, x), self.feature_axes)


class LocalResponseNorm(_shared.with_lrn_options(nn.Module)):  # type: ignore[misc]
    """`jaxnorm.lrn` as a layer, with the same options. It has no variables.

    Examples:
        >>> print(linen.LocalResponseNorm(depth_radius=1, bias=2, beta=1).apply({}, jnp.arange(1, 5)))
        [0.1429 0.125  0.0968 0.1481]
    """

    def __call__(self, x: Array) -> Array:
        return _shared.lrn(self, x)


BATCH_NORMS = BatchNorm, BatchRenorm


def _is_training(layer: Any, use_running_average: bool | None) -> bool:
    return not nn.merge_param("use_running_average", layer.use_running_average, use_running_average)


def _parameters(layer: Any, x: Array, features: Axis) -> tuple[Array | None, Array | None, Any]:
    """The scale, the bias and the dtype of the output."""
    shape = _shared.feature_shape(features, x)
    scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype) if layer.use_scale else None
    bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype) if getattr(layer, "use_bias", False) else None
    if not layer.force_float32_reductions:
        scale, bias = (None if p is None else jnp.asarray(p, layer.param_dtype) for p in (scale, bias))
    return scale, bias, canonicalize_dtype(x, scale, bias, dtype=layer.dtype)


def _normalize(layer: Any, x: Array, mask: Array | None, reduced: Axis, features: Axis, **options: Any) -> Array:
    x = jnp.asarray(x)
    scale, bias, dtype = _parameters(layer, x, features)
    options |= _shared.flax_options(layer)
    return _shared.own_statistics(x, scale, bias, mask, dtype=dtype, reduced=reduced, features=features, **options)


def _batch_norm(layer: Any, x: Array, training: bool, mask: Array | None, **limits: Any) -> Array:
    x = jnp.asarray(x)
    shape = _shared.feature_shape(layer.axis, x)
    state_dtype = jnp.float32 if layer.force_float32_reductions else layer.param_dtype
    mean = layer.variable("batch_stats", "mean", jnp.zeros, shape, state_dtype)
    var = layer.variable("batch_stats", "var", jnp.ones, shape, state_dtype)
    scale, bias, dtype = _parameters(layer, x, layer.axis)

    # `init` runs outside the named axis, and may be given a single example.
    initializing = layer.is_initializing()
    stream = None if getattr(layer, "is_frozen", False) else layer.get_variable("batch_stats", STREAM)
    training &= not (initializing and len(shape) == x.ndim)
    options = {"dtype": dtype, "training": training, "axis_name": None if initializing else layer.axis_name, **limits}
    y, state = _shared.flax_batch_norm(
        layer, x, RunningStats(mean.value, var.value), stream, scale, bias, mask, **options
    )
    if stream is not None:
        layer.put_variable("batch_stats", STREAM, state)
    elif training and not initializing:
        mean.value, var.value = state
    return y
