"""Whole NNX models."""

from collections.abc import Iterable
from typing import Any, TypeVar

import jax
from flax import nnx

from jaxnorm import RunningStats, Stream
from jaxnorm._plumbing.arguments import AxisName
from jaxnorm.layers import _recompute
from jaxnorm.layers.nnx import _layers

M = TypeVar("M")

_OURS = {
    getattr(nnx, name): getattr(_layers, name)
    for name in ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm")
}


def convert(model: M, *, frozen: bool = False, axis_name: AxisName = None) -> M:
    """A copy of the model, with jaxnorm's layer in place of each of Flax's norms, at any depth.

    Each keeps its options, mode and variables. A subclass of your own of a Flax norm is left alone.

    Args:
        model: Any NNX module.
        frozen: Each batch norm applies its running statistics and never updates them, even after `model.train()`.
        axis_name: Each batch norm also pools over this named axis, or tuple of them.

    Examples:
        >>> model = nnx.convert(flax.nnx.Sequential(flax.nnx.LayerNorm(2, rngs=flax.nnx.Rngs(0))))
        >>> print(model(jnp.array([9000.0, 9002.0])))
        [-1.  1.]
    """
    model = _copy(model)
    for layer in _modules(model).values():
        object.__setattr__(layer, "__class__", _OURS.get(type(layer), type(layer)))
        if type(layer) in _layers.BATCH_NORMS:
            layer.axis_name = _recompute.joined_names(layer.axis_name, axis_name)
            if frozen:
                layer.is_frozen = True
    return model


def recompute_statistics(model: M, batches: Iterable[Any], **kwargs: Any) -> M:
    """A copy of the model, with each batch norm's statistics set to the mean and biased variance of all that it sees.

    The batch norms, Flax's or ours, run in training mode whatever they are told. Frozen ones stay as they are. Other
    layers, such as dropout, run in the mode that they are in.

    Args:
        model: Any NNX module.
        batches: Any iterable of inputs. A tuple is spread as the call's arguments.
        **kwargs: For the call.

    Examples:
        >>> layer = flax.nnx.BatchNorm(1, rngs=flax.nnx.Rngs(0))
        >>> layer = nnx.recompute_statistics(layer, [np.array([[0.0], [2.0]]), np.array([[7.0]])])
        >>> print(layer.mean[...], layer.var[...])
        [3.] [8.6667]
    """
    converted, result = convert(model), _copy(model)
    paths = [path for path, layer in _modules(converted).items() if isinstance(layer, _layers.BATCH_NORMS)]
    _recompute.require_batch_norm(paths)
    graph, state = nnx.split(converted)

    def run(state: Any, batch: Any) -> list[Stream]:
        model: Any = nnx.merge(graph, state, copy=True)
        layers = list(map(_modules(model).__getitem__, paths))
        for layer in layers:
            layer.stream = nnx.data(jax.tree.map(nnx.BatchStat, _recompute.empty_stream(layer.mean[...])))
        model(*_recompute.arguments_of(batch), **kwargs)
        return [Stream(*(field[...] for field in layer.stream)) for layer in layers]

    layers = _modules(result)
    for path, stream in zip(paths, _recompute.streams_of(run, state, batches), strict=True):
        layer = layers[path]
        _layers.store(layer, _recompute.recomputed(RunningStats(layer.mean[...], layer.var[...]), stream))
    return result


def _copy(model: M) -> M:
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be an instance of flax.nnx.Module, got {model!r:.60}.")
    return nnx.merge(*nnx.split(model), copy=True)


def _modules(model: Any) -> dict[Any, Any]:
    return {path: node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)}
