"""TensorFlow.js. `local_response_normalization` also serves for TensorFlow's `tf.nn`."""

from __future__ import annotations

import warnings

from jax import Array

import jaxnorm
from jaxnorm._plumbing.arguments import Input, Scalar, as_numbers
from jaxnorm.compat import tensorflow
from jaxnorm.compat._shared import of_rank


def local_response_normalization(
    x: Input, depth_radius: int = 5, bias: Scalar = 1.0, alpha: Scalar = 1.0, beta: Scalar = 0.5
) -> Array:
    """`tf.localResponseNormalization`: `x * (bias + alpha * sum(x**2))**-beta` along the last axis.

    `x` has rank 3 or 4, and the result has its shape.

    Examples:
        >>> print(tfjs.local_response_normalization([[[1, 2, 3, 4]]], 1, 2, 1, 1))
        [[[0.1429 0.125  0.0968 0.1481]]]
    """
    return jaxnorm.lrn(of_rank(x, "x", 3, 4), depth_radius=depth_radius, bias=bias, alpha=alpha, beta=beta)


def lrn_grad(
    x: Input, y: Input, dy: Input, depth_radius: int = 5, bias: Scalar = 1.0, alpha: Scalar = 1.0, beta: Scalar = 0.5
) -> Array:
    """The `LRNGrad` kernel, by the formula of `jaxnorm.lrn_grad`.

    `x`, `y`, `dy` and the result have one shape, of rank 3 or 4. `y` is recomputed from `x`, so
    only its shape matters.

    Examples:
        >>> x = [[[1, 2, 3]]]
        >>> print(tfjs.lrn_grad(x, tfjs.local_response_normalization(x, 1, 1, 2), [[[2, 3, 4]]], 1, 1, 2))
        [[[ 0.4165 -0.158   0.0261]]]
    """
    x = of_rank(x, "x", 3, 4)
    if (shape := as_numbers(y, "y").shape) != x.shape:
        raise ValueError(f"y must have the shape of x, {x.shape}, got {shape}.")
    return jaxnorm.lrn_grad(x, dy, depth_radius=depth_radius, bias=bias, alpha=alpha, beta=beta)


def batch_norm(
    x: Input,
    mean: Input,
    variance: Input,
    offset: Input | None = None,
    scale: Input | None = None,
    variance_epsilon: Scalar | None = None,
) -> Array:
    """`tf.batchNorm`: `(x - mean) / sqrt(variance + variance_epsilon) * scale + offset`.

    The parameters have one rank, and broadcast to `x` from its last axis. The result has the shape
    of `x`. An epsilon of `None` means 0.001.

    Examples:
        >>> print(tfjs.batch_norm([[2, 4]], [1, 2], [1, 4], [10, 20], [3, 5], 0))
        [[13. 25.]]
    """
    rank = as_numbers(mean, "mean").ndim
    for name, value in {"variance": variance, "offset": offset, "scale": scale}.items():
        if value is not None and len(shape := as_numbers(value, name).shape) != rank:
            raise ValueError(f"{name} must have the rank of mean, {rank}, got shape {shape}.")
    epsilon = 1e-3 if variance_epsilon is None else variance_epsilon
    return tensorflow.batch_normalization(x, mean, variance, offset, scale, epsilon)


def batch_norm2d(
    x: Input,
    mean: Input,
    variance: Input,
    offset: Input | None = None,
    scale: Input | None = None,
    variance_epsilon: Scalar | None = None,
) -> Array:
    """`batch_norm` for `x` of rank 2, with parameters of rank 1 or 2.

    Examples:
        >>> print(tfjs.batch_norm2d([[2, 4]], [1, 2], [1, 4], [10, 20], [3, 5], 0))
        [[13. 25.]]
    """
    return batch_norm(_checked(2, x, mean), mean, variance, offset, scale, variance_epsilon)


