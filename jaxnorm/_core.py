"""The one way in for every norm that takes its own statistics: the rules, with the tuning around them."""

from collections.abc import Callable

from jax import Array

from jaxnorm._derivatives import portable_unless_differentiated
from jaxnorm._rules.standardize import standardize
from jaxnorm._rules.statistics import measure
from jaxnorm._tuning.fusion import fits_one_kernel, in_long_rows, in_memory, recomputed_on_accelerator
from jaxnorm._types import Affine, Pool, Statistics


def with_statistics(
    pool: Pool,
    x: Array,
    affine: Affine,
    mask: Array | None,
    corrected: Callable[[Statistics, Affine], Affine] | None = None,
) -> tuple[Array, Statistics]:
    """`y` and the statistics. `corrected` may change the scale and offset in the light of those."""
    x = in_memory(x, pool.axes)
    known = measure(pool, x, mask)
    y, statistics = standardize(pool, x, known, corrected(known, affine) if corrected else affine, mask)
    return in_long_rows(y, pool.axes), statistics


def per_example(pool: Pool, x: Array, affine: Affine, mask: Array | None) -> Array:
    """`y`, for the norms that are the same in training and at inference."""
    return _per_example(pool, x, *affine, mask)


@portable_unless_differentiated
def _per_example(pool: Pool, x: Array, scale: Array, offset: Array, epsilon: Array, mask: Array | None = None) -> Array:
    affine = Affine(scale, offset, epsilon)
    if pool.portable:
        return standardize(pool, x, measure(pool, x, mask), affine, mask)[0]
    y, _ = with_statistics(pool, x, affine, mask)
    if not fits_one_kernel(pool, x):
        return y
    return recomputed_on_accelerator(
        y, lambda *arrays: _per_example(pool, *arrays), x, *affine, *([] if mask is None else [mask])
    )
