"""Layers for `flax.linen`."""

from jaxnorm.layers._extras import require

require("flax")

import flax.linen as nn
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from jax import Array

import jaxnorm
from jaxnorm import _checks
from jaxnorm._arguments import Axis, Radius
from jaxnorm.layers import _flax


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, with its arguments, variables and output dtype, on jaxnorm's functions.

    `use_fast_variance` changes nothing, since the variance is both fast and accurate. Reductions are
    always in float32 or wider; `force_float32_reductions` sets only the dtype of the statistics.

    Examples:
        >>> layer, x = linen.BatchNorm(use_running_average=False, momentum=0.5), jnp.array([[1.0], [5.0]])
        >>> y, state = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
        >>> print(y.ravel(), state["batch_stats"]["var"])
        [-1.  1.] [2.5]
    """

    @nn.compact
    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        training = not nn.merge_param("use_running_average", self.use_running_average, use_running_average)
        x = jnp.asarray(x)
        shape = _checks.channel_shape(x, _checks.axes(self.axis, x))
        state_dtype = jnp.float32 if self.force_float32_reductions else self.param_dtype
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, state_dtype)
        var = self.variable("batch_stats", "var", jnp.ones, shape, state_dtype)
        scale = self.param("scale", self.scale_init, shape, self.param_dtype) if self.use_scale else None
        bias = self.param("bias", self.bias_init, shape, self.param_dtype) if self.use_bias else None

        # `init` runs outside the named axis, and may be given a single example.
        initializing = self.is_initializing()
        y, running = _flax.batch_norm(
            self,
            x,
            jaxnorm.RunningStats(mean.value, var.value),
            scale,
            bias,
            mask=mask,
            training=training and not (initializing and len(shape) == x.ndim),
            axis_name=None if initializing else self.axis_name,
            dtype=canonicalize_dtype(x, scale, bias, dtype=self.dtype),
        )
        if training and not initializing:
            mean.value, var.value = running
        return y


class LocalResponseNorm(nn.Module):
    """`jaxnorm.lrn` as a layer, with the same options. It has no variables.

    Examples:
        >>> print(linen.LocalResponseNorm(depth_radius=1, bias=2, beta=1).apply({}, jnp.arange(1, 5)))
        [0.1429 0.125  0.0968 0.1481]
    """

    depth_radius: Radius = 5
    bias: float = 1.0
    alpha: float = 1.0
    beta: float = 0.5
    axis: Axis = -1

    def __call__(self, x: Array) -> Array:
        return jaxnorm.lrn(
            x, depth_radius=self.depth_radius, bias=self.bias, alpha=self.alpha, beta=self.beta, axis=self.axis
        )
