"""TensorFlow's `tf.nn`. Its `local_response_normalization` is the one in `tfjs`."""

from __future__ import annotations

from jax import Array

import jaxnorm
from jaxnorm._plumbing.arguments import Input, Scalar, as_numbers
from jaxnorm.compat._shared import from_the_right


def batch_normalization(
    x: Input, mean: Input, variance: Input, offset: Input | None, scale: Input | None, variance_epsilon: Scalar
) -> Array:
    """`tf.nn.batch_normalization`: `(x - mean) / sqrt(variance + variance_epsilon) * scale + offset`.

    Each parameter broadcasts to `x` from its last axis, whatever its rank. The result has the shape of `x`.

    Examples:
        >>> print(tensorflow.batch_normalization([[2, 4]], [1, 2], 4, None, [[2, 10]], 0))
        [[ 1. 10.]]
    """
    x = as_numbers(x, "x")
    return jaxnorm.batch_norm(
        x,
        from_the_right(mean, "mean", x),
        from_the_right(variance, "variance", x),
        scale=from_the_right(scale, "scale", x),
        offset=from_the_right(offset, "offset", x),
        epsilon=variance_epsilon,
        axis=-1 if x.ndim else (),
    )
