"""The door into `jit`: arguments as users hold them become arguments that `jit` can take.

What needs a concrete value is checked here. What needs only a shape is checked while tracing,
in `checks.py`, where it costs a cached call nothing.
"""

import functools
import inspect
import math
import operator
import typing
from collections.abc import Callable, Hashable, Sequence
from typing import Annotated, Any, ParamSpec, TypeAlias, TypeVar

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
    leaves = jax.tree.leaves(value) if isinstance(value, list | tuple) else [value]
    kinds = set(map(type, leaves))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        raise TypeError(f"{name} holds a NumPy masked array, whose mask JAX ignores. Pass its .data, and use mask=.")
    # Flax's and Keras's variables have __jax_array__, and may hold a traced value.
    if any(issubclass(kind, Tracer) or hasattr(kind, "__jax_array__") for kind in kinds):
        return jnp.asarray(value)
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, but its rows differ in length.") from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} must be an array of numbers, got {value!r:.60}.")
    # A compiled program would read swapped bytes as they lie.
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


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


def _as_ids(value: Any, name: str) -> Any:
    """Huge ids on the host stay out of range, where JAX would wrap them to 32 bits."""
    array = as_array(value, name)
    is_wide = isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.itemsize > 4
    return np.where((array >= 0) & (array < 2**31), array.astype(np.int32), -1) if is_wide else array


def _as_names(value: Any, _: str) -> Any:
    return tuple(value) if isinstance(value, list) else value


as_fraction = _between(0, 1)

# What callers pass. Each type carries its converter, so a function's signature declares them all.
STATIC = "static"
_Real: TypeAlias = jax.Array | np.ndarray | np.number | float
Input: TypeAlias = Annotated[_Real | Sequence[Any], as_numbers]
Mask: TypeAlias = Annotated[jax.Array | np.ndarray | Sequence[Any], as_array]
Ids: TypeAlias = Annotated[jax.Array | np.ndarray | Sequence[Any], _as_ids]
Scalar: TypeAlias = Annotated[_Real, as_scalar]
Exponent: TypeAlias = Annotated[_Real, _as_exponent]
Fraction: TypeAlias = Annotated[_Real, as_fraction]
NonNegative: TypeAlias = Annotated[_Real, _between(0, math.inf)]
AtLeastOne: TypeAlias = Annotated[_Real, _between(1, math.inf)]
Flag: TypeAlias = Annotated[bool, _as_flag, STATIC]
Axis: TypeAlias = Annotated[int | Sequence[int], as_integers, STATIC]
Count: TypeAlias = Annotated[int, as_integers, STATIC]
Radius: TypeAlias = Annotated[int | Sequence[int] | Sequence[Sequence[int]], as_integers, STATIC]
AxisName: TypeAlias = Annotated[Hashable | Sequence[Hashable], _as_names, STATIC]
IndexGroups: TypeAlias = Annotated[Sequence[Sequence[int]], as_integers, STATIC]


def _declared(hint: Any) -> tuple[Converter, bool]:
    """The converter that a parameter's type declares, and whether the parameter is static."""
    if typing.get_origin(hint) is Annotated:
        return hint.__metadata__[0], STATIC in hint.__metadata__
    if typing.get_args(hint):  # An optional one.
        convert, is_static = _declared(typing.get_args(hint)[0])
        return (lambda value, name: None if value is None else convert(value, name)), is_static
    return functools.partial(_as_record, hint), False


def _as_record(record: Any, value: Any, name: str) -> Any:
    if not isinstance(value, tuple | list) or len(value) != len(record._fields):
        raise TypeError(f"{name} must be a tuple ({', '.join(record._fields)}), got {value!r:.60}.")
    return record(*(as_numbers(item, f"{name}.{field}") for item, field in zip(value, record._fields, strict=True)))


def jitted(function: Callable[P, R]) -> Callable[P, R]:
    """Jit a public function behind the converters that its parameters' types declare."""
    parameters = inspect.signature(function).parameters
    hints = typing.get_type_hints(function, include_extras=True)
    declared = {name: _declared(hints[name]) for name in parameters}
    converters = {name: convert for name, (convert, _) in declared.items()}
    positional = [name for name, p in parameters.items() if p.kind != p.KEYWORD_ONLY]
    compiled = jax.jit(function, static_argnames=[name for name, (_, is_static) in declared.items() if is_static])
    # Left out, these would be compiled in as constants, and the first other value would recompile.
    defaults = {name: converters[name](p.default, name) for name, p in parameters.items() if type(p.default) is float}

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if len(args) > len(positional) or not kwargs.keys() <= converters.keys():
            return function(*args, **kwargs)  # Python's own error names the stray argument.
        options = defaults.copy()
        for name, value in kwargs.items():
            options[name] = converters[name](value, name)
        return compiled(*[converters[name](value, name) for name, value in zip(positional, args)], **options)  # noqa: B905

    return call


def record(cls: type[R]) -> type[R]:
    """Let a named tuple be an argument or a result of a serialized `jax.export`, under a name that never changes."""
    return jax.export.register_namedtuple_serialization(cls, serialized_name=f"jaxnorm.{cls.__name__}")
