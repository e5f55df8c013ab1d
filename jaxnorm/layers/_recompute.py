"""What `convert` and `recompute_statistics` do alike in every library.

To recompute, each batch norm is given a `Stream` beside its running statistics. The library carries that through its
scans and maps as it carries those. A layer that finds one normalizes with the batch, and adds the batch to it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxnorm import RunningStats, Stream, update_stream
from jaxnorm._plumbing.arrays import wide_dtype


def joined_names(*axis_names: Any) -> Any:
    """One `axis_name` that stands for all of these."""
    listed = [names if isinstance(names, tuple | list) else [names] for names in axis_names if names is not None]
    joined = tuple(dict.fromkeys(name for names in listed for name in names))
    return joined[0] if len(joined) == 1 else joined or None


def require_batch_norm(is_found: Any) -> None:
    if not is_found:
        raise ValueError(
            "The model has no batch norm, so it has no statistics to recompute. "
            "A subclass of your own of the library's BatchNorm does not count."
        )


def empty_stream(mean: Array) -> Stream:
    return Stream(*[jnp.zeros_like(mean, float)] * len(Stream._fields))


def streams_of(run: Callable[[Any, Any], list[Stream]], variables: Any, batches: Iterable[Any]) -> list[Stream]:
    """What each layer sees in all batches, from `run(variables, batch)`, which returns what it sees in one."""
    step, totals = jax.jit(run), None
    for batch in batches:
        streams = step(variables, batch)
        if totals is not None:
            streams = [update_stream(total, stream.moments) for total, stream in zip(totals, streams, strict=True)]
        totals = jax.block_until_ready(streams)  # Or batches would queue up in memory.
    if totals is None:
        raise ValueError(
            "batches is empty, so there is nothing to take statistics of. An iterator is empty after one use."
        )
    return totals


def arguments_of(batch: Any) -> tuple:
    return batch if isinstance(batch, tuple) else (batch,)


def recomputed(old: RunningStats, stream: Stream) -> RunningStats:
    """The stream's statistics, placed as the old ones were. A channel that saw no value keeps those."""

    def replaced(before: Any, now: Array) -> Array:
        new = jnp.where(
            stream.count > 0, now.astype(wide_dtype(before)), jax.device_get(before).astype(wide_dtype(before))
        )
        return jax.device_put(new, before.sharding) if getattr(before, "committed", False) else new

    return RunningStats(replaced(old.mean, stream.mean), replaced(old.variance, stream.variance))
