"""Whole Equinox models."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxnorm import RunningStats, Stream, _averaging
from jaxnorm._plumbing.arguments import AxisName
from jaxnorm.layers import _recompute
from jaxnorm.layers.equinox import _layers
from jaxnorm.layers.equinox._layers import BatchNorm, BatchRenorm, State

M = TypeVar("M")

_OURS = {getattr(eqx.nn, name): getattr(_layers, name) for name in ("BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm")}
# With this count, inference applies the stored statistics unchanged.
_MANY_STEPS = 2**30


def convert(model: M, *, frozen: bool = False, axis_name: AxisName = None) -> M:
    """The model with jaxnorm's layer in place of each of Equinox's norms, at any depth.

    Each keeps its options, mode and parameters, and the model's state goes on working. A subclass of your own of an
    Equinox norm is left alone.

    Args:
        model: Any pytree.
        frozen: Each batch norm applies its running statistics and never updates them, whatever it is told.
        axis_name: Each batch norm also pools over this named axis, or tuple of them.

    Examples:
        >>> print(equinox.convert(eqx.nn.Sequential([eqx.nn.LayerNorm(2)]))[0].__class__ is equinox.LayerNorm)
        True
    """

    def converted(node: Any) -> Any:
        if not is_known(node):
            return node
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        if isinstance(node, eqx.nn.BatchNorm):
            fields = {"dtype": None, **fields, "is_frozen": frozen or fields.get("is_frozen", False)}
            if axis_name is not None:
                fields["axis_name"] = _recompute.joined_names(node.axis_name, axis_name)
        # Its constructor would make new keys for the state.
        layer = object.__new__(_OURS.get(type(node), type(node)))
        for name, value in fields.items():
            object.__setattr__(layer, name, value)
        return layer

    def is_known(node: Any) -> bool:
        return type(node) in (*_OURS, BatchNorm, BatchRenorm)

    return jax.tree.map(converted, model, is_leaf=is_known)


def recompute_statistics(model: Any, state: State, batches: Iterable[Any], *, forward: Callable | None = None) -> State:
    """A new state, with each batch norm's statistics set to the mean and biased variance of all that it sees.

    The batch norms, Equinox's or ours, normalize with each batch whatever their mode. Frozen ones stay as they are.

    Args:
        model: The model.
        state: Its state, which stays valid.
        batches: Any iterable of inputs.
        forward: `forward(model, state, batch)` returns `(y, state)`. By default it maps `model(example, state)` over
            the batch, under the batch norms' axis name, and spreads a tuple as the arguments before `state`.

    Examples:
        >>> layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(1, "batch")
        >>> state = equinox.recompute_statistics(layer, state, [np.array([[0.0], [2.0]]), np.array([[7.0]])])
        >>> print(*layer.statistics(state))
        [3.] [8.6667]
    """
    model = convert(model)
    _recompute.require_batch_norm(_nodes(model, BatchNorm))
    layers = [layer for layer in _nodes(model, BatchNorm) if not layer.is_frozen]
    arrays, static = eqx.partition(model, eqx.is_array)

    def run(variables: Any, batch: Any) -> list[Stream]:
        model, state = eqx.combine(variables[0], static), variables[1]
        state = _with(
            state,
            [(layer.running_index, _recompute.empty_stream(state.get(layer.running_index)[0])) for layer in layers],
        )
        _, state = (forward or _mapped)(model, state, batch)
        return [state.get(layer.running_index) for layer in layers]

    streams = _recompute.streams_of(run, (arrays, state), batches)
    return _with(
        state,
        [entry for layer, stream in zip(layers, streams, strict=True) for entry in _entries(layer, state, stream)],
    )


def _mapped(model: Any, state: State, batch: Any) -> tuple[Any, State]:
    name = _recompute.joined_names(*(layer.axis_name for layer in _nodes(model, BatchNorm)))
    if isinstance(name, tuple):
        raise ValueError(
            f"The batch norms pool over the axes {name}, and one vmap has one name. Pass a forward that maps them."
        )
    return jax.vmap(lambda example: model(*example, state), out_axes=(0, None), axis_name=name)(
        _recompute.arguments_of(batch)
    )


def _entries(layer: BatchNorm, state: State, stream: Stream) -> list[tuple[Any, Any]]:
    """What the state must hold for the layer to apply the stream's statistics."""
    if not (stream.count > 0).any():
        return []
    mean, variance = _recompute.recomputed(layer.statistics(state), stream)
    index: Any = layer.batch_counter if layer.mode == "batch" else layer.ema_first_time_index
    counter = jnp.full_like(state.get(index), _MANY_STEPS if layer.mode == "batch" else False)
    if isinstance(layer, BatchRenorm):  # Its counter times the warm-up, so the average gets its start's share back.
        counter = jnp.maximum(state.get(index), 1)
        start = _averaging.share_of_start(layer.momentum, counter, mean)
        mean, variance = mean * (1 - start), variance * (1 - start) + start
    return [(layer.running_index, layer.as_stored(RunningStats(mean, variance), state)), (index, counter)]


def _with(state: State, entries: list[tuple[Any, Any]]) -> State:
    """`state.set` would refuse another structure, and invalidate the caller's state."""
    structure: Any
    values, structure = jax.tree.flatten(state, lambda node: node is not state)
    places = structure.unflatten(range(len(values)))
    for index, value in entries:
        values[places.get(index)] = value
    return structure.unflatten(values)


def _nodes(tree: Any, kind: type) -> list[Any]:
    return [node for node in jax.tree.leaves(tree, lambda node: isinstance(node, kind)) if isinstance(node, kind)]


def deserialise_0_1(path_or_file: Any, like: Any, *, model: Any = None) -> Any:
    """`eqx.tree_deserialise_leaves` for a file that was saved with jaxnorm 0.1, whose `BatchNorm` had no counter.

    Each counter is set so high that inference applies the stored statistics unchanged.

    Args:
        path_or_file: What `eqx.tree_serialise_leaves` wrote.
        like: A tree like the one that was saved, such as `(model, state)`.
        model: The model, if `like` holds only its state.
    """

    layers = _nodes((like, model), BatchNorm)
    if not layers:
        raise ValueError("like holds no BatchNorm of jaxnorm's. If it is a state alone, pass its model as model=.")

    def identities(indices: list[Any]) -> set[int]:
        held = [state.get(index) for state in _nodes(like, State) for index in indices]
        return {id(leaf) for leaf in jax.tree.leaves((held, indices)) if hasattr(leaf, "dtype")}

    counters = identities([layer.batch_counter for layer in layers])
    statistics = identities([layer.batch_state_index for layer in layers])

    def read(file: Any, leaf: Any) -> Any:
        if id(leaf) in counters:
            return jnp.full(leaf.shape, _MANY_STEPS, leaf.dtype)
        value = eqx.default_deserialise_filter_spec(file, leaf)
        return value.astype(leaf.dtype) if id(leaf) in statistics else value

    def readers(node: Any) -> Any:
        if not isinstance(node, BatchNorm):
            return read
        specs = jax.tree.map(lambda _: read, node)
        # The name of the axis was no leaf then.
        return eqx.tree_at(lambda layer: layer.axis_name, specs, lambda _, name: name, is_leaf=lambda n: n is None)

    filter_spec = jax.tree.map(readers, like, is_leaf=lambda node: isinstance(node, BatchNorm))
    return eqx.tree_deserialise_leaves(path_or_file, like, filter_spec)
