"""Fold a batch norm into the linear layer before it."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxnorm._operations.normalize import normalize
from jaxnorm._plumbing import checks
from jaxnorm._plumbing.arguments import Axis, Input, NonNegative, jitted
from jaxnorm._plumbing.arrays import Padding


@jitted
def fold_batch_norm(
    kernel: Input,
    bias: Input | None,
    mean: Input,
    variance: Input,
    *,
    out_axis: Axis,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-3,
) -> tuple[Array, Array]:
    """The kernel and bias of one layer that does the work of a linear layer and its batch norm.

        gain   = scale / sqrt(variance + epsilon)
        kernel = kernel * gain
        bias   = (bias - mean) * gain + offset

    `mean`, `variance`, `scale` and `offset` are scalars, or hold one value for each output channel.

    Args:
        kernel: The weights of a dense or convolutional layer, of any shape.
        bias: That layer's bias, or `None` if it has none. Equinox's `(out, 1, 1)` is taken as it is.
        out_axis: The axis of `kernel` that holds the output channels, or a tuple of them: -1 for
            Flax, 0 for PyTorch's `Linear` and `Conv`, 1 for its `ConvTranspose`. It has no default,
            since a square kernel would hide a wrong one.

    Returns:
        The new kernel, with the shape and dtype of the old one, and the new bias, with the shape of
        the output channels (or Equinox's) and the dtype of the old bias, or else of the kernel.

    Examples:
        >>> kernel, bias = jaxnorm.fold_batch_norm(
        ...     [[1, 2], [3, 4]], None, [1, 2], 3, scale=[20, 200], epsilon=1, out_axis=-1
        ... )
        >>> print(kernel, bias)
        [[ 10. 200.]
         [ 30. 400.]] [ -10. -200.]
    """
    kernel = checks.real(kernel, "kernel")
    channels = checks.axes(out_axis, kernel, "out_axis")
    bias = jnp.zeros((), kernel.dtype) if bias is None else checks.real(bias, "bias")
    shape = checks.channel_shape(kernel, channels)
    is_padded = len(shape) < bias.ndim < kernel.ndim and bias.shape == shape + (1,) * (bias.ndim - len(shape))
    bias, shape = (bias.reshape(shape), bias.shape) if is_padded else (bias, shape)

    def per_channel(value: Input, name: str) -> Array:
        array = checks.parameter(value, name, kernel, channels)
        if any(size != 1 for axis, size in enumerate(array.shape) if axis not in channels):
            raise ValueError(f"{name} has shape {array.shape}, but to be folded it may vary only along out_axis.")
        return jnp.broadcast_to(array, checks.channel_shape(kernel, channels, keepdims=True))

    epsilon, scale, offset = checks.parameters(scale, offset, epsilon, kernel, channels)
    scale, offset = per_channel(scale, "scale"), per_channel(offset, "offset")
    mean, variance = per_channel(mean, "mean"), per_channel(variance, "variance")
    zero = jnp.zeros_like(mean)
    new_kernel = normalize(None, kernel, zero, variance, epsilon, scale, zero, Padding())
    new_bias = normalize(
        None, per_channel(bias, "bias"), mean, variance, epsilon, scale, offset, Padding(), dtype=bias.dtype
    )
    return new_kernel, new_bias.reshape(shape)
