"""Local response normalization and its gradient."""

from __future__ import annotations

from jax import Array

from jaxnorm._operations import lrn as operation
from jaxnorm._plumbing import checks, sharding
from jaxnorm._plumbing.arguments import Axis, Exponent, Input, Radius, Scalar, jitted
from jaxnorm._plumbing.arrays import wide_dtype
from jaxnorm._plumbing.descriptions import Window


@jitted
def lrn(
    x: Input,
    *,
    depth_radius: Radius = 5,
    bias: Scalar = 1.0,
    alpha: Scalar = 1.0,
    beta: Exponent = 0.5,
    axis: Axis = -1,
) -> Array:
    """Divide each value by a power of the sum of squares around it.

    With `W(i)` the positions `i - before` to `i + after` along `axis`, cut at both ends:

        D[i] = bias + alpha * sum(x[j]**2 for j in W(i))
        y[i] = x[i] * D[i]**-beta

    This is the normalization of Krizhevsky, Sutskever and Hinton (2012). `alpha` is not divided by
    the window's size; `jaxnorm.compat` has the frameworks that divide it.

    Args:
        x: An array of any shape.
        depth_radius: How far the window reaches each way, or a pair `(before, after)`. With a tuple
            of axes, an integer or one such pair for each axis.
        bias: A scalar. It may be traced, and then has a gradient, as do `alpha` and `beta`.
        alpha: A scalar.
        beta: A scalar. A Python number is compiled in, which is fastest for multiples of 1/4 below 2.
        axis: The axis that the window slides along, or a tuple of axes for a box window.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.lrn([1, 2, 3, 4], depth_radius=1, bias=2, beta=1))
        [0.1429 0.125  0.0968 0.1481]
    """
    x = checks.real(x, "x")
    window, scalars = _checked(x, depth_radius, bias, alpha, beta, axis)
    return operation.lrn(window, x, *scalars)


@jitted
def lrn_grad(
    x: Input,
    dy: Input,
    *,
    depth_radius: Radius = 5,
    bias: Scalar = 1.0,
    alpha: Scalar = 1.0,
    beta: Exponent = 0.5,
    axis: Axis = -1,
) -> Array:
    """The gradient of `lrn` with respect to `x`: the rule that `jax.grad` runs.

        dx[i] = dy[i] * D[i]**-beta
                - 2 * alpha * beta * x[i] * sum(dy[j] * y[j] / D[j] for j with i in W(j))

    The options are those of `lrn`.

    Args:
        x: The input of `lrn`.
        dy: The gradient of the loss with respect to `y`, with the shape of `x`.

    Returns:
        `dx`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.lrn_grad([1, 2, 3], [2, 3, 4], depth_radius=1, alpha=2))
        [ 0.4165 -0.158   0.0261]
    """
    x = checks.real(x, "x")
    dy = checks.shaped_like(dy, "dy", x, "x").astype(wide_dtype(x))
    window, scalars = _checked(x, depth_radius, bias, alpha, beta, axis)
    return sharding.pullback_of(lambda x: operation.lrn(window, x, *scalars, dtype=dy.dtype), dy, x)[0]


def _checked(
    x: Array, radius: Radius, bias: Input, alpha: Input, beta: Input, axis: Axis
) -> tuple[Window, list[Array]]:
    window = checks.window(radius, axis, x)._replace(beta=float(beta) if isinstance(beta, float) else None)
    return window, [
        checks.scalar(value, name, x) for name, value in {"bias": bias, "alpha": alpha, "beta": beta}.items()
    ]
