"""The mean and variance of a batch in one pass, without cancellation, and their gradient.

E[x^2] - E[x]^2 loses its digits when the mean is far from 0. Around a pivot near the mean it does
not, and the mean of a small sample is such a pivot.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorm import _sharding
from jaxnorm._batch_norm import masked
from jaxnorm._checks import widen
from jaxnorm._derivatives import saved, with_gradient
from jaxnorm._tuning import once_per_channel, sum_one, sum_pair
from jaxnorm._types import Axes, AxisName, Groups

# The mean of 1 value in 32, however they are picked, lies within sqrt(32) deviations of the mean of all.
_SAMPLE_RATE = 32
# Multiplied by this, which rounds nothing, the largest floats can be added.
_HEADROOM = 2.0**-30


@dataclasses.dataclass(frozen=True)
class Spread:
    """A batch around its pivot. The mean is `pivot + shift`, which holds more digits than one float."""

    shifted: Array  # x - pivot, in float32 at least.
    pivot: Array
    shift: Array
    variance: Array
    count: Array


def _backward(
    reduced: Axes, cotangents: tuple[Array, Array], shifted: Array, weight: Array, mask: Array | None
) -> tuple[Array | None, ...]:
    dfirst, dsecond = cotangents
    constant, slope = once_per_channel(weight * dfirst, 2 * weight * dsecond)
    return masked(constant + slope * masked(shifted, mask), mask), None, None


@with_gradient(_backward)
def _forward(reduced: Axes, shifted: Array, weight: Array, mask: Array | None) -> tuple[Array, Array]:
    """This device's weighted sums of the values and of their squares. The weight is a constant."""
    shifted = masked(shifted, mask)
    # Weighted before they are squared or added, the terms overflow only if the result does.
    return sum_pair(shifted * weight, shifted * weight * shifted, reduced)


def spread_of(x: Array, channels: Axes, mask: Array | None, axis_name: AxisName, groups: Groups | None) -> Spread:
    """Statistics of checked arguments, with the rank of `x`. Call it under `saving_sums`."""
    reduced = tuple(axis for axis in range(x.ndim) if axis not in channels)
    if not reduced and axis_name is None:
        raise ValueError(
            f"x has shape {x.shape} and only channel axes, so there is no batch to take statistics over. "
            "Under jax.vmap, name the mapped axis and pass it as axis_name. For one channel, pass axis=()."
        )

    # Collectives stay outside the rule, where JAX differentiates them correctly under every kind of map.
    def over_devices(sums: Sequence[Array]) -> list[Array]:
        return saved(_sharding.sum_over_devices(sums, axis_name, groups))

    x, mask = _sharding.align(x, mask)
    sample_sum, sample_count, count = over_devices(_sample(lax.stop_gradient(x), reduced, mask))
    # A known divisor would become a product, which a fused multiply-add rounds differently in each use.
    pivot = sample_sum / lax.optimization_barrier(jnp.maximum(sample_count, 1) * _HEADROOM)
    shifted = widen(x) - pivot

    # Near the largest floats even the pivot's rounding error has no square, so sum in larger units there.
    unit = jnp.maximum(jnp.abs(pivot) * _HEADROOM, 1)
    weight = 1 / (jnp.maximum(count, 1) * unit)
    first, second = over_devices(_forward(reduced, *_sharding.align(shifted, weight, mask)))
    shift = first * unit
    variance = second - first * shift

    # With the pivot as near as it is, only a constant channel cancels this far. What is left is rounding.
    is_constant = (variance <= second * 2**-12) & jnp.isfinite(second)
    variance = _snap(variance, jnp.where(is_constant, 0, variance)) * unit
    shift = _snap(shift, jnp.where(is_constant, (pivot + shift) - pivot, shift))
    shift, variance = saved(once_per_channel(shift, jnp.where(second == jnp.inf, jnp.inf, variance)))
    return Spread(shifted, pivot, shift, variance, count)


@jax.custom_jvp
def _snap(value: Array, exact: Array) -> Array:
    """`exact`, with the derivatives of `value`."""
    return exact


_snap.defjvp(lambda primals, tangents: (_snap(*primals), tangents[0]))


def _sample(x: Array, reduced: Axes, mask: Array | None) -> list[Array]:
    """The scaled sum and the count of some valid values, and the count of all."""
    # Cut only along axes that the mask does not vary on, so that the same share of the valid values stays.
    uniform = [axis for axis in reduced if mask is None or mask.shape[axis] == 1]
    sample, rate = x, float(_SAMPLE_RATE)
    for axis in _sharding.whole_axes(x):
        if axis in uniform and x.shape[axis] > 0:
            kept = math.ceil(x.shape[axis] / rate)
            sample = lax.slice_in_dim(sample, 0, kept, axis=axis)
            rate = rate * kept / x.shape[axis]

    values = masked(widen(sample), mask) * _HEADROOM

    def positions(array: Array) -> Array:
        return jnp.asarray(math.prod(array.shape[axis] for axis in uniform), values.dtype)

    if mask is None:
        total = sum_one(values, reduced)
        return [total, jnp.full_like(total, positions(sample)), jnp.full_like(total, positions(x))]
    total, sample_count = sum_pair(values, masked(jnp.ones_like(values), mask), reduced)
    return [total, sample_count, jnp.round(sample_count / jnp.maximum(positions(sample), 1)) * positions(x)]
