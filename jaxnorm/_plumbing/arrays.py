"""Small operations that formulas and schedules share."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def wide_dtype(*arrays: Array) -> np.dtype:
    """The dtype that arithmetic on the arrays runs in: float32 at least."""
    return np.dtype(np.float64 if any(array.dtype.itemsize == 8 for array in arrays) else np.float32)


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x))


def masked(values: Array, mask: Array | None) -> Array:
    """Zero the padding by selection: a product would let NaN through."""
    return values if mask is None else jnp.where(mask, values, 0)


def nan_if_infinite(divisor: Array) -> Array:
    """An overflowed divisor must show in the result, not turn it into zeros."""
    return jnp.where(jnp.isinf(divisor), jnp.nan, divisor)


def split(array: Array, axis: int, parts: int) -> Array:
    """Reshape `axis` into `(parts, rest)`, or into `(1, 1)` if the array is broadcast along it."""
    sizes = (1, 1) if array.shape[axis] == 1 else (parts, array.shape[axis] // parts)
    return array.reshape(*array.shape[:axis], *sizes, *array.shape[axis + 1 :])


def join(array: Array, axis: int) -> Array:
    """Undo `split`."""
    return jax.lax.collapse(array, axis, axis + 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Padding:
    """Which positions hold values. The others come out as 0, unless they are to be normalized too, as in Flax."""

    mask: Array | None = None
    is_normalized: bool = dataclasses.field(default=False, metadata={"static": True})

    def counted(self, values: Array) -> Array:
        """Of values at the positions that reach the output, those that reach the statistics too."""
        return masked(values, self.mask) if self.is_normalized else values

    def shown(self, centred: Array, has_statistics: Array | bool = True) -> Array | None:
        """The positions that reach the output."""
        if not self.is_normalized or self.mask is None:
            return self.mask
        return self.mask | (jnp.isfinite(centred) & has_statistics)
