"""Derivatives of any order, in either mode, of a function whose gradient `jax.custom_vjp` attaches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

Flat = Callable[..., list[Array]]


def with_backward(forward: Callable, backward: Callable, *, keeps_result: bool) -> Callable:
    """Give `forward(*arguments)` the gradient `backward(cotangent, *arguments)`, or with the result after the first."""

    def run_and_save(*arguments: Any) -> tuple[Any, Any]:
        result = forward(*arguments)
        return result, ((result,) * keeps_result, arguments)

    def pull_back(saved: tuple, cotangent: Any) -> tuple[Array | None, ...]:
        kept, arguments = saved
        pairs = zip(backward(cotangent, *kept, *arguments), arguments, strict=True)
        return tuple(None if gradient is None else gradient.astype(argument.dtype) for gradient, argument in pairs)

    formula = jax.custom_vjp(lambda *arguments: forward(*arguments))
    formula.defvjp(run_and_save, pull_back)
    return formula


class Derivative(NamedTuple):
    """One differentiation of a function of `count` arrays. Tangents or cotangents follow those as more arguments."""

    count: int  # type: ignore[assignment]  # It hides tuple.count.
    moving: tuple[int, ...]  # The arguments that it is taken in. The others could add 0 * inf.
    is_reverse: bool

    def of(self, function: Flat) -> Flat:
        def derivative(*operands: Array) -> list[Array]:
            arguments, vectors = operands[: self.count], operands[self.count :]

            def of_moving(*moving: Array) -> list[Array]:
                given = dict(zip(self.moving, moving, strict=True))
                return function(*(given.get(index, argument) for index, argument in enumerate(arguments)))

            results, pullback = jax.vjp(of_moving, *(arguments[index] for index in self.moving))
            if self.is_reverse:
                return list(pullback(list(map(_summed_over_copies, vectors, results))))
            # custom_vjp refuses forward mode, but the tangent is the transpose of its rule.
            return jax.linear_transpose(pullback, results)(vectors)[0]

        return derivative


def _summed_over_copies(cotangent: Array, result: Array) -> Array:
    """Under `vmap(grad(...))`, each member brings a cotangent of its own for statistics that all of them share."""
    return cotangent.sum([a for a, size in enumerate(result.shape) if size != cotangent.shape[a]], keepdims=True)
