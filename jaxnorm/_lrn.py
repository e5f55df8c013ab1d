"""Local response normalization and its gradient."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm import _checks, _sharding
from jaxnorm._arguments import jitted
from jaxnorm._checks import widen
from jaxnorm._derivatives import with_gradient
from jaxnorm._tuning import afresh, inverse_power, merge_rows, mirrored, window_sum, window_sum_of_squares
from jaxnorm._types import Axes, Axis, Input, Radius, Window


class _Static(NamedTuple):
    window: Window
    beta: float | None  # None when beta is traced.

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, _, _ in self.window)


def _terms(static: _Static, x: Array, bias: Array, alpha: Array, beta: Array) -> tuple[Array, Array, Array]:
    """The window's sum of squares, the denominator D, and D^-beta."""
    squares = window_sum_of_squares(widen(x), *static)
    denominator = bias + alpha * squares
    return squares, denominator, inverse_power(denominator, beta if static.beta is None else static.beta)


def _backward(static: _Static, dy: Array, x: Array, bias: Array, alpha: Array, beta: Array) -> tuple[Array, ...]:
    # Without the barrier XLA would keep the forward pass's terms in memory until now.
    x = lax.optimization_barrier(x)
    squares, denominator, factor = _terms(static, x, bias, alpha, beta)
    dy_y = widen(dy) * (widen(x) * factor)
    pull = dy_y / denominator

    x, alpha = afresh(x, alpha, *static)
    *_, factor = _terms(static, x, bias, alpha, beta)
    pulls = window_sum(pull, mirrored(static.window), static.beta, x.dtype)
    dx = widen(dy) * factor - 2 * alpha * beta * widen(x) * pulls

    dbias = -beta * pull.sum()
    dalpha = -beta * (pull * squares).sum()
    dbeta = -(dy_y * jnp.log(denominator)).sum()
    return dx.astype(x.dtype), dbias, dalpha, dbeta


@with_gradient(_backward)
def _forward(static: _Static, x: Array, bias: Array, alpha: Array, beta: Array) -> Array:
    *_, factor = _terms(static, x, bias, alpha, beta)
    return (widen(x) * factor).astype(x.dtype)


@jitted()
def lrn(
    x: Input, *, depth_radius: Radius = 5, bias: Input = 1.0, alpha: Input = 1.0, beta: Input = 0.5, axis: Axis = -1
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
        beta: A scalar. A Python number is compiled in, which is fastest for multiples of 1/4.
        axis: The axis that the window slides along, or a tuple of axes for a box window.

    Returns:
        `y`, with the shape and dtype of `x`.

    Examples:
        >>> print(jaxnorm.lrn([1, 2, 3, 4], depth_radius=1, bias=2, beta=1))
        [0.1429 0.125  0.0968 0.1481]
    """
    x = _checks.real(x, "x")
    static, arrays = _prepare(x, depth_radius, bias, alpha, beta, axis)
    restore, arrays = merge_rows(*arrays, untouched=static.axes)
    return _sharding.like(restore(_forward(static, *arrays)), x)


@jitted()
def lrn_grad(
    x: Input,
    dy: Input,
    *,
    depth_radius: Radius = 5,
    bias: Input = 1.0,
    alpha: Input = 1.0,
    beta: Input = 0.5,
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
    upstream = _checks.shaped_like(dy, "dy", x, "x").astype(_checks.wide_dtype(x))
    static, arrays = _prepare(x, depth_radius, bias, alpha, beta, axis)
    restore, (*merged, upstream) = merge_rows(*_sharding.align(*arrays, upstream), untouched=static.axes)
    return _sharding.like(restore(_backward(static, upstream, *merged)[0]), x)


def _prepare(
    x: Array, depth_radius: Radius, bias: Input, alpha: Input, beta: Input, axis: Axis
) -> tuple[_Static, tuple[Array, ...]]:
    window = _checks.window(depth_radius, axis, x)
    scalars = [_checks.scalar(value, name, x) for name, value in {"bias": bias, "alpha": alpha, "beta": beta}.items()]
    static = _Static(window, float(beta) if isinstance(beta, float) else None)
    return static, _sharding.align(_sharding.unshard(x, static.axes), *scalars)
