"""Attach a hand-derived gradient so that every JAX transformation still works."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxnorm._lowering import MAY_CONVERT

F = TypeVar("F", bound=Callable[..., Any])


def with_gradient(backward: Callable[..., tuple[Any, ...]]) -> Callable[[F], F]:
    """Give `forward(static, *arrays)` the gradient `backward(static, cotangent, *arrays)`.

    `jax.custom_vjp` attaches the rule. It refuses forward mode, so a `custom_jvp` around it defines
    the tangent as the rule's transpose. `grad` transposes that back into the rule. `backward` must
    therefore use only operations that JAX can transpose.

    Call the result under `saving_only_arguments`, or the backward pass keeps float32 copies of `x`.
    """

    def decorate(forward: F) -> F:
        rule = jax.custom_vjp(forward, nondiff_argnums=(0,))
        rule.defvjp(
            lambda static, *arrays: (forward(static, *arrays), arrays),
            lambda static, arrays, cotangent: backward(static, cotangent, *arrays),
        )
        function = jax.custom_jvp(forward, nondiff_argnums=(0,))

        def jvp(static: Any, arrays: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            restricted, moving, directions = _restrict(functools.partial(rule, static), arrays, tangents)
            output, pullback = jax.vjp(restricted, *moving)
            return function(static, *arrays), jax.linear_transpose(pullback, output)(directions)[0]

        function.defjvp(jvp, symbolic_zeros=True)
        return cast(F, function)

    return decorate


def portable_unless_differentiated(function: F) -> F:
    """Where jax2onnx is installed, set `static.portable` for `function(static, *arrays)`, except under a derivative.

    A portable program is the same for every platform, and slower, but has only operations that jax2onnx reads.
    Put `saving_only_arguments` around this: under `jax_remat3` a checkpoint inside it saves everything.
    """
    if not MAY_CONVERT:
        return function

    def run(static: Any, *arrays: Array) -> Any:
        # vmap takes a custom_jvp and its rule to put the mapped axis in the same place. A reshape puts it first.
        return jax.tree.map(
            lambda array: array.reshape(1, *array.shape).reshape(array.shape), function(static, *arrays)
        )

    @functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
    def portable(static: Any, *arrays: Array) -> Any:
        return run(dataclasses.replace(static, portable=True), *arrays)

    def jvp(static: Any, arrays: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        return jax.jvp(*_restrict(functools.partial(run, static), arrays, tangents))

    portable.defjvp(jvp, symbolic_zeros=True)
    return cast(F, portable)


def _restrict(function: Callable[..., Any], arrays: tuple, tangents: tuple) -> tuple[Callable[..., Any], tuple, tuple]:
    """`function` of only the arrays that are differentiated, those, and their tangents. The rest could add 0 * inf."""
    leaves, structure = jax.tree.flatten(arrays)
    directions = {i: tangent for i, tangent in enumerate(jax.tree.leaves(tangents)) if not _is_zero(tangent)}

    def restricted(*moving: Array) -> Any:
        given = dict(zip(directions, moving, strict=True))
        return function(*jax.tree.unflatten(structure, [given.get(i, leaf) for i, leaf in enumerate(leaves)]))

    return restricted, tuple(leaves[i] for i in directions), tuple(directions.values())


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def saving_only_arguments(function: F) -> F:
    """Keep the arguments of `function(static, *arrays)` for the backward pass, and redo the rest there."""
    return cast(F, jax.checkpoint(function, prevent_cse=False, static_argnums=(0,)))


@jax.custom_jvp
def known_to_be(value: Array, expression: Array) -> Array:
    """`value`, with the derivatives of an equal `expression`, which is then never computed."""
    return value


known_to_be.defjvp(lambda primals, tangents: (known_to_be(*primals), tangents[1]))
