"""The one primitive. It keeps an operation whole through JAX's transformations, and spells it out when lowered.

Every operand and result has the rank of `x`, which comes first. So `vmap` only adds an axis to the description, and a
derivative is another call of the same primitive.
"""

import dataclasses
import functools
import importlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxnorm._plumbing import sharding
from jaxnorm._plumbing.arrays import wide_dtype
from jaxnorm._plumbing.derivatives import Derivative, Flat, with_backward
from jaxnorm._schedules.choice import schedule_for
from jaxnorm._schedules.plain import Schedule
from jaxnorm._schedules.segments import SegmentSchedule


@dataclasses.dataclass(frozen=True)
class Operation:
    """A formula and its hand-derived gradient. Call it with what it runs over, and its arguments."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[..., tuple[Array | None, ...]]
    statistics: Any = None  # The named tuple that it returns, which `backward` then gets too. Otherwise it returns y.
    held: int | None = None  # An argument whose part of the gradient `backward` counts in dx.

    def __repr__(self) -> str:
        return self.name

    def __call__(
        self, over: Any, x: Array, *others: Any, dtype: np.dtype | None = None, segment_ids: Array | None = None
    ) -> Any:
        # jax2onnx has no entry points, and looks for its plugins only after it has traced.
        if "jax2onnx.plugins.plugin_system" in sys.modules:
            importlib.import_module("jaxnorm._onnx.plugin")
        operands, structure = jax.tree.flatten((x, *others, segment_ids))
        dtype = dtype or (wide_dtype(x) if self.statistics else x.dtype)
        results = primitive.bind(*operands, call=Call(self, over, dtype, structure))
        return self.statistics(*results) if self.statistics else results[0]


@dataclasses.dataclass(frozen=True)
class Call:
    """All that is compiled into one use of an operation."""

    operation: Operation
    over: Any  # A Pool, a Window, or None if each value stands alone.
    dtype: np.dtype
    structure: Any = dataclasses.field(repr=False)
    derivatives: tuple[Derivative, ...] = ()
    is_differentiated: bool = False

    def spelled(self, schedule: Schedule, *operands: Array) -> list[Array]:
        def differentiated(schedule: Schedule, over: Any, *operands: Array) -> list[Array]:
            function: Flat = functools.partial(self._formula, schedule, over)
            for derivative in self.derivatives:
                function = derivative.of(function)
            return function(*operands)

        return schedule.run(differentiated, self.over, *operands)

    def _formula(self, schedule: Schedule, over: Any, *leaves: Array) -> list[Array]:
        *arguments, segment_ids = self.structure.unflatten(sharding.varying_together(leaves, _names(over)))
        if isinstance(schedule, SegmentSchedule):
            schedule = dataclasses.replace(schedule, ids=segment_ids)
        formula = with_backward(
            functools.partial(self.operation.forward, schedule, over),
            functools.partial(self.operation.backward, schedule.for_backward(), over),
            keeps_result=bool(self.operation.statistics),
        )
        return [result.astype(self.dtype) for result in jax.tree.leaves(formula(*arguments))]

    def bind(self, derivatives: Sequence[Derivative], *operands: Array) -> list[Array]:
        return primitive.bind(*operands, call=dataclasses.replace(self, derivatives=tuple(derivatives)))


def _names(over: Any) -> tuple:
    return getattr(over, "names", ())


def _types(*types: Any, call: Call) -> list[Any]:
    """A gradient has the type of its argument, and a tangent that of its result."""

    def outline(*leaves: Array) -> list[Array]:
        result = sharding.varying_together(leaves, _names(call.over))[0].astype(call.dtype)
        if not call.operation.statistics:
            return [result]
        for axis, size in [
            *((axis, 1) for axis in call.over.axes),
            *filter(None, [call.over.channel_groups, call.over.segments]),
        ]:
            result = lax.broadcast(lax.reduce_sum(result, [axis]), [size])
            result = lax.transpose(result, [*range(1, axis + 1), 0, *range(axis + 1, result.ndim)])
        result = result if call.over.index_groups else lax.psum(result, sharding.on_mesh(call.over.names))
        return [result] * len(call.operation.statistics._fields)

    for derivative in reversed(call.derivatives):
        if derivative.is_reverse:
            return [types[index] for index in derivative.moving]
    return jax.make_jaxpr(outline)(*types[: call.structure.num_leaves]).out_avals


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[list[Array], list[Any]]:
    call = dataclasses.replace(call, is_differentiated=True)
    results = primitive.bind(*operands, call=call)
    held = []
    if call.operation.held and not call.derivatives:
        held = jax.tree.leaves(call.structure.unflatten(range(len(operands)))[call.operation.held])
    is_zero = [isinstance(tangent, ad.Zero) or tangent.dtype == jax.dtypes.float0 for tangent in tangents]
    moving = tuple(index for index in range(len(operands)) if not is_zero[index] and index not in held)
    if not moving:
        return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    forward_mode = Derivative(len(operands), moving, is_reverse=False)
    return results, call.bind([*call.derivatives, forward_mode], *operands, *(tangents[index] for index in moving))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Array | None]:
    if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
        return [None] * len(operands)
    linear = tuple(index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand))
    earlier, last = call.derivatives[:-1], (call.derivatives or [None])[-1]
    if last and not last.is_reverse and linear[0] >= last.count:  # This is how `grad` reaches the backward.
        moving = tuple(last.moving[index - last.count] for index in linear)
        arguments, derivatives = operands[: last.count], [*earlier, Derivative(last.count, moving, is_reverse=True)]
    else:  # The transpose of any linear function is its gradient at 0.
        arguments = tuple(ad.zeros_like_aval(o.aval) if ad.is_undefined_primal(o) else o for o in operands)
        derivatives = [*call.derivatives, Derivative(len(operands), linear, is_reverse=True)]
    gradients = dict(
        zip(linear, call.bind(derivatives, *arguments, *map(ad.instantiate_zeros, cotangents)), strict=True)
    )
    return [gradients.get(index) for index in range(len(operands))]


def _batch(axis: Any, operands: Sequence[Array], positions: Sequence[int | None], *, call: Call) -> tuple[list, list]:
    is_pooled = axis.name in _names(call.over)
    if not is_pooled and all(position is None for position in positions):
        results = primitive.bind(*operands, call=call)
        return results, [None] * len(results)

    # Members may share an operand, unless it is x or each of them needs a derivative of its own.
    moving = {index for derivative in call.derivatives for index in derivative.moving}
    shareable = set(range(1, call.structure.num_leaves)) - moving
    operands = [
        lax.expand_dims(operand, [0])
        if position is None and index in shareable
        else batching.bdim_at_front(operand, position, axis.size, axis.explicit_mesh_axis)
        for index, (operand, position) in enumerate(zip(operands, positions, strict=True))
    ]
    results = primitive.bind(*operands, call=dataclasses.replace(call, over=call.over and call.over.mapped(axis.name)))
    are_statistics = call.operation.statistics and not any(derivative.is_reverse for derivative in call.derivatives)
    if is_pooled and are_statistics and not call.over.index_groups:
        return [lax.squeeze(result, [0]) for result in results], [None] * len(results)
    return results, [0] * len(results)


def _lower(platform: str, context: mlir.LoweringRuleContext, *values: Any, call: Call) -> Any:
    # A trace cannot count the devices: sharding that is declared by `in_shardings` alone does not show in a type.
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        devices = axes.num_devices if isinstance(axes, mlir.ShardingContext) else 1
    spelled = functools.partial(call.spelled, schedule_for(call, context.avals_in[0], platform, devices))
    return mlir.lower_fun(sharding.left_to_xla(spelled, context.avals_in, context.avals_out))(context, *values)


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: Array, call: Call) -> list[Array]:
    return primitive.bind(*operands, call=call)


primitive = Primitive("jaxnorm")
primitive.multiple_results = True
primitive.def_impl(jax.disable_jit(False)(_compiled))
primitive.def_abstract_eval(_types)
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
mlir.register_lowering(primitive, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(primitive, functools.partial(_lower, "gpu"))
