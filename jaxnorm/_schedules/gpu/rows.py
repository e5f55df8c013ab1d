"""Layer and RMS norm on rows that a GPU holds in its registers, where a further pass over a row is free."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm._plumbing.arrays import widen
from jaxnorm._plumbing.descriptions import Pool, Shape
from jaxnorm._schedules.gpu.sums import GpuSchedule
from jaxnorm._schedules.plain import Schedule, Spelling

# The longest row that XLA is known to normalize in one kernel.
_LONGEST_ROW = 16384


def holds_rows(over: Any, shape: Shape) -> bool:
    is_last_axis = isinstance(over, Pool) and over == Pool(axes=(len(shape) - 1,))
    return is_last_axis and not export.is_symbolic_dim(shape[-1]) and 0 < shape[-1] <= _LONGEST_ROW


class GpuRowSchedule(GpuSchedule):
    @property
    def is_one_kernel(self) -> bool:
        """`y` can be one, and so can `dx`, unless parameters need sums down the columns too."""
        return self.gradients in ((), (0,))

    def run(self, spelling: Spelling, over: Any, *operands: Array) -> list[Array]:
        x, *others = operands
        # XLA would share the forward's statistics with the backward, and none may leave the forward's kernel.
        results = spelling(self, over, lax.optimization_barrier(x) if self.gradients else x, *others)
        if not self.is_one_kernel or results[0].shape != x.shape:
            return results
        # This changes no value. XLA grows a kernel of whole rows only around a row that meets its own reduction.
        return [jnp.where(widen(y) > widen(y).max(-1, keepdims=True), 0, y) for y in results]

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        return Schedule.sample(self, pool, x, mask) if self.is_one_kernel else super().sample(pool, x, mask)

    def kept_or_redone(self, statistics: Any, operation: Any, pool: Pool, x: Array, mask: Array | None) -> Any:
        return operation.forward(self, pool, x, mask)