def batch_norm3d(
    x: Input,
    mean: Input,
    variance: Input,
    offset: Input | None = None,
    scale: Input | None = None,
    variance_epsilon: Scalar | None = None,
) -> Array:
    """`batch_norm` for `x` of rank 3, with parameters of rank 1 or 3.

    Examples:
        >>> print(tfjs.batch_norm3d([[[2, 4]]], [1, 2], [1, 4], [10, 20], [3, 5], 0))
        [[[13. 25.]]]
    """
    return batch_norm(_checked(3, x, mean), mean, variance, offset, scale, variance_epsilon)


def batch_norm4d(
    x: Input,
    mean: Input,
    variance: Input,
    offset: Input | None = None,
    scale: Input | None = None,
    variance_epsilon: Scalar | None = None,
) -> Array:
    """`batch_norm` for `x` of rank 4, with parameters of rank 1 or 4.

    Examples:
        >>> print(tfjs.batch_norm4d([[[[2, 4]]]], [1, 2], [1, 4], [10, 20], [3, 5], 0))
        [[[[13. 25.]]]]
    """
    return batch_norm(_checked(4, x, mean), mean, variance, offset, scale, variance_epsilon)


def batch_normalization(
    x: Input,
    mean: Input,
    variance: Input,
    variance_epsilon: Scalar | None = 1e-3,
    scale: Input | None = None,
    offset: Input | None = None,
) -> Array:
    """`batch_norm` with the last three arguments reversed, as in TensorFlow.js 1. It warns of that.

    Examples:
        >>> print(tfjs.batch_normalization([2, 4], [1, 2], [1, 4], 0, [3, 5], [10, 20]))
        [13. 25.]
    """
    _warn_of_order("")
    return batch_norm(x, mean, variance, offset, scale, variance_epsilon)


def batch_normalization2d(
    x: Input,
    mean: Input,
    variance: Input,
    variance_epsilon: Scalar | None = 1e-3,
    scale: Input | None = None,
    offset: Input | None = None,
) -> Array:
    """`batch_norm2d` with the last three arguments reversed, as in TensorFlow.js 1. It warns of that.

    Examples:
        >>> print(tfjs.batch_normalization2d([[2, 4]], [1, 2], [1, 4], 0, [3, 5], [10, 20]))
        [[13. 25.]]
    """
    _warn_of_order("2d")
    return batch_norm2d(x, mean, variance, offset, scale, variance_epsilon)


def batch_normalization3d(
    x: Input,
    mean: Input,
    variance: Input,
    variance_epsilon: Scalar | None = 1e-3,
    scale: Input | None = None,
    offset: Input | None = None,
) -> Array:
    """`batch_norm3d` with the last three arguments reversed, as in TensorFlow.js 1. It warns of that.

    Examples:
        >>> print(tfjs.batch_normalization3d([[[2, 4]]], [1, 2], [1, 4], 0, [3, 5], [10, 20]))
        [[[13. 25.]]]
    """
    _warn_of_order("3d")
    return batch_norm3d(x, mean, variance, offset, scale, variance_epsilon)


def batch_normalization4d(
    x: Input,
    mean: Input,
    variance: Input,
    variance_epsilon: Scalar | None = 1e-3,
    scale: Input | None = None,
    offset: Input | None = None,
) -> Array:
    """`batch_norm4d` with the last three arguments reversed, as in TensorFlow.js 1. It warns of that.

    Examples:
        >>> print(tfjs.batch_normalization4d([[[[2, 4]]]], [1, 2], [1, 4], 0, [3, 5], [10, 20]))
        [[[[13. 25.]]]]
    """
    _warn_of_order("4d")
    return batch_norm4d(x, mean, variance, offset, scale, variance_epsilon)


def _checked(rank: int, x: Input, mean: Input) -> Array:
    # batch_norm holds the other parameters to the rank of mean.
    x = of_rank(x, "x", rank)
    of_rank(mean, "mean", 1, rank)
    return x


def _warn_of_order(suffix: str) -> None:
    warnings.warn(
        f"batch_normalization{suffix} takes (variance_epsilon, scale, offset), and TensorFlow.js has removed it. "
        f"Use batch_norm{suffix}, which takes (offset, scale, variance_epsilon).",
        DeprecationWarning,
        stacklevel=3,
    )
