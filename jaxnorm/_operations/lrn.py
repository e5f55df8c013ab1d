"""Local response normalization.

    D[i] = bias + alpha * sum(x[j]**2 for j in the window of i)
    y[i] = x[i] * D[i]**-beta

`x[i]` reaches the loss directly through `y[i]`, and through the `D[j]` of every window that holds it:

    direct[j]   = dy[j] * D[j]**-beta
    indirect[j] = direct[j] * x[j] / D[j]
    dx[i]       = direct[i] - 2 * alpha * beta * x[i] * sum(indirect[j] for j whose window holds i)
"""

import jax.numpy as jnp
from jax import Array

from jaxnorm._plumbing.arrays import widen
from jaxnorm._plumbing.descriptions import Window
from jaxnorm._plumbing.primitive import Operation
from jaxnorm._schedules.plain_lrn import LrnSchedule, Terms


def forward(schedule: LrnSchedule, window: Window, x: Array, bias: Array, alpha: Array, beta: Array) -> Array:
    return schedule.divide_by_power(window, widen(x), bias + alpha * schedule.sum_of_squares(window, x), beta)


def backward(
    schedule: LrnSchedule, window: Window, dy: Array, x: Array, bias: Array, alpha: Array, beta: Array
) -> tuple:
    headroom = _headroom(bias, beta)

    def terms(dy: Array, x: Array, squares: Array, alpha: Array = alpha) -> Terms:
        denominator = bias + alpha * squares
        direct = schedule.divide_by_power(window, dy, denominator, beta)
        return Terms(denominator, direct, indirect=direct * (x * headroom) / denominator)

    direct, indirect = schedule.terms_of_dx(window, terms, dy, x, alpha, headroom)
    dx = direct - (2 * alpha * beta / headroom) * widen(x) * indirect

    squares = schedule.sum_of_squares(window, x)
    denominator, direct, indirect = terms(dy, widen(x), squares)
    (dbias,) = schedule.sums_to((bias.shape, -beta * (indirect / headroom)))
    (dalpha,) = schedule.sums_to((alpha.shape, -beta * indirect * (squares / headroom)))
    (dbeta,) = schedule.sums_to((beta.shape, -direct * widen(x) * jnp.log(denominator)))
    return dx, dbias, dalpha, dbeta


def _headroom(bias: Array, beta: Array) -> Array:
    """A power of two to multiply the indirect terms by, where that is safe. They underflow long before `dx` does."""
    bits = jnp.finfo(bias.dtype).maxexp
    is_bounded = (bias >= jnp.exp2(-bits / 4 / (abs(beta) + 1))) & (beta > 0)
    return jnp.where(is_bounded, 2.0 ** (bits // 2), jnp.ones_like(bias))


lrn = Operation("lrn", forward, backward)
