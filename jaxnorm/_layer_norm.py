"""Layer norm, RMS norm and L2 normalization: statistics over the channels."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._operations.mean_square import mean_square
from jaxnorm._operations.standardize import standardize, with_own_statistics
from jaxnorm._plumbing import checks
from jaxnorm._plumbing.arguments import Axis, AxisName, Input, Mask, NonNegative, jitted
from jaxnorm._plumbing.arrays import Padding


@jitted
def layer_norm(
    x: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-5,
    axis: Axis = -1,
    mask: Mask | None = None,
    axis_name: AxisName = None,
) -> Array:
    """Normalize each position by the mean and variance of its channels (Ba, Kiros and Hinton, 2016).

        y = (x - mean) / sqrt(variance + epsilon) * scale + offset

    `scale` and `offset` are each a scalar, or have exactly the shape of the channel axes, or have the
    rank of `x` and broadcast to it. In the last form they may differ for each example.

    Args:
        x: An array of any shape.
        scale: The factor, often called gamma or weight. 1 by default.
        offset: The shift, often called beta or bias. 0 by default.
        epsilon: A scalar, 0 or more.
        axis: The channel axis, or a tuple of them. They count in the order that they have in `x`.
        mask: Booleans with the rank of `x` that broadcast to it. False positions are left out of the
            statistics, come out as 0 and get a gradient of 0, whatever they hold.
        axis_name: A named axis of `shard_map`, `pmap` or `vmap`, or a tuple of them, that the
            channels are spread over. Under plain `jit`, leave it out.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.layer_norm([9000, 9001, 9002, 9003]))
        [-1.3416 -0.4472  0.4472  1.3416]
    """
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    pool = checks.row_pool(x, channels, axis_name)
    parameters = checks.parameters(scale, offset, epsilon, x, channels)
    return with_own_statistics(pool, x, parameters, Padding(checks.mask(mask, x)))


@jitted
def rms_norm(
    x: Input,
    *,
    scale: Input | None = None,
    offset: Input | None = None,
    epsilon: NonNegative = 1e-5,
    axis: Axis = -1,
    mask: Mask | None = None,
    axis_name: AxisName = None,
) -> Array:
    """Divide each position by the root mean square of its channels (Zhang and Sennrich, 2019).

        y = x / sqrt(mean(x**2) + epsilon) * scale + offset

    The arguments are those of `layer_norm`.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.rms_norm([300, 400, -300, 400]))
        [ 0.8485  1.1314 -0.8485  1.1314]
    """
    x = checks.real(x, "x")
    channels = checks.axes(axis, x)
    pool = checks.row_pool(x, channels, axis_name)
    parameters = checks.parameters(scale, offset, epsilon, x, channels)
    return with_own_statistics(pool, x, parameters, Padding(checks.mask(mask, x)), centred=False)


@jitted
def l2_normalize(
    x: Input, *, epsilon: NonNegative = 1e-12, axis: Axis = -1, mask: Mask | None = None, axis_name: AxisName = None
) -> Array:
    """Scale each vector to a length of 1, as for cosine similarity.

        y = x / sqrt(sum(x**2) + epsilon)

    No finite value overflows, and a vector of zeros has a finite gradient. The arguments are those of `layer_norm`.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.l2_normalize([[3, 4], [3e30, -4e30], [0, 0]]))
        [[ 0.6  0.8]
         [ 0.6 -0.8]
         [ 0.   0. ]]
    """
    x = checks.real(x, "x")
    pool, mask = checks.row_pool(x, checks.axes(axis, x), axis_name), checks.mask(mask, x)
    statistics = mean_square(pool, x, mask)
    # This is RMS norm, but with a sum in place of the mean.
    count = jnp.maximum(lax.stop_gradient(statistics.count), 1)
    epsilon, offset = checks.scalar(epsilon, "epsilon", x), checks.scalar(0.0, "offset", x)
    return standardize(pool, x, statistics, epsilon / count, lax.rsqrt(count), offset, Padding(mask))
