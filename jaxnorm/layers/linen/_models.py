"""Whole linen models. Their submodules exist only while they run, so each is converted as it is called."""

import contextlib
import contextvars
import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import flax.linen as nn
import jax
from flax import traverse_util
from flax.core import FrozenDict

from jaxnorm import RunningStats, Stream
from jaxnorm._plumbing.arguments import AxisName
from jaxnorm.layers import _recompute
from jaxnorm.layers.linen import _layers

M = TypeVar("M", bound=nn.Module)

_OURS = {
    getattr(nn, name): getattr(_layers, name)
    for name in ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")
}


class _Options(NamedTuple):
    frozen: bool = False
    axis_name: Any = None


# Those of all the converted modules that are running.
_options: contextvars.ContextVar[_Options | None] = contextvars.ContextVar("options", default=None)


def convert(module: M, *, frozen: bool = False, axis_name: AxisName = None) -> M:
    """The same module, with jaxnorm's layer in place of each of Flax's norms, at any depth.

    It takes the same variables. A subclass of your own of a Flax norm is left alone.

    Args:
        module: Any linen module.
        frozen: Each batch norm applies its running statistics and never updates them, whatever it is told.
        axis_name: Each batch norm also pools over this named axis, or tuple of them.

    Examples:
        >>> model, x = flax.linen.Sequential([flax.linen.LayerNorm()]), jnp.array([9000.0, 9002.0])
        >>> print(linen.convert(model).apply(model.init(jax.random.key(0), x), x))
        [-1.  1.]
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an instance of flax.linen.Module, got {module!r:.60}.")
    converted = _converted_class(cast(Any, type(module)), _Options(frozen, _recompute.joined_names(axis_name)))
    # Inside another module, this one has taken its name already, so a clone would be filed under another.
    return _with_class(module.clone() if module.scope is None else copy.copy(module), converted)


def recompute_statistics(module: nn.Module, variables: Any, batches: Iterable[Any], **kwargs: Any) -> Any:
    """The variables, with each batch norm's statistics set to the mean and biased variance of all that it sees.

    The batch norms, Flax's or ours, run in training mode whatever they are told. Frozen ones stay as they are.

    Args:
        module: The model.
        variables: Its variables, with their `batch_stats`.
        batches: Any iterable of inputs. A tuple is spread as the call's arguments.
        **kwargs: For `module.apply`, such as `train=False`, `rngs` or `method`.

    Examples:
        >>> layer, batches = flax.linen.BatchNorm(True), [np.array([[0.0], [2.0]]), np.array([[7.0]])]
        >>> variables = linen.recompute_statistics(layer, layer.init(jax.random.key(0), batches[0]), batches)
        >>> print(*variables["batch_stats"].values())
        [3.] [8.6667]
    """
    stored = traverse_util.flatten_dict(variables.get("batch_stats", {}), keep_empty_nodes=True)
    paths = [key[:-1] for key in stored if key[-1] == "mean" and (*key[:-1], "var") in stored]
    _recompute.require_batch_norm(paths)
    converted, seen = convert(module), set()

    def note(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        seen.add(_unconverted(type(context.module)))
        return call(*args, **kwargs)

    def run(variables: Any, batch: Any) -> list[Stream]:
        flat = traverse_util.flatten_dict(variables["batch_stats"], keep_empty_nodes=True)
        flat |= {(*path, _layers.STREAM): _recompute.empty_stream(nn.unbox(flat[*path, "mean"])) for path in paths}
        variables = {**variables, "batch_stats": traverse_util.unflatten_dict(flat)}
        with nn.intercept_methods(note):
            _, new = converted.apply(variables, *_recompute.arguments_of(batch), **{**kwargs, "mutable": True})
        _recompute.require_batch_norm(
            any(kind is nn.BatchNorm or issubclass(kind, _layers.BATCH_NORMS) for kind in seen)
        )
        return [traverse_util.flatten_dict(new["batch_stats"])[*path, _layers.STREAM] for path in paths]

    for path, stream in zip(paths, _recompute.streams_of(run, variables, batches), strict=True):
        keys = (*path, "mean"), (*path, "var")
        new = _recompute.recomputed(RunningStats(*(nn.unbox(stored[key]) for key in keys)), stream)
        stored |= {key: nn.meta.replace_boxed(stored[key], value) for key, value in zip(keys, new, strict=True)}
    result = {**variables, "batch_stats": traverse_util.unflatten_dict(stored)}
    return FrozenDict(result) if isinstance(variables, FrozenDict) else result


@functools.cache
def _converted_class(base: type, options: _Options) -> type:
    """A subclass whose methods run under the interceptor. It has the same name, which its variables are filed under."""

    def converting(method: Callable) -> Callable:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            with _converting(options):
                return method(*args, **kwargs)

        return nn.nowrap(run)

    def converting_children(method: Callable) -> Callable:
        """A caller may reach past the module's methods, to a submodule that it holds."""

        def run(self: nn.Module, *args: Any) -> None:
            method(self, *args)
            for child in jax.tree.leaves(list(vars(self).values()), lambda leaf: isinstance(leaf, nn.Module)):
                if isinstance(child, nn.Module) and child.parent is self:
                    _with_class(child, _converted_class(cast(Any, type(child)), options))

        return functools.wraps(method)(run)

    own = {name for name in dir(base) if inspect.isfunction(inspect.getattr_static(base, name))} - set(dir(nn.Module))
    methods = {name: converting(getattr(base, name)) for name in {*own, "apply", "init_with_output"}}
    methods |= {name: converting_children(converting(getattr(base, name))) for name in ("setup", "__post_init__")}
    return type(base.__name__, (base,), {**methods, "__module__": base.__module__, "_jaxnorm_base": _unconverted(base)})


