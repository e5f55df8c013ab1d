"""Local response normalization and its gradient."""

from __future__ import annotations

from jax import Array

from jaxnorm import _checks, _sharding
from jaxnorm._arguments import Axis, Exponent, Input, Radius, Scalar, jitted
from jaxnorm._arrays import wide_dtype
from jaxnorm._derivatives import portable_unless_differentiated, saving_only_arguments
from jaxnorm._rules import lrn as rule
from jaxnorm._types import Lrn

_forward = saving_only_arguments(portable_unless_differentiated(rule.forward))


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
    x = _checks.real(x, "x")
    static, arrays = _prepare(x, depth_radius, bias, alpha, beta, axis)
    return _sharding.like(_forward(static, *arrays), x)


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
    x = _checks.real(x, "x")
    upstream = _checks.shaped_like(dy, "dy", x, "x").astype(wide_dtype(x))
    static, arrays = _prepare(x, depth_radius, bias, alpha, beta, axis)
    *aligned, upstream = _sharding.align(*arrays, upstream)
    return _sharding.like(rule.backward(static, upstream, *aligned)[0], x)


def _prepare(
    x: Array, depth_radius: Radius, bias: Input, alpha: Input, beta: Input, axis: Axis
) -> tuple[Lrn, tuple[Array, ...]]:
    window = _checks.window(depth_radius, axis, x)
    scalars = [_checks.scalar(value, name, x) for name, value in {"bias": bias, "alpha": alpha, "beta": beta}.items()]
    static = Lrn(window, float(beta) if isinstance(beta, float) else None)
    return static, _sharding.align(_sharding.unshard(x, static.axes), *scalars)
