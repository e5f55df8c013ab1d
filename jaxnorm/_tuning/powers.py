"""Powers without XLA's general `pow`, which is several times slower than the rest of LRN."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import xlogy

from jaxnorm._arrays import nan_if_infinite
from jaxnorm._tuning import polynomials
from jaxnorm._types import Lrn


def is_cheap(exponent: float | None) -> bool:
    """Whether the power is a product of square roots. `None` stands for a traced exponent."""
    return exponent is not None and (4 * exponent).is_integer() and 0 < exponent < 2


def divide_by_power(static: Lrn, values: Array, base: Array, beta: Array) -> Array:
    """`values * base**-beta`, or NaN where `base` has overflowed.

    It multiplies by one factor at a time, since the whole power can underflow where the result does not.
    """
    if not static.beta or not is_cheap(static.beta):
        root = _root_of_power(static, base, beta)
        return values * root * root
    whole, quarters = divmod(int(4 * static.beta), 4)
    if quarters and static.on_cpu:
        # On CPU rsqrt is slower than a root and a division, and JAX 0.10 writes a quotient with two uses to memory.
        values *= _quarter_powers(jnp.sqrt(base), 4 - quarters) / base
    elif quarters:
        values *= _quarter_powers(lax.rsqrt(nan_if_infinite(base)), quarters)
    return values / nan_if_infinite(base) if whole else values


def _root_of_power(static: Lrn, base: Array, beta: Array) -> Array:
    """`base**(-beta / 2)`."""
    if not static.beta:
        return jnp.exp(xlogy(-beta / 2, nan_if_infinite(base)))  # xlogy makes 0 ** 0 come out as 1.
    if not static.on_cpu:  # A GPU has an instruction for exp2, which a CPU computes from exp.
        return jnp.exp2(-static.beta / 2 / math.log(2) * jnp.log(nan_if_infinite(base)))
    if not static.portable and polynomials.can_take(base, -static.beta / 2):
        return polynomials.power(base, -static.beta / 2)
    return jnp.exp(-static.beta / 2 * jnp.log(nan_if_infinite(base)))


def _quarter_powers(root: Array, quarters: int) -> Array:
    """`root**(quarters / 2)`, for 1 to 3 quarters."""
    return root if quarters == 2 else jnp.sqrt(root) if quarters == 1 else root * jnp.sqrt(root)


def headroom(least_base: Array, exponent: Array) -> Array:
    """A power of two that `base**-(exponent + 1)` can be multiplied by, with room left for a gradient."""
    bits = jnp.finfo(least_base.dtype).maxexp
    is_bounded = (least_base >= jnp.exp2(-bits / 4 / (abs(exponent) + 1))) & (exponent > 0)
    return jnp.where(is_bounded, 2.0 ** (bits // 2), jnp.ones_like(least_base))
