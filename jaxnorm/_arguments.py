"""The door into `jit`: arguments as users hold them become arguments that `jit` can take.

What needs a concrete value is checked here. What needs only a shape is checked while tracing,
in `_checks`, where it costs a cached call nothing.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

P = ParamSpec("P")
R = TypeVar("R")
Converter = Callable[[Any, str], Any]


def as_array(value: Any, name: str) -> Any:
    """One array, where `jit` would see a list as a tree of scalars."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.60}.")
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a NumPy masked array, whose mask JAX ignores. Pass its .data, and use mask=.")
    return array


def as_numbers(value: Any, name: str) -> Any:
    """Like `as_array`, but integers on the host become floats before JAX can wrap them to 32 bits."""
    if isinstance(value, jax.Array):
        return value
    array = as_array(value, name)
    return array.astype(float) if array.dtype.kind in "iu" else array


def as_integers(value: Any, name: str) -> Any:
    """An integer, or nested tuples of them."""
    if type(value) is int:
        return value
    if isinstance(value, Tracer):
        raise _traced(name)
    if isinstance(value, list | tuple | range) or np.ndim(value) > 0:
        return tuple(as_integers(item, name) for item in value)
    if isinstance(value, bool) or not jnp.issubdtype(np.asarray(value).dtype, jnp.integer):
        raise TypeError(f"{name} must be an integer or a tuple of integers, got {value!r}.")
    return operator.index(value)


def _traced(name: str) -> TypeError:
    return TypeError(f"{name} must be known when tracing, got a traced value. List it in jax.jit's static_argnames.")


def _as_flag(value: Any, name: str) -> bool:
    if isinstance(value, Tracer):
        raise _traced(name)
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def as_scalar(value: Any, name: str) -> Any:
    """A Python float where possible, so that 1, 1.0 and np.float32(1) share a compiled program."""
    if type(value) is float:
        return value
    array = as_array(value, name)
    is_host_number = isinstance(array, np.ndarray) and array.ndim == 0 and array.dtype.kind != "c"
    return float(array) if is_host_number else array


def _between(low: float, high: float) -> Converter:
    allowed = f"at least {low}" if high == math.inf else f"between {low} and {high}"

    def convert(value: Any, name: str) -> Any:
        value = as_scalar(value, name)
        is_known = type(value) is float or (
            not isinstance(value, Tracer) and value.ndim == 0 and value.dtype.kind != "c"
        )
        if is_known and not low <= float(value) <= high:
            raise ValueError(f"{name} must be {allowed}, got {value}.")
        return value

    return convert


@jax.tree_util.register_static
class _StaticFloat(float):
    """A float that passes through `jit` untraced."""


def _as_exponent(value: Any, name: str) -> Any:
    value = as_scalar(value, name)
    return _StaticFloat(value) if type(value) is float else value


def _as_record(*fields: str) -> Converter:
    def convert(value: Any, name: str) -> tuple[Any, ...]:
        if not isinstance(value, tuple | list) or len(value) != len(fields):
            raise TypeError(f"{name} must be a tuple ({', '.join(fields)}), got {value!r:.60}.")
        return tuple(as_numbers(item, f"{name}.{field}") for item, field in zip(value, fields, strict=True))

    return convert


def _optional(convert: Converter) -> Converter:
    return lambda value, name: None if value is None else convert(value, name)


as_fraction = _between(0, 1)
optional_numbers = _optional(as_numbers)

# An argument's name means the same thing in every public function, so the name picks the converter.
_STATIC: dict[str, Converter] = {
    "axis": as_integers,
    "out_axis": as_integers,
    "depth_radius": as_integers,
    "axis_name": lambda value, _: tuple(value) if isinstance(value, list) else value,
    "axis_index_groups": _optional(as_integers),
    "training": _as_flag,
    "unbiased": _as_flag,
}
_CONVERTERS: dict[str, Converter] = {
    **_STATIC,
    **dict.fromkeys(["x", "dy", "mean", "variance", "kernel"], as_numbers),
    **dict.fromkeys(["scale", "offset"], optional_numbers),
    **dict.fromkeys(["bias", "alpha"], as_scalar),
    **dict.fromkeys(["moments", "a", "b"], _as_record("mean", "variance", "count")),
    "running": _as_record("mean", "variance"),
    "mask": _optional(as_array),
    "beta": _as_exponent,
    "epsilon": _between(0, math.inf),
    "decay": as_fraction,
    "rmax": _between(1, math.inf),
    "dmax": _between(0, math.inf),
}


def jitted(**overrides: Converter) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jit a public function behind its arguments' converters."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters
        converters = {name: overrides.get(name) or _CONVERTERS[name] for name in parameters}
        positional = [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
        compiled = jax.jit(function, static_argnames=[name for name in parameters if name in _STATIC])
        # Left out, these would be compiled in as constants, and the first other value would recompile.
        defaults = {name: p.default for name, p in parameters.items() if type(p.default) is float and name != "beta"}

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if len(args) > len(positional) or not kwargs.keys() <= converters.keys():
                return function(*args, **kwargs)  # Python's own error names the stray argument.
            options = defaults.copy()
            for name, value in kwargs.items():
                options[name] = converters[name](value, name)
            return compiled(*[converters[name](value, name) for name, value in zip(positional, args)], **options)  # noqa: B905

        return call

    return decorate
