"""The moments of several batches as one: of two, or of an endless stream."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxnorm._moments import Moments, checked_moments
from jaxnorm._operations.merge import merge
from jaxnorm._plumbing import checks, sharding
from jaxnorm._plumbing.arguments import Axis, jitted, record
from jaxnorm._plumbing.arrays import masked, wide_dtype


@record
class Stream(NamedTuple):
    """The moments of all that a stream has brought. Read them from `moments`.

    Each remainder is what rounding has left out of its field, so that small updates still add up.
    """

    mean: Array
    variance: Array
    count: Array  # type: ignore[assignment]  # It hides tuple.count.
    mean_remainder: Array
    variance_remainder: Array
    count_remainder: Array

    @property
    def moments(self) -> Moments:
        """The mean, biased variance and count so far. All are 0 before the first value."""
        return Moments(self.mean, self.variance, self.count)


@jitted
def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of two batches, as if they were one.

    With `p` and `q` the two batches' shares of the total count (Chan, Golub and LeVeque, 1979):

        mean     = p * a.mean + q * b.mean
        variance = p * a.variance + q * b.variance + p * q * (b.mean - a.mean)**2

    Args:
        a: The moments of one batch. A channel whose count is 0 adds nothing.
        b: The moments of another, with the same shape.

    Returns:
        Moments with that shape.

    Examples:
        >>> a, b = jaxnorm.batch_moments([[0], [2]]), jaxnorm.batch_moments([[10], [12], [14], [16]])
        >>> print(*jaxnorm.merge_moments(a, b))
        [9.] [35.6667] [6.]
    """
    a, b = checked_moments(a, "a"), checked_moments(b, "b")
    checks.shaped_like(b.mean, "b.mean", a.mean, "a.mean")
    return _merge(_as_stream(a, a.count > 0), _as_stream(b, b.count > 0)).moments


def init_stream(shape: Axis, dtype: DTypeLike | None = None) -> Stream:
    """A stream that has seen no value yet.

    Args:
        shape: The number of channels, or the shape of the channel axes.
        dtype: float32 or float64. By default JAX's default float.

    Returns:
        A stream whose fields have that shape. It is a pytree, and fits the carry of `lax.scan`.

    Examples:
        >>> print(*jaxnorm.init_stream(2).moments)
        [0. 0.] [0. 0.] [0. 0.]
    """
    sizes, dtype = checks.new_state(shape, dtype)
    return Stream(*(jnp.zeros(sizes, dtype) for _ in Stream._fields))


@jitted
def update_stream(stream: Stream, moments: Moments) -> Stream:
    """Add a batch to a stream, by the formula of `merge_moments`.

    A stream keeps twice the digits of its dtype, so a billion values that arrive a few at a time
    still move it. A channel with no values or with non-finite moments stays as it was. No gradient
    passes through.

    Args:
        stream: The stream so far, first made by `init_stream`.
        moments: The batch's moments, with the same shape.

    Returns:
        The new stream: in float64 if the old one or the batch is, and otherwise in float32.

    Examples:
        >>> stream = jaxnorm.init_stream(1)
        >>> for batch in [[0], [2]], [[10], [12], [14], [16]]:
        ...     stream = jaxnorm.update_stream(stream, jaxnorm.batch_moments(batch))
        >>> print(*stream.moments)
        [9.] [35.6667] [6.]
    """
    stream, moments = lax.stop_gradient((stream, checked_moments(moments, "moments")))
    old = Stream(
        *(
            checks.shaped_like(field, f"stream.{name}", moments.mean, "the batch's moments")
            for name, field in stream._asdict().items()
        )
    )
    new = _merge(old, _as_stream(moments, moments.count > 0))
    usable = jnp.isfinite(jnp.stack(new)).all(0)
    return Stream(*(jnp.where(usable, now, before.astype(now.dtype)) for now, before in zip(new, old, strict=True)))


def _as_stream(moments: Moments, has_values: Array) -> Stream:
    return Stream(*(masked(field, has_values) for field in moments), *map(jnp.zeros_like, moments))


def _merge(one: Stream, other: Stream) -> Stream:
    dtype = wide_dtype(*one, *other)
    both = Stream(
        *(jnp.stack([a.astype(dtype), sharding.like(b.astype(dtype), a)]) for a, b in zip(one, other, strict=True))
    )
    # Step from the larger of the two, which is exact when the smaller is empty or agrees with it.
    start = Stream(*(jnp.where(both.count[0] >= both.count[1], field[0], field[1]) for field in both))
    gaps = (both.mean - start.mean[None]) + (both.mean_remainder - start.mean_remainder[None])
    mean_step, variance_step = merge(gaps, both.variance - start.variance[None], both.count)
    mean, mean_remainder = _add(start.mean, start.mean_remainder, mean_step)
    variance, variance_remainder = _add(start.variance, start.variance_remainder, variance_step)
    count, count_remainder = _add(start.count, start.count_remainder, both.count.min(0))
    return Stream(mean, variance, count, mean_remainder, variance_remainder, count_remainder)


def _add(value: Array, remainder: Array, step: Array) -> tuple[Array, Array]:
    """The rounded sum of all three, and what the rounding left out (Kahan, 1965)."""
    step += remainder
    total = value + step
    return total, step - (total - value)
