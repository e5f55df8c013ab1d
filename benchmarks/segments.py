"""Norms of a batch of graphs, beside the same written with `segment_sum`."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from benchmarks import in_jax
from benchmarks.report import table
from benchmarks.timing import check_agreement, race

CHANNELS = 64


def ours(groups, count, ids, x, scale, offset):
    return jaxnorm.group_norm(
        x, groups, scale=scale, offset=offset, batch_axis=(), segment_ids=ids[:, None], num_segments=count
    )


def by_hand(groups, count, ids, x, scale, offset):
    def mean(values):
        return (jax.ops.segment_sum(values.mean(-1), ids, count) / sizes[:, None])[ids, :, None]

    sizes = jnp.maximum(jax.ops.segment_sum(jnp.ones(len(x)), ids, count), 1)
    values = x.reshape(len(x), groups, -1)
    centred = values - mean(values)
    return (centred * jax.lax.rsqrt(mean(centred * centred) + 1e-5)).reshape(x.shape) * scale + offset


def run():
    rng, rows = np.random.default_rng(0), []
    sizes = [(20_000, 16), (20_000, 1000), (200_000, 16), (200_000, 10_000)]
    for (name, groups), (nodes, count) in itertools.product([("Instance", CHANNELS), ("Group", 8)], sizes):
        x, dy, scale = (
            jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in [(nodes, CHANNELS)] * 2 + [CHANNELS]
        )
        arguments = jnp.asarray(np.sort(rng.integers(0, count, nodes)), np.int32), x, scale, scale
        layers = {"jaxnorm": partial(ours, groups, count), "by hand": partial(by_hand, groups, count)}
        both = {key: in_jax.compiled(in_jax.both_ways(layer), dy, *arguments) for key, layer in layers.items()}
        forward = {key: in_jax.compiled(layer, *arguments) for key, layer in layers.items()}
        check_agreement(both, 1e-3)
        rows.append([name, nodes, count, both["jaxnorm"].temporary_bytes / x.nbytes])
        for contestants in both, forward:
            seconds, by_hand_seconds = race({key: contestant.run for key, contestant in contestants.items()}).values()
            rows[-1] += [seconds * 1e3, by_hand_seconds / seconds]
    header = [
        "Norm",
        "Nodes",
        "Segments",
        "Temporaries",
        "Forward and backward, ms",
        "By hand",
        "Forward, ms",
        "By hand",
    ]
    return f"## Segments of nodes with {CHANNELS} channels\n\n" + table(header, rows)
