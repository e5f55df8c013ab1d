"""What an operation runs over, as hashable data. `vmap` rewrites these, and leaves the operation whole."""

import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, Self, TypeAlias

Axes: TypeAlias = tuple[int, ...]
Shape: TypeAlias = tuple[int, ...]
Names: TypeAlias = tuple[Hashable, ...]


class Pool(NamedTuple):
    """Which values share their statistics."""

    axes: Axes
    names: Names = ()  # Named axes that they also run over.
    channel_groups: tuple[int, int] | None = None  # An axis, and how many groups of adjacent positions it has.
    segments: tuple[int, int] | None = None  # One of its axes, and how many segments the statistics have on it.
    index_groups: tuple[Axes, ...] | None = None  # Which members of the named axes share them, if not all.
    mapped_names: tuple[tuple[Hashable, int], ...] = ()  # With index groups: the axis that `vmap` made of a name.

    def renumbered(self, new: Callable[[int], int]) -> Self:
        return self._replace(
            axes=tuple(dict.fromkeys(map(new, self.axes))),
            channel_groups=self.channel_groups and (new(self.channel_groups[0]), self.channel_groups[1]),
            segments=self.segments and (new(self.segments[0]), self.segments[1]),
            mapped_names=tuple((name, new(axis)) for name, axis in self.mapped_names),
        )

    def mapped(self, name: Hashable) -> Self:
        """The same pool, once the `vmap` of that name has put its axis first."""
        pool = self.renumbered(lambda axis: axis + 1)
        if name not in self.names:
            return pool
        if self.index_groups:
            return pool._replace(mapped_names=((name, 0), *pool.mapped_names))
        return pool._replace(axes=(0, *pool.axes), names=tuple(other for other in self.names if other != name))


class Window(NamedTuple):
    """Which neighbours a value is divided by."""

    spans: tuple[tuple[int, int, int], ...]  # For each of its axes: the axis, and the reach before and after.
    beta: float | None = None  # The exponent, if it is compiled in.

    def mapped(self, name: Hashable) -> Self:
        return self._replace(spans=tuple((axis + 1, before, after) for axis, before, after in self.spans))

    @property
    def axes(self) -> Axes:
        return tuple(axis for axis, _, _ in self.spans)

    @property
    def mirrored(self) -> Self:
        """The positions whose windows hold a position."""
        return self._replace(spans=tuple((axis, after, before) for axis, before, after in self.spans))

    @property
    def size(self) -> int:
        return math.prod(before + after + 1 for _, before, after in self.spans)

    @property
    def offsets(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*(range(-before, after + 1) for _, before, after in self.spans)))
