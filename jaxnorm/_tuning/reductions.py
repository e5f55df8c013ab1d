"""Long sums that are accurate, and pairs of them that take one pass over memory."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax import Array, export

from jaxnorm._lowering import Target, per_target
from jaxnorm._tuning import sums_on_accelerator, sums_on_cpu
from jaxnorm._tuning.fusion import is_whole
from jaxnorm._types import Axes, Shape


class Blocks(NamedTuple):
    """How a long sum is cut into partial sums."""

    # The most terms in one.
    on_cpu: int = sums_on_cpu.LONGEST_BLOCK
    # About how many to make, so that enough threads run, and the fewest terms in one.
    on_gpu: tuple[int, int] = (2**15, 256)


# With fewer partial sums XLA writes the gradient of a ReLU to memory before it adds it up.
_GRADIENT = Blocks(on_gpu=(3 * 2**15, 128))
# A 16-bit gradient brings the casts of the layers after it into the loop, so fewer terms fit.
_NARROW_GRADIENT = _GRADIENT._replace(on_cpu=8)
# A sample is small, so its partial sums can be short.
SAMPLE = Blocks(on_gpu=(2**15, 16))
_VALUES = Blocks()


def sums_to(dy: Array, *requests: tuple[Array, Shape]) -> Sequence[Array]:
    """Sum each array down to the shape beside it. The arrays have one shape, and are computed from `dy`."""
    if len({shape for _, shape in requests}) > 1:
        return [sums_to(dy, request)[0] for request in requests]
    arrays, (shape, *_) = zip(*requests, strict=True)
    axes = tuple(axis for axis, size in enumerate(shape) if size != arrays[0].shape[axis])
    return sums_over(axes, *arrays, blocks=_NARROW_GRADIENT if dy.dtype.itemsize < 4 else _GRADIENT)


def sums_over(axes: Axes, *arrays: Array, blocks: Blocks = _VALUES, portable: bool = False) -> Sequence[Array]:
    """The sums of arrays of one shape over `axes`, keeping dimensions."""
    if not axes:
        return arrays
    array_type = jax.typeof(arrays[0])

    def plainly(*arrays: Array) -> list[Array]:
        return [array.sum(axes, keepdims=True) for array in arrays]

    def spelling(target: Target, *arrays: Array) -> list[Array]:
        is_fixed = not export.is_symbolic_dim(arrays[0].size)
        # Across devices, blocks could cut across shards, and move data.
        if target.is_cpu and is_whole(target, arrays[0]):
            return sums_on_cpu.in_blocks(arrays, axes, blocks.on_cpu)
        if target.is_cpu and is_fixed:
            return [sums_on_cpu.in_shards(array, axes, target.devices) for array in arrays]
        if is_whole(target, arrays[0]) and is_fixed:
            return sums_on_accelerator.in_two_kernels(arrays, axes, *blocks.on_gpu)
        return plainly(*arrays)

    def spread(_: Target, *sums: Array) -> list[Array]:
        return jax.linear_transpose(plainly, *[array_type] * len(sums))(list(sums))

    return plainly(*arrays) if portable else per_target(spelling, *arrays, transpose=spread)
