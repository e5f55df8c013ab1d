"""Long sums in the fewest GPU kernels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Self

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm._plumbing.descriptions import Axes, Pool
from jaxnorm._schedules.tuned import TunedSchedule, runs, together

# XLA adds up to this many rows in one kernel.
_LONGEST_BLOCK = 4096
# Below this many values, a second kernel costs more than it saves.
_SMALL = 2**19


@dataclasses.dataclass(frozen=True)
class GpuSchedule(TunedSchedule):
    partial_sums: int = 2**15  # About how many to make, so that enough threads run.
    shortest_block: int = 256

    def for_backward(self) -> Self:
        # With fewer partial sums XLA writes the gradient of a ReLU to memory before it adds it up.
        return dataclasses.replace(self, partial_sums=3 * 2**15, shortest_block=128)

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        # In longer blocks XLA would write the sample's terms to memory first.
        return dataclasses.replace(self, shortest_block=16), *super().sample(pool, x, mask)[1:]

    def sums(self, axes: Axes, *terms: Array) -> Sequence[Array]:
        """XLA merges sibling sums into one kernel, but would then finish each long one in a kernel of its own."""
        shape, size = terms[0].shape, terms[0].size
        if export.is_symbolic_dim(size) or size < _SMALL or math.prod(self.shards) > 1:
            return super().sums(axes, *terms)
        run = max(runs(shape, axes), key=lambda run: math.prod(shape[axis] for axis in run))
        outer, length, inner = shape[: run[0]], math.prod(shape[axis] for axis in run), shape[run[-1] + 1 :]
        most = min(max(size // self.partial_sums, self.shortest_block), _LONGEST_BLOCK)
        block = next((n for n in range(most, most // 4, -1) if length % n == 0), length) if inner else length
        if block == math.prod(shape[axis] for axis in axes):
            return super().sums(axes, *terms)
        blocks = [array.reshape(*outer, length // block, block, *inner).sum(run[0] + 1) for array in terms]
        # Without the barrier XLA makes one sum of the two steps again.
        blocks = lax.optimization_barrier([jnp.expand_dims(sums, run[1:]) for sums in blocks])
        if math.prod(blocks[0].shape[axis] for axis in axes) > _LONGEST_BLOCK // 2:
            return super().sums(axes, *blocks)  # Too many for a joint reduction, which XLA may add in a row.
        return [jnp.expand_dims(total, axes) for total in together(blocks, axes)]
