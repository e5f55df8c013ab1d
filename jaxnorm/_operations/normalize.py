"""Normalization with given statistics.

    r = (variance + epsilon)**-0.5
    y = (x - mean) * r * scale + offset

With each sum over the axes along which that argument is broadcast:

    dx        = dy * scale * r
    dmean     = -sum(dy * scale * r)
    dvariance = -sum(dy * scale * (x - mean) * r**3) / 2, and depsilon likewise
    dscale    = sum(dy * (x - mean) * r)
    doffset   = sum(dy)
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._plumbing.arrays import masked, widen
from jaxnorm._plumbing.primitive import Operation
from jaxnorm._schedules.plain import Schedule


def forward(schedule: Schedule, _: None, *arguments: Any) -> Array:
    x, mean, variance, epsilon, scale, offset, padding = arguments
    # Subtract first: folding the mean into the offset would cancel badly when the mean is large.
    centred = widen(x) - mean
    return masked(centred * (scale * lax.rsqrt(variance + epsilon)) + offset, padding.shown(centred))


def backward(schedule: Schedule, _: None, dy: Array, *arguments: Any) -> tuple:
    x, mean, variance, epsilon, scale, offset, padding = arguments
    r, centred = lax.rsqrt(variance + epsilon), widen(x) - mean
    shown = padding.shown(centred)
    dy, centred = masked(dy, shown), masked(centred, shown)

    # First sum along the axes that no parameter varies on. In batch norm that is all the summing.
    common = jnp.broadcast_shapes(mean.shape, r.shape, scale.shape, offset.shape)
    total, moment = schedule.sums_to((common, dy), (common, dy * centred))
    dsquare = -0.5 * (moment * r) * scale * r * r
    terms = [(-total * scale * r, mean), (dsquare, variance), (dsquare, epsilon), (moment * r, scale), (total, offset)]
    return masked(dy * (scale * r), shown), *(schedule.sums_to((of.shape, term))[0] for term, of in terms), None


normalize = Operation("normalize", forward, backward)
