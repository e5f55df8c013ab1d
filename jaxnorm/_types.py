"""The checked forms of arguments. `_arguments` has the forms that callers pass."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

from jax import Array

Axes: TypeAlias = tuple[int, ...]
Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[Hashable, ...]
IndexGroups: TypeAlias = tuple[tuple[int, ...], ...]
# One (axis, before, after) for each axis that a window spans.
Window: TypeAlias = tuple[tuple[int, int, int], ...]


@dataclasses.dataclass(frozen=True)
class Pool:
    """Which values share their statistics."""

    axes: Axes
    names: Names = ()  # Mapped axes that they also run over.
    index_groups: IndexGroups | None = None
    centred: bool = True  # If not, the mean counts as 0, and the variance is the mean square.
    keep_padding: bool = False  # Whether masked positions are normalized too, or come out as 0.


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
