"""libnd4j, the kernels of Deeplearning4j."""

from __future__ import annotations

from jax import Array

import jaxnorm
from jaxnorm._plumbing.arguments import Input, Scalar
from jaxnorm.compat._shared import of_rank


def lrn(x: Input, bias: Scalar, alpha: Scalar, beta: Scalar, depth: int) -> Array:
    """`x * (bias + alpha * sum(x**2))**-beta` along the last axis. `depth` is a radius.

    `x` has rank 4, and the result has its shape. `local_response_normalization` is a synonym.

    Examples:
        >>> print(libnd4j.lrn([[[[1, 2, 3, 4]]]], 2, 1, 1, 1))
        [[[[0.1429 0.125  0.0968 0.1481]]]]
    """
    return jaxnorm.lrn(of_rank(x, "x", 4), depth_radius=depth, bias=bias, alpha=alpha, beta=beta)


local_response_normalization = lrn


def lrn_bp(x: Input, grad: Input, bias: Scalar, alpha: Scalar, beta: Scalar, depth: int) -> Array:
    """The gradient of `lrn`, by the formula of `jaxnorm.lrn_grad`.

    `x`, `grad` and the result have one shape, of rank 4. This is the true gradient. libnd4j's own
    equals it only where `grad` is constant along the channels.

    Examples:
        >>> print(libnd4j.lrn_bp([[[[1, 2, 3]]]], [[[[2, 3, 4]]]], 1, 2, 0.5, 1))
        [[[[ 0.4165 -0.158   0.0261]]]]
    """
    return jaxnorm.lrn_grad(of_rank(x, "x", 4), grad, depth_radius=depth, bias=bias, alpha=alpha, beta=beta)
