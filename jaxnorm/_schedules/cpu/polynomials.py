"""A float32 power from two short polynomials, which a CPU computes much faster than `exp` and `log`."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.polynomial import Chebyshev, Polynomial

_MANTISSA_BITS = 23
# Mantissas run from this to twice this, so they lie close to 1.
_LEAST = math.sqrt(0.5)


def can_take(base: Array, exponent: float) -> bool:
    """Whether every result is a normal number, and the polynomials are right to a rounding."""
    return base.dtype == np.float32 and -0.98 < exponent < 0


def power(base: Array, exponent: float) -> Array:
    """`base**exponent`, or NaN unless `base` is positive and finite.

    With `base = 2**octave * mantissa`, it is `2**whole * 2**fraction * mantissa**exponent`.
    """
    bits = lax.bitcast_convert_type(base, np.int32)
    octave = (bits - _bits(_LEAST)) >> _MANTISSA_BITS
    mantissa = lax.bitcast_convert_type(bits - (octave << _MANTISSA_BITS), np.float32)
    octaves = exponent * octave.astype(np.float32)
    whole = jnp.floor(octaves + 0.5)
    rest = _polynomial(np.exp2, (-0.5, 0.5), 6, octaves - whole)
    rest *= _polynomial(lambda u: (1 + u) ** exponent, (_LEAST - 1, 2 * _LEAST - 1), 9, mantissa - 1)
    result = lax.bitcast_convert_type(rest, np.int32) + (whole.astype(np.int32) << _MANTISSA_BITS)
    is_valid = (bits >= _bits(np.finfo(np.float32).tiny)) & (bits < _bits(np.inf))
    return lax.bitcast_convert_type(jnp.where(is_valid, result, _bits(np.nan)), np.float32)


def _polynomial(function: Callable, domain: tuple[float, float], degree: int, u: Array) -> Array:
    """`function(u)` within `domain`. Like the function, it is exactly 1 at 0."""
    slope = Chebyshev.interpolate(lambda u: (function(u) - 1) / u, degree - 1, domain)
    return 1 + u * functools.reduce(lambda total, c: total * u + c, slope.convert(kind=Polynomial).coef[::-1].tolist())


def _bits(value: float | np.floating) -> int:
    return int(np.float32(value).view(np.int32))
