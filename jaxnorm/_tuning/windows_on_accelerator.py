"""Window sums that a GPU computes inside their consumer's kernel, with no large array written."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax

from jaxnorm import _sharding
from jaxnorm._arrays import masked, widen
from jaxnorm._lowering import as_written
from jaxnorm._tuning.taps import add, covers, offsets, padded, shifted, size, sliding, whole_sum
from jaxnorm._types import Window

# Up to this many values a window is unrolled.
_UNROLLED = 33
# In a wider one, this many neighbours share the sum of what their windows have in common.
_RUN = 8


def sum_of_products(window: Window, a: Array, b: Array, products: Array | None = None) -> Array:
    """The window's sum of `a * b`. Pass `products` to reuse the small sums that were made from it before."""
    axes = tuple(axis for axis, _, _ in window)

    def tap(*steps: int) -> Array:
        # XLA fuses shifted copies of arrays that are in memory, but would write their product out.
        return widen(shifted(a, axes, steps)) * widen(shifted(b, axes, steps))

    if size(window) <= _UNROLLED:
        return add(tap(*steps) for steps in offsets(window))
    products = widen(a) * widen(b) if products is None else products
    (axis, before, after), length = window[0], a.shape[axes[0]]
    if len(window) > 1 or export.is_symbolic_dim(length):
        return as_written(lambda products: sliding(products, window), products)
    if covers(a, *window[0]):
        return whole_sum(products, axis)

    # The windows of a run of neighbours have whole blocks in common. The rest of each is added tap by tap.
    spare = _RUN - 1
    blocks, left_over = divmod(size(window) - spare, _RUN)
    whole, lead = divmod(before - spare, _RUN)
    count = math.ceil((lead + length) / _RUN)
    totals = _sharding.split(padded(products, (axis, lead, count * _RUN - lead - length)), axis, count).sum(axis + 1)
    common = sliding(totals, ((axis, whole, blocks - 1 - whole),))
    place = lax.broadcasted_iota(np.int32, a.shape, axis) % _RUN
    return add(
        [
            lax.slice_in_dim(jnp.repeat(common, _RUN, axis), 0, length, axis=axis),
            *(masked(tap(k - before), place + k < spare) for k in range(spare)),
            *(masked(tap(after - k), k < place + left_over) for k in range(spare + left_over)),
        ]
    )
