"""Long sums in the fewest GPU kernels."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, export, lax

from jaxnorm._plumbing.arrays import split
from jaxnorm._plumbing.descriptions import Axes, Pool, Shape
from jaxnorm._schedules.plain import Spelling
from jaxnorm._schedules.tuned import TunedSchedule, runs, together

# XLA's kernel for sums down columns takes blocks of these lengths.
_SHORTEST_BLOCK, LONGEST_BLOCK = 32, 4096
# With fewer sums to make, XLA writes their terms to memory first.
_FEWEST_THREADS = 2**14


class Blocks(NamedTuple):
    """The axes from `start` to `stop` are cut into pieces of `length`. A block is one times the axes to `end`."""

    start: int
    stop: int
    end: int
    length: int


@dataclasses.dataclass(frozen=True)
class GpuSchedule(TunedSchedule):
    partial_sums: int = 2**15  # About how many to make.
    least_block: int = 256
    least_batch: int = 256  # For a block that runs along the batch alone.

    def run(self, spelling: Spelling, over: Any, *operands: Array) -> list[Array]:
        first, *others = super().run(spelling, over, *operands)
        # XLA would pull dx into the convolution that it is added to, and write its factors to memory for that.
        return [lax.optimization_barrier(first) if over and 0 in self.gradients else first, *others]

    def for_backward(self) -> Self:
        # With fewer partial sums XLA writes the gradient of a ReLU to memory before it adds it up.
        return dataclasses.replace(self, partial_sums=3 * 2**15, least_block=128, least_batch=64)

    def sample(self, pool: Pool, x: Array, mask: Array | None) -> tuple[Self, Array, Array | None, Array]:
        # In longer blocks XLA would write the sample's terms to memory first.
        return dataclasses.replace(self, least_block=16, least_batch=4), *super().sample(pool, x, mask)[1:]

    def sums(self, axes: Axes, *terms: Array) -> Sequence[Array]:
        """One kernel sums blocks, and another finishes all the sums. XLA would finish each in a kernel of its own."""
        if not (blocks := self.blocks(axes, terms[0].shape)):
            return super().sums(axes, *terms)
        # Without the barrier XLA makes one sum of the two steps again.
        partial_sums = lax.optimization_barrier([self._block_sums(array, *blocks) for array in terms])
        # XLA may add a long joint reduction in a row, and across devices it gathers one.
        count = math.prod(partial_sums[0].shape[axis] for axis in axes)
        if count > LONGEST_BLOCK // 2 or any(self.shards[axis] > 1 for axis in axes):
            return super().sums(axes, *partial_sums)
        return [jnp.expand_dims(total, axes) for total in together(partial_sums, axes)]

    def blocks(self, axes: Axes, shape: Shape) -> Blocks | None:
        size = math.prod(shape)
        if export.is_symbolic_dim(size) or (size := size // self.devices) < _SHORTEST_BLOCK * _FEWEST_THREADS:
            return None
        run = max(runs(shape, axes), key=lambda run: math.prod(shape[axis] for axis in run))
        start, end = run[0], run[-1] + 1
        if axes[0] == 0 and len(axes) > 2 and math.prod(self.shards) > 1:
            # Blocks of a batch of images run along the batch alone: others could cut across spatial shards.
            batch = shape[0] // self.shards[0]
            return Blocks(0, 1, 1, batch) if self.least_batch <= batch <= size // _FEWEST_THREADS else None
        ideal = min(max(size // self.partial_sums, self.least_block), LONGEST_BLOCK)
        if end == len(shape) or math.prod(shape[start:end]) <= min(2 * ideal, size // _FEWEST_THREADS):
            return Blocks(start, start + 1, end, shape[start]) if len(run) < len(axes) else None
        # Merged axes offer more lengths, but merging moves data if an inner one is sharded.
        while math.prod(self.shards[start + 1 : end]) > 1 and math.prod(shape[start + 1 : end]) > ideal:
            start += 1
        stop = start + 1 if math.prod(self.shards[start + 1 : end]) > 1 else end
        in_shard, inner = math.prod(shape[start:stop]) // self.shards[start], math.prod(shape[stop:end])
        longest = min(size // _FEWEST_THREADS, LONGEST_BLOCK) // inner
        divisors = [n for n in range(1, longest + 1) if in_shard % n == 0 and n * inner >= ideal // 4]
        length = min(
            divisors, key=lambda n: abs(math.log(n * inner / ideal)), default=max(min(ideal // inner, longest), 1)
        )
        return Blocks(start, stop, end, length)

    def _block_sums(self, array: Array, start: int, stop: int, end: int, length: int) -> Array:
        """With the rank of the array. Where the length does not divide a shard, that is padded."""
        outer, inner, parts = array.shape[:start], array.shape[stop:], self.shards[start]
        merged = math.prod(array.shape[start:stop])
        if length < merged and (missing := -(merged // parts) % length):
            array = split(lax.collapse(array, start, stop), start, parts)
            array = jnp.pad(array, [(0, missing * (axis == start + 1)) for axis in range(array.ndim)])
        sums = array.reshape(*outer, -1, length, *inner).sum(range(start + 1, start + 2 + end - stop))
        return jnp.expand_dims(sums, range(start + 1, end))
