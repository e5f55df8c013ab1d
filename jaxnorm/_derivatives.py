"""Attach a hand-derived gradient so that every JAX transformation still works."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

F = TypeVar("F", bound=Callable[..., Any])

_SAVED = "jaxnorm_sums"


def with_gradient(backward: Callable[..., tuple[Any, ...]]) -> Callable[[F], F]:
    """Give `forward(static, *arrays)` the gradient `backward(static, cotangent, *arrays)`.

    `jax.custom_vjp` attaches the rule and saves only the arguments. It refuses forward mode, so a
    `custom_jvp` around it defines the tangent as the rule's transpose. `grad` transposes that back
    into the rule. `backward` must therefore use only operations that JAX can transpose.
    """

    def decorate(forward: F) -> F:
        rule = jax.custom_vjp(forward, nondiff_argnums=(0,))
        rule.defvjp(
            lambda static, *arrays: (forward(static, *arrays), arrays),
            lambda static, arrays, cotangent: backward(static, cotangent, *arrays),
        )
        function = jax.custom_jvp(forward, nondiff_argnums=(0,))

        def jvp(static: Any, arrays: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            # Leave out arguments that are not being differentiated: their 0 * inf would be NaN.
            moving = {i: t for i, t in enumerate(tangents) if t is not None and not _is_zero(t)}

            # The checkpoint keeps the rule's intermediate arrays from being saved for the backward pass.
            @functools.partial(jax.checkpoint, prevent_cse=False)
            def push_forward(arrays: tuple[Any, ...], moving: dict[int, Any]) -> Any:
                def restricted(some: dict[int, Any]) -> Any:
                    return rule(static, *(some.get(i, array) for i, array in enumerate(arrays)))

                output, pullback = jax.vjp(restricted, {i: arrays[i] for i in moving})
                return jax.linear_transpose(pullback, output)((moving,))[0]

            return function(static, *arrays), push_forward(arrays, moving)

        function.defjvp(jvp, symbolic_zeros=True)
        return cast(F, function)

    return decorate


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero) or tangent.dtype == jax.dtypes.float0


def saving_sums(function: F) -> F:
    """Keep only the arguments and the `saved` values for the backward pass, and redo the rest there."""
    policy = jax.checkpoint_policies.save_only_these_names(_SAVED)
    return cast(F, jax.checkpoint(function, prevent_cse=False, policy=policy))


def saved(sums: list[Array]) -> list[Array]:
    return [checkpoint_name(total, _SAVED) for total in sums]
