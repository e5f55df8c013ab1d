"""The plugin for jaxnorm's primitive. It traces a function for each call, which jax2onnx then inlines."""

from typing import Any

import jax
import numpy as np
import onnx_ir
from jax import Array
from jax2onnx.plugins.jax.core.jit import JitPlugin
from jax2onnx.plugins.plugin_system import PrimitiveLeafPlugin, register_primitive

from jaxnorm._onnx import elementary, native
from jaxnorm._onnx.nodes import node_primitive
from jaxnorm._operations.lrn import lrn
from jaxnorm._operations.moments import Statistics
from jaxnorm._operations.normalize import normalize
from jaxnorm._operations.standardize import standardize
from jaxnorm._plumbing.primitive import Call, primitive
from jaxnorm._schedules.choice import schedule_for

# These pass their first input's values on. Expand may repeat them, which the caller checks.
_REARRANGING = ("Cast", "Expand", "Identity", "Reshape", "Squeeze", "Unsqueeze")


@register_primitive(jaxpr_primitive=primitive.name)
class OperationPlugin(JitPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        call, types = eqn.params["call"], [operand.aval for operand in eqn.invars]
        if names := getattr(call.over, "names", ()):
            raise ValueError(
                f"ONNX has no named axes, so a norm with axis_name={names} cannot be exported. Leave it out."
            )
        constants = [_constant(ctx.require_value_for_var(operand), operand.aval) for operand in eqn.invars]

        def function(x: Array, *others: Array) -> list[Array]:
            known = (
                other if constant is None else constant for other, constant in zip(others, constants[1:], strict=True)
            )
            y = _short_graph(call, ctx.opset, ctx.normalization_mode == "prefer_native", x, *known)
            if y is not None:
                return [y.astype(call.dtype)]
            plain = schedule_for(call, types[0], platform=None)
            return call.spelled(
                elementary.OnnxLrnSchedule(**vars(plain)) if call.operation is lrn else plain, x, *others
            )

        super().lower(ctx, eqn.replace(params={"jaxpr": jax.make_jaxpr(function)(*types)}))


def _short_graph(call: Call, opset: int, prefers_native: bool, *operands: Any) -> Array | None:
    """`y` in few nodes, or None if the call needs the plain schedule."""
    if call.derivatives or call.operation.statistics:
        return None
    x, *others, _ = call.structure.unflatten(operands)
    in_own_dtype = x if x.dtype == call.dtype == np.float16 else x.astype(np.promote_types(others[-2].dtype, "float32"))
    if call.operation is lrn:
        return native.lrn(call.over, in_own_dtype, *others) if prefers_native else None
    *others, padding = others
    if padding.mask is not None:
        return None
    if call.operation is normalize:
        return native.normalize(x, *others)
    assert call.operation is standardize
    arguments = isinstance(others[0], Statistics), *others[1:]
    y = native.standardize(opset, call.over, in_own_dtype, *arguments) if prefers_native else None
    return elementary.standardize(call.over, x, *arguments) if y is None else y


def _constant(value: Any, array_type: Any) -> np.ndarray | None:
    """The array that an ONNX value holds, if it is a constant that was only reshaped or cast."""
    if value.const_value is not None:
        array = value.const_value.numpy()
    elif value.producer() is not None and value.producer().op_type in _REARRANGING:
        array = _constant(value.producer().inputs[0], None)
    else:
        return None
    if array is not None and value.dtype is not None:
        array = array.astype(value.dtype.numpy())
    if array is None or array_type is None:
        return array
    return array.reshape(array_type.shape).astype(array_type.dtype) if array.size == array_type.size else None


@register_primitive(jaxpr_primitive=node_primitive.name)
class NodePlugin(PrimitiveLeafPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        operator, integers, attributes = (eqn.params[key] for key in ("operator", "integers", "attributes"))
        inputs, attributes = [ctx.require_value_for_var(operand) for operand in eqn.invars], dict(attributes)
        if operator.startswith("Reduce") and ctx.opset < 18:
            attributes["axes"] = integers
        elif integers is not None:
            inputs.append(ctx.bind_const_for_var(object(), np.array(integers, np.int64)))
        result = getattr(ctx.builder, operator)(*inputs, **attributes, _outputs=[ctx.fresh_name(operator)])
        result.type = inputs[0].type
        result.shape = onnx_ir.Shape([size if isinstance(size, int) else str(size) for size in eqn.params["shape"]])
        ctx.bind_value_for_var(eqn.outvars[0], result)
