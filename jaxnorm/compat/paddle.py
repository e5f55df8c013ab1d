"""Paddle and Paddle Mobile, which differ from each other on alpha and on even windows."""

from __future__ import annotations

from jax import Array

import jaxnorm
from jaxnorm._plumbing.arguments import Input, Scalar
from jaxnorm.compat._shared import divided, leaning_back, leaning_forward, of_rank, of_rank_at_least, window_size

_CHANNEL_AXIS = {"NCL": 1, "NCHW": 1, "NCDHW": 1, "NLC": -1, "NHWC": -1, "NDHWC": -1}


def mobile_lrn(x: Input, n: int = 5, k: Scalar = 2.0, alpha: Scalar = 1e-4, beta: Scalar = 0.75) -> Array:
    """Paddle Mobile's `lrn`: `x * (k + alpha * sum(x**2))**-beta` over `n` channels.

    `x` has shape `(N, C, H, W)`, and so has the result. An even window reaches further forward.

    Examples:
        >>> print(paddle.mobile_lrn(np.reshape([1, 2, 3, 4], (1, 4, 1, 1)), 2, 1, 1, 1).ravel())
        [0.1667 0.1429 0.1154 0.2353]
    """
    radius = leaning_forward(window_size(n, "n"))
    return jaxnorm.lrn(of_rank(x, "x", 4), depth_radius=radius, bias=k, alpha=alpha, beta=beta, axis=1)


def local_response_norm(
    x: Input, size: int, alpha: Scalar = 1e-4, beta: Scalar = 0.75, k: Scalar = 1.0, data_format: str = "NCHW"
) -> Array:
    """`paddle.nn.functional.local_response_norm`: `x * (k + alpha / size * sum(x**2))**-beta`.

    `x` has rank 3 or more, with its channels second or last as `data_format` says, and the result
    has its shape. An even window reaches further back.

    Examples:
        >>> print(paddle.local_response_norm([[[1, 2, 3, 4]]], 2, 2, 1, data_format="NLC"))
        [[[0.5    0.3333 0.2143 0.1538]]]
    """
    if data_format not in _CHANNEL_AXIS:
        raise ValueError(f"data_format must be one of {', '.join(_CHANNEL_AXIS)}, got {data_format!r}.")
    x, size, axis = of_rank_at_least(x, "x", 3), window_size(size, "size"), _CHANNEL_AXIS[data_format]
    return jaxnorm.lrn(x, depth_radius=leaning_back(size), bias=k, alpha=divided(alpha, size), beta=beta, axis=axis)
