"""The statistics of a whole from those of its parts: the channels of a group, devices, or single values.

With `share` each part's fraction of the count:

    mean     = sum(share * part.mean)
    variance = sum(share * (part.variance + (part.mean - mean)**2))

No term of the variance is negative, and means are subtracted pivot from pivot, so nothing cancels.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxnorm import _sharding
from jaxnorm._arrays import count_along, masked, reciprocal
from jaxnorm._groups import in_groups
from jaxnorm._tuning.sampling import largest_valid
from jaxnorm._types import Axes, IndexGroups, Names, Pool, Statistics


def _merge(parts: Statistics, count: Array, anchor: Array, total: Callable[[Array], Array]) -> Statistics:
    """`total` sums over the parts. `anchor` is one of their pivots, or within a few roundings of their mean."""
    share, has_values = parts.count * reciprocal(count), parts.count > 0
    pivot = masked(anchor + total(share * (jnp.where(has_values, parts.pivot, anchor) - anchor)), count > 0)
    means = masked((parts.pivot - pivot) + parts.mean_minus_pivot, has_values)
    mean = total(parts.count * means) * reciprocal(count)
    variance = total(share * parts.variance + jnp.square((means - mean) * jnp.sqrt(share)))
    return Statistics(pivot, mean, variance, count)


def merge_along(parts: Statistics, axes: Axes) -> Statistics:
    anchor = largest_valid(parts.pivot, parts.count > 0, axes)
    return _merge(parts, count_along(parts.pivot, parts.count, axes), anchor, lambda a: a.sum(axes, keepdims=True))


def merge_pool(statistics: Statistics, pool: Pool) -> Statistics:
    """From each channel's statistics on one device, those of the whole pool."""
    if pool.channel_groups:
        statistics = _merge_away([in_groups(field, pool) for field in statistics], pool.channel_groups[0] + 1)
    mapped, on_mesh = _sharding.split_names(pool.names, pool.index_groups)
    if mapped:
        statistics = _merge_over(statistics, mapped, pool.index_groups)
    if on_mesh:
        statistics = _merge_away(_sharding.gather(statistics, on_mesh, pool.index_groups), 0)
    return statistics


def _merge_away(fields: list[Array], axis: int) -> Statistics:
    return Statistics(*(field.squeeze(axis) for field in merge_along(Statistics(*fields), (axis,))))


def _merge_over(parts: Statistics, names: Names, groups: IndexGroups | None) -> Statistics:
    def total(array: Array) -> Array:
        return _sharding.sum_over([array], names, groups)[0]

    count, largest = total(parts.count), jnp.finfo(parts.pivot.dtype).max
    return _merge(parts, count, total(parts.count * reciprocal(count) * parts.pivot).clip(-largest, largest), total)