def _unconverted(kind: type) -> type:
    return vars(kind).get("_jaxnorm_base", kind)


@contextlib.contextmanager
def _converting(options: _Options) -> Iterator[None]:
    outer = _options.get()
    if outer:
        options = _Options(outer.frozen or options.frozen, _recompute.joined_names(outer.axis_name, options.axis_name))
    token = _options.set(options)
    try:
        with contextlib.nullcontext() if outer else nn.intercept_methods(_intercept):
            yield
    finally:
        _options.reset(token)


def _intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    module, options = context.module, _options.get() or _Options()
    kind = _unconverted(type(module))
    if context.method_name != "__call__" or not (kind in _OURS or kind in _layers.BATCH_NORMS):
        # nn.jit keeps its traces by class, and must not take a converted module's for the original's.
        with _changed(module, __class__=_converted_class(kind, options)):
            return call(*args, **kwargs)
    changes = {"__class__": _OURS.get(kind, kind)}
    if issubclass(kind, nn.BatchNorm):
        changes["axis_name"] = _recompute.joined_names(module.axis_name, options.axis_name)
        if options.frozen:
            changes |= {"use_running_average": True, "is_frozen": True}
            args, kwargs = args[:1], {key: value for key, value in kwargs.items() if key != "use_running_average"}
    with _changed(module, **changes):
        return inspect.unwrap(_OURS[kind].__call__)(module, *args, **kwargs) if kind in _OURS else call(*args, **kwargs)


@contextlib.contextmanager
def _changed(module: nn.Module, **attributes: Any) -> Iterator[None]:
    """For one call: a shared module may next be called from outside the converted one."""
    before = {name: getattr(module, name, False) for name in attributes}
    try:
        for name, value in attributes.items():
            object.__setattr__(module, name, value)
        yield
    finally:
        for name, value in before.items():
            object.__setattr__(module, name, value)


def _with_class(module: M, kind: type) -> M:
    object.__setattr__(module, "__class__", kind)
    return module
