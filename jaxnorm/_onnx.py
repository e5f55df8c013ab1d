"""The plugin through which jax2onnx converts every operation. It is imported only while jax2onnx is."""

import functools
from typing import Any

import jax
from jax2onnx.plugins.jax.core.jit import JitPlugin
from jax2onnx.plugins.plugin_system import register_primitive

from jaxnorm._plumbing.descriptions import Window
from jaxnorm._plumbing.primitive import primitive
from jaxnorm._schedules.plain import Schedule
from jaxnorm._schedules.plain_lrn import LrnSchedule


@register_primitive(jaxpr_primitive=primitive.name)
class Plugin(JitPlugin):
    def lower(self, ctx: Any, eqn: Any) -> None:
        call, types = eqn.params["call"], [operand.aval for operand in eqn.invars]
        schedule = (LrnSchedule if isinstance(call.over, Window) else Schedule)((1,) * types[0].ndim, 1, call.dtype)
        formula = jax.make_jaxpr(functools.partial(call.spelled, schedule))(*types)
        super().lower(ctx, eqn.replace(params={"jaxpr": formula}))
