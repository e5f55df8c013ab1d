"""Layer and RMS norm on rows that a GPU holds in its registers, where a further pass over a row is free."""

import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm._plumbing.arrays import split, widen
from jaxnorm._plumbing.descriptions import Axes, Pool, Shape
from jaxnorm._schedules.gpu.sums import LONGEST_BLOCK, Blocks, GpuSchedule
from jaxnorm._schedules.plain import Schedule, Spelling

# The longest row that XLA is known to normalize in one kernel.
_LONGEST_ROW = 16384


def holds_rows(over: Any, x_type: Any) -> bool:
    if over != Pool(axes=(x_type.ndim - 1,)) or x_type.sharding.spec[-1] is not None:
        return False
    return not export.is_symbolic_dim(x_type.shape[-1]) and 0 < x_type.shape[-1] <= _LONGEST_ROW


class GpuRowSchedule(GpuSchedule):
    """`y` is one kernel. So is `dx`, unless parameters need sums down the columns too."""

    def run(self, spelling: Spelling, over: Any, *operands: Array) -> list[Array]:
        x, *others = operands
        # With no parameters, a gain of the caller's usually follows, as in adaptive layer norm. Its gradient needs y,
        # which XLA recomputes cheaply from kept statistics, but would have to store if it came from one kernel.
        keeps_statistics = self.is_differentiated and all(other.shape[-1] == 1 for other in others)
        results = spelling(GpuSchedule(**vars(self)) if keeps_statistics else self, over, *operands)
        if self.gradients != (0,) and (self.gradients or keeps_statistics):
            return results
        # This changes no value. XLA grows a kernel of whole rows only around a row that meets its own reduction.
        # Taken shard by shard it needs no collective if rows are sharded, but XLA can tile only powers of two so.
        y = split(results[0], x.ndim - 1, self.shards[-1] if x.shape[-1].bit_count() == 1 else 1)
        return [jnp.where(widen(y) > widen(y).max(-1, keepdims=True), 0, y).reshape(x.shape)]

    def kept_or_found(self, kept: Any, statistics_of: Callable, pool: Pool, x: Array, mask: Array | None) -> Any:
        # None may leave the forward's kernel, so XLA must not share them. A sampled pivot differs anyway. A barrier on
        # x itself would have x written out, where it is a sum such as a product plus its bias.
        if self.gradients == (0,) or (self.gradients and "pivot" not in kept._fields):
            x *= lax.optimization_barrier(jnp.ones((), x.dtype))
        return statistics_of(self, pool, x, mask)

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        return (Schedule if self.gradients in ((), (0,)) else GpuSchedule).sample(self, pool, x, mask)

    def blocks(self, axes: Axes, shape: Shape) -> Blocks | None:
        """Where they fit, the blocks that XLA would pick: the gradient of an earlier bias then shares a kernel."""
        rows = math.prod(shape[:-1])
        if axes == tuple(range(len(shape) - 1)) and not export.is_symbolic_dim(rows) and math.prod(shape) > 0:
            rows //= self.devices
            if rows > LONGEST_BLOCK and rows % 2 ** (math.isqrt(rows).bit_length() - 1) == 0:
                return None
        return super().blocks(axes, shape)
