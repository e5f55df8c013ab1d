"""Layers for `flax.nnx`."""

from jaxnorm.layers._extras import require

require("flax")

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array

import jaxnorm
from jaxnorm._arguments import as_integers
from jaxnorm._arguments import Axis, Radius
from jaxnorm.layers import _flax


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with its arguments, variables and output dtype, on jaxnorm's functions.

    `use_fast_variance` changes nothing, since the variance is both fast and accurate. A 16-bit
    `dtype` does not round the running statistics.

    Examples:
        >>> layer = nnx.BatchNorm(1, momentum=0.5, rngs=flax.nnx.Rngs(0))
        >>> print(layer(jnp.array([[1.0], [5.0]])).ravel(), layer.var[...])
        [-1.  1.] [2.5]
    """

    def __call__(self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None) -> Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen is None:
            raise ValueError(
                "use_running_average is not set. Pass it to the layer or the call, or use .train() or .eval()."
            )
        running = jaxnorm.RunningStats(self.mean[...], self.var[...])
        scale, bias = (None if parameter is None else parameter[...] for parameter in (self.scale, self.bias))
        if hasattr(self, "promote_dtype"):
            x, _, _, scale, bias = self.promote_dtype((jnp.asarray(x), *running, scale, bias), dtype=self.dtype)
        else:  # Older Flax, where the statistics have no say in the output's dtype.
            x, scale, bias = promote_dtype((jnp.asarray(x), scale, bias), dtype=self.dtype)
        y, running = _flax.batch_norm(
            self, x, running, scale, bias, mask=mask, training=not frozen, axis_name=self.axis_name, dtype=x.dtype
        )
        if not frozen:
            self.mean.value, self.var.value = running
        return y


class LocalResponseNorm(nnx.Module):
    """`jaxnorm.lrn` as a layer, with the same options. It has no variables.

    Examples:
        >>> print(nnx.LocalResponseNorm(depth_radius=1, bias=2, beta=1)(jnp.arange(1, 5)))
        [0.1429 0.125  0.0968 0.1481]
    """

    def __init__(
        self, depth_radius: Radius = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5, axis: Axis = -1
    ) -> None:
        self.depth_radius, self.axis = as_integers(depth_radius, "depth_radius"), as_integers(axis, "axis")
        self.bias, self.alpha, self.beta = bias, alpha, beta

    def __call__(self, x: Array) -> Array:
        return jaxnorm.lrn(
            x, depth_radius=self.depth_radius, bias=self.bias, alpha=self.alpha, beta=self.beta, axis=self.axis
        )
