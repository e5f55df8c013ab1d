"""Window sums whose loops a CPU can vectorise."""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax

from jaxnorm._arrays import widen
from jaxnorm._lowering import as_written
from jaxnorm._tuning.powers import is_cheap
from jaxnorm._tuning.taps import add, covers, mirrored, offsets, padded, shifted, size, whole_sum
from jaxnorm._types import Lrn, Window

# Each shifted copy tests for the edge inside its consumer's loop, which stops vectorising beyond this many.
_SHIFTED = 5
# One loop adds up to this many slices. Wider windows first write the sums of short runs.
_UNROLLED = 17
_LONGEST_RUN = 8


def sum_of_squares(static: Lrn, x: Array) -> Array:
    if shifts_squares(static, x):
        return add(jnp.square(shifted(x, static.axes, steps)) for steps in offsets(static.window))
    return _from_padded_copy(static.window, jnp.square(widen(x)))


def shifts_squares(static: Lrn, x: Array) -> bool:
    """Whether the loop that takes the power can also test for edges. Beside a general one, or in 16 bits, it cannot."""
    return _can_shift(static, x) and is_cheap(static.beta) and x.dtype.itemsize > 2


def mirrored_sum(static: Lrn, values: Array) -> Array:
    """The sum over the windows that hold each position."""
    window = mirrored(static.window)
    # Along the last axis, LLVM copes with five shifts beside square roots. With three it is half as fast.
    if not (_can_shift(static, values) or (size(window) == _SHIFTED and is_cheap(static.beta))):
        return as_written(functools.partial(_from_padded_copy, window), values)
    return as_written(lambda values: add(shifted(values, static.axes, steps) for steps in offsets(window)), values)


def _can_shift(static: Lrn, x: Array) -> bool:
    has_rows = all(any(length != 1 for length in x.shape[axis + 1 :]) for axis in static.axes)
    return has_rows and size(static.window) <= _SHIFTED


def _from_padded_copy(window: Window, values: Array) -> Array:
    """Write one padded copy, whose slices XLA fuses into their consumer."""
    if values.size == 0:
        return values
    whole = [span for span in window if covers(values, *span)]
    sliding = [span for span in window if span not in whole]
    for axis, _, _ in whole:
        values = whole_sum(values, axis)
    values = padded(values, *sliding)
    for axis, before, after in sliding:
        values = _sum_of_slices(values, axis, before + after + 1)
    return values


def _sum_of_slices(values: Array, axis: int, count: int, step: int = 1) -> Array:
    """Each position's sum of `count` values that lie `step` apart, wherever all of them exist."""
    length = values.shape[axis] - (count - 1) * step

    def taps(places: range) -> list[Array]:
        return [lax.slice_in_dim(values, place * step, place * step + length, axis=axis) for place in places]

    if count <= _UNROLLED:
        return add(taps(range(count)))
    run = min(math.ceil(count / _UNROLLED) + 1, _LONGEST_RUN)
    runs = lax.optimization_barrier(_sum_of_slices(values, axis, run, step))
    in_runs = lax.slice_in_dim(_sum_of_slices(runs, axis, count // run, step * run), 0, length, axis=axis)
    return add([in_runs, *taps(range(count - count % run, count))])
