"""Powers without XLA's general `pow`, which is several times slower on CPU than the rest of LRN."""

import functools
import operator

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import xlogy


def is_cheap(exponent: float | None) -> bool:
    """Whether the power is a product of square roots. `None` stands for a traced exponent."""
    return exponent is not None and (4 * exponent).is_integer() and 0 < exponent <= 8


def inverse_power(base: Array, exponent: Array | float) -> Array:
    """`base ** -exponent`."""
    if not isinstance(exponent, float) or exponent == 0:
        return jnp.exp(xlogy(-exponent, base))  # xlogy makes 0 ** 0 come out as 1.
    if not is_cheap(exponent):
        return jnp.exp(-exponent * jnp.log(base))
    # `rsqrt` would save the division, but does not always vectorise.
    whole, quarters = divmod(int(4 * exponent), 4)
    inverse = 1 / base
    factors = [inverse] * whole
    if quarters & 2:
        factors.append(jnp.sqrt(inverse))
    if quarters & 1:
        factors.append(jnp.sqrt(jnp.sqrt(inverse)))
    return functools.reduce(operator.mul, factors)
