"""Names for what callers pass in, and for its checked forms."""

from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

from jax.typing import ArrayLike

Input: TypeAlias = ArrayLike | Sequence[Any]
Axis: TypeAlias = int | Sequence[int]
Radius: TypeAlias = int | Sequence[int] | Sequence[Sequence[int]]
AxisName: TypeAlias = Hashable | Sequence[Hashable]
Groups: TypeAlias = Sequence[Sequence[int]]

Axes: TypeAlias = tuple[int, ...]
# One (axis, before, after) for each axis that a window spans.
Window: TypeAlias = tuple[tuple[int, int, int], ...]
