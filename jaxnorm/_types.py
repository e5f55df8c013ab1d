"""The checked forms of arguments. `_arguments` has the forms that callers pass."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import numpy as np
from jax import Array

Axes: TypeAlias = tuple[int, ...]
Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[Hashable, ...]
IndexGroups: TypeAlias = tuple[tuple[int, ...], ...]
# One (axis, before, after) for each axis that a window spans.
Window: TypeAlias = tuple[tuple[int, int, int], ...]


@dataclasses.dataclass(frozen=True)
class Pool:
    """Which values share their statistics, and what else is compiled into a norm that takes its own."""

    axes: Axes
    names: Names = ()  # Mapped axes that they also run over.
    index_groups: IndexGroups | None = None
    channel_groups: tuple[int, int] | None = None  # An axis, and how many groups of adjacent positions it has.
    centred: bool = True  # If not, the mean counts as 0, and the variance is the mean square.
    keep_padding: bool = False  # Whether masked positions are normalized too, or come out as 0.
    dtype: np.dtype | None = None  # Of y, if it is not that of x.
    portable: bool = False  # See `portable_unless_differentiated`.


class Affine(NamedTuple):
    """What is applied after the statistics. `scale` and `offset` have the rank of `x`."""

    scale: Array
    offset: Array
    epsilon: Array


@dataclasses.dataclass(frozen=True)
class Lrn:
    """What is compiled into an LRN."""

    window: Window
    beta: float | None  # None when beta is traced.
    portable: bool = False  # See `portable_unless_differentiated`.
    on_cpu: bool = True  # See `for_each_platform`.

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, _, _ in self.window)


class Statistics(NamedTuple):
    """Arrays of one shape, with the rank of `x`. The mean has two parts, which hold more digits than one float."""

    pivot: Array
    mean_minus_pivot: Array
    variance: Array
    count: Array  # type: ignore[assignment]  # It hides tuple.count.
