"""Local response normalization.

    D[i] = bias + alpha * sum(x[j]**2 for j in the window of i)
    y[i] = x[i] * D[i]**-beta

`x[i]` reaches the loss directly through `y[i]`, and through the `D[j]` of every window that holds it:

    direct[j] = dy[j] * D[j]**-beta
    pull[j]   = direct[j] * x[j] / D[j]
    dx[i]     = direct[i] - 2 * alpha * beta * x[i] * sum(pull[j] for j whose window holds i)
"""

import jax.numpy as jnp
from jax import Array

from jaxnorm._arrays import widen
from jaxnorm._derivatives import with_gradient
from jaxnorm._lowering import for_each_platform
from jaxnorm._tuning.lrn_terms import Terms, direct_and_pulls, sum_of_squares
from jaxnorm._tuning.powers import divide_by_power, headroom
from jaxnorm._tuning.rows import with_merged_rows
from jaxnorm._types import Lrn


@for_each_platform
@with_merged_rows
def backward(static: Lrn, dy: Array, x: Array, bias: Array, alpha: Array, beta: Array) -> tuple[Array, ...]:
    lift = headroom(bias, beta)  # The pulls are multiplied by this, or they would underflow long before dx does.

    def terms(dy: Array, x: Array, squares: Array, alpha: Array = alpha) -> Terms:
        denominator = bias + alpha * squares
        direct = divide_by_power(static, dy, denominator, beta)
        return Terms(denominator, direct, pull=direct * (x * lift) / denominator)

    direct, pulls = direct_and_pulls(static, terms, dy, x, alpha, lift)
    dx = direct - (2 * alpha * beta / lift) * widen(x) * pulls

    squares = sum_of_squares(static, x)
    denominator, direct, pull = terms(widen(dy), widen(x), squares)
    dbias = -beta * (pull / lift).sum()
    dalpha = -beta * (pull * (squares / lift)).sum()
    dbeta = -(direct * widen(x) * jnp.log(denominator)).sum()
    return dx.astype(x.dtype), dbias, dalpha, dbeta


@with_gradient(backward)
@for_each_platform
@with_merged_rows
def forward(static: Lrn, x: Array, bias: Array, alpha: Array, beta: Array) -> Array:
    denominator = bias + alpha * sum_of_squares(static, x)
    return divide_by_power(static, widen(x), denominator, beta).astype(x.dtype)
