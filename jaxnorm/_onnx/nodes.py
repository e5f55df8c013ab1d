"""Single ONNX nodes inside a traced JAX function."""

from typing import Any

import numpy as np
from jax import Array, export
from jax.core import ShapedArray
from jax.extend.core import Primitive

from jaxnorm._plumbing.descriptions import Axes, Shape

node_primitive = Primitive("jaxnorm_onnx_node")
node_primitive.def_abstract_eval(lambda first, *_, shape, **__: ShapedArray(shape, first.dtype))


def node(
    operator: str, first: Any, *others: Any, shape: Shape | None = None, integers: Any = None, **attributes: Any
) -> Array:
    """The result has the dtype of `first`, and by default its shape. `integers` is a last, constant input."""
    return node_primitive.bind(
        first,
        *others,
        operator=operator,
        shape=first.shape if shape is None else tuple(shape),
        integers=None if integers is None else tuple(integers),
        attributes=tuple(attributes.items()),
    )


def reduced(operator: str, x: Array, axes: Axes) -> Array:
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return node(operator, x, shape=shape, integers=axes) if axes else x


def reshaped(x: Any, shape: Shape) -> Any:
    """One node, where jax2onnx would compute a symbolic shape with several. A constant needs none."""
    kept = [export.is_symbolic_dim(size) and x.shape[axis : axis + 1] == (size,) for axis, size in enumerate(shape)]
    sizes = [
        0 if same else -1 if export.is_symbolic_dim(size) else size for size, same in zip(shape, kept, strict=True)
    ]
    if isinstance(x, np.ndarray) or x.shape == shape or sizes.count(-1) > 1 or 0 in shape:
        return x.reshape(shape)
    return node("Reshape", x, shape=shape, integers=sizes)


def affine(z: Array, scale: Any, offset: Any) -> Array:
    z = z if is_all(scale, 1) else z * scale
    return z if is_all(offset, 0) else z + offset


def is_all(array: Any, value: float) -> bool:
    return isinstance(array, np.ndarray) and bool((array == value).all())
