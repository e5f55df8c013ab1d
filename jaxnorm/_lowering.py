"""Put off the spelling of an operation until JAX lowers it, when the platform and the devices are known.

A trace cannot tell: sharding that is declared by `in_shardings` alone does not show in an array's type.
"""

import dataclasses
import functools
import importlib.util
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

F = TypeVar("F", bound=Callable[..., Any])

# For contributors: lets a CPU run, and so test, the formulation of GPUs and TPUs.
_FORCED = os.environ.get("JAXNORM_FORMULATION")
if _FORCED not in (None, "cpu", "accelerator"):
    raise ValueError(f"JAXNORM_FORMULATION must be 'cpu' or 'accelerator', or be unset, got {_FORCED!r}.")

# jax2onnx reads nothing that this module makes. It may be given a function that was traced before it was imported.
MAY_CONVERT = importlib.util.find_spec("jax2onnx") is not None


class Target(NamedTuple):
    is_cpu: bool
    devices: int  # How many XLA may split an array over. Inside shard_map, 1.


# `spelling(target, *arrays)` returns arrays that are equal, up to rounding, for every target.
Spelling = Callable[..., Sequence[Array]]


def for_each_platform(function: F) -> F:
    """Trace `function(static, *arrays)` with `static.on_cpu` true and false. Unlike `per_target`, this has a JVP."""

    def on(is_cpu: bool, static: Any) -> Callable[..., Any]:
        return functools.partial(function, dataclasses.replace(static, on_cpu=is_cpu))

    @functools.wraps(function)
    def chosen(static: Any, *arrays: Array) -> Any:
        if _FORCED or static.portable:
            return on(_FORCED != "accelerator", static)(*arrays)
        return lax.platform_dependent(*arrays, cpu=on(True, static), default=on(False, static))

    return cast(F, chosen)


def per_target(spelling: Spelling, *arrays: Array, transpose: Spelling | None = None) -> list[Array]:
    """Apply `spelling`. To be differentiated it must be one linear map of each array, with its `transpose` named."""
    return _per_target.bind(*arrays, spelling=spelling, transpose=transpose)


def as_written(linear: Callable[[Array], Array], array: Array) -> Array:
    """Apply a linear function inside a rule, which JAX would otherwise transpose twice into a slower form."""
    transpose = functools.partial(jax.linear_transpose, linear, jax.typeof(array))
    return per_target(lambda _, array: [linear(array)], array, transpose=lambda _, result: transpose()(result))[0]


def _evaluate(*arrays: Array, spelling: Spelling, transpose: Spelling | None) -> Sequence[Array]:
    return list(spelling(Target(is_cpu=False, devices=1), *arrays))


def _types(*types: Any, **parameters: Any) -> list[Any]:
    return jax.make_jaxpr(functools.partial(_evaluate, **parameters))(*types).out_avals


def _on_nonzero(values: Sequence[Any], spelling: Spelling, transpose: Spelling) -> list[Any]:
    """The result for each value that is not a symbolic zero, and None for the rest, which could give 0 * inf."""
    nonzero = [value for value in values if not isinstance(value, ad.Zero)]
    results = iter(per_target(spelling, *nonzero, transpose=transpose) if nonzero else ())
    return [None if isinstance(value, ad.Zero) else next(results) for value in values]


def _jvp(arrays: Sequence[Array], tangents: Sequence[Any], *, spelling: Spelling, transpose: Spelling) -> tuple:
    results = per_target(spelling, *arrays, transpose=transpose)
    pairs = zip(results, _on_nonzero(tangents, spelling, transpose), strict=True)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) if t is None else t for result, t in pairs]


def _transpose(cotangents: Sequence[Any], *arrays: Any, spelling: Spelling, transpose: Spelling) -> list[Any]:
    pairs = zip(arrays, _on_nonzero(cotangents, transpose, spelling), strict=True)
    return [cotangent if ad.is_undefined_primal(array) else None for array, cotangent in pairs]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], **spellings: Spelling | None) -> tuple[list, list]:
    def mapped(spelling: Spelling | None) -> Spelling | None:
        return spelling and (lambda target, *arrays: jax.vmap(functools.partial(spelling, target))(*arrays))

    arrays = jax.vmap(lambda *arrays: arrays, tuple(axes))(*arrays)
    results = _per_target.bind(*arrays, **{name: mapped(spelling) for name, spelling in spellings.items()})
    return results, [0] * len(results)


def _lower(is_cpu: bool, context: mlir.LoweringRuleContext, *values: Any, spelling: Spelling, **_: Any) -> Any:
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = math.prod(size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        devices = axes.num_devices if isinstance(axes, mlir.ShardingContext) else 1
    target = Target(_FORCED == "cpu" if _FORCED else is_cpu, devices)
    return mlir.lower_fun(functools.partial(spelling, target))(context, *values)


_per_target = Primitive("jaxnorm_per_target")
_per_target.multiple_results = True
_per_target.def_impl(_evaluate)
_per_target.def_abstract_eval(_types)
ad.primitive_jvps[_per_target] = _jvp
ad.primitive_transposes[_per_target] = _transpose
batching.primitive_batchers[_per_target] = _batch
mlir.register_lowering(_per_target, functools.partial(_lower, True), platform="cpu")
mlir.register_lowering(_per_target, functools.partial(_lower, False))
