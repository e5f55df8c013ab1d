"""Layers for Equinox. They take one example, with its channels first."""

from jaxnorm.layers._extras import require

require("equinox")

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

import jaxnorm
from jaxnorm._arguments import as_integers
from jaxnorm._arguments import Axis, AxisName, Radius


class BatchNorm(eqx.nn.StatefulLayer):
    """`jaxnorm.batch_norm_step` as a layer, for one example of shape `(input_size, ...)`.

    Map it over the batch with `jax.vmap(..., axis_name=axis_name)`. It trains on the batch's own
    statistics, as `eqx.nn.BatchNorm(mode="batch")` does, and keeps a `RunningStats` in the `State`.
    `eqx.nn.inference_mode` makes it apply those.

    Args:
        input_size: The number of channels.
        axis_name: The named axis, or a tuple of them, that the batch is spread over.
        eps: Added to the variance.
        channelwise_affine: Whether to learn a `weight` and a `bias`.
        momentum: The weight of the old value in the running statistics.
        inference: Whether to apply the running statistics.
        dtype: The dtype of `weight` and `bias`. The running statistics are float32.

    Examples:
        >>> layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(1, "batch", momentum=0.5)
        >>> batched = jax.vmap(layer, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
        >>> y, state = batched(jnp.array([[1.0], [5.0]]), state)
        >>> print(y.ravel(), state.get(layer.running).variance)
        [-1.  1.] [2.5]
    """

    weight: Array | None
    bias: Array | None
    running: eqx.nn.StateIndex
    inference: bool
    axis_name: AxisName = eqx.field(static=True)
    input_size: int = eqx.field(static=True)
    eps: float = eqx.field(static=True)
    momentum: float = eqx.field(static=True)

    def __init__(
        self,
        input_size: int,
        axis_name: AxisName,
        eps: float = 1e-5,
        channelwise_affine: bool = True,
        momentum: float = 0.99,
        inference: bool = False,
        dtype: Any = None,
    ) -> None:
        self.weight = jnp.ones(input_size, dtype) if channelwise_affine else None
        self.bias = jnp.zeros(input_size, dtype) if channelwise_affine else None
        self.running = eqx.nn.StateIndex(jaxnorm.init_running(input_size))
        self.axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        self.input_size, self.eps, self.momentum, self.inference = input_size, eps, momentum, inference

    def __call__(
        self,
        x: Array,
        state: eqx.nn.State,
        *,
        key: Array | None = None,
        inference: bool | None = None,
        mask: Array | None = None,
    ) -> tuple[Array, eqx.nn.State]:
        """Return `y` and the new state. `mask` is as in `jaxnorm.batch_norm_train`; `key` is ignored."""
        training = not (self.inference if inference is None else inference)
        y, running = jaxnorm.batch_norm_step(
            x,
            state.get(self.running),
            training=training,
            decay=self.momentum,
            scale=self.weight,
            offset=self.bias,
            epsilon=self.eps,
            axis=0,
            mask=mask,
            axis_name=self.axis_name,
        )
        return y, state.set(self.running, running) if training else state


class LocalResponseNorm(eqx.Module):
    """`jaxnorm.lrn` as a layer, with the same options, except that the channels are axis 0.

    Examples:
        >>> print(equinox.LocalResponseNorm(depth_radius=1, bias=2, beta=1)(jnp.arange(1, 5)))
        [0.1429 0.125  0.0968 0.1481]
    """

    depth_radius: Radius = eqx.field(default=5, static=True, converter=lambda r: as_integers(r, "depth_radius"))
    bias: float = eqx.field(default=1.0, static=True)
    alpha: float = eqx.field(default=1.0, static=True)
    beta: float = eqx.field(default=0.5, static=True)
    axis: Axis = eqx.field(default=0, static=True, converter=lambda axis: as_integers(axis, "axis"))

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return jaxnorm.lrn(
            x, depth_radius=self.depth_radius, bias=self.bias, alpha=self.alpha, beta=self.beta, axis=self.axis
        )
