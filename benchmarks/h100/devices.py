"""Training batch norm on many H100s. The counts are those of one."""

import itertools
from functools import partial

import flax.linen as nn
import jax
from jax.sharding import PartitionSpec as P

from benchmarks import in_jax
from benchmarks.cases import BatchNorm
from benchmarks.h100.compiler import WAYS, compile_on_mesh
from benchmarks.h100.layers import Counts, arguments
from jaxnorm.layers import linen

HEADER = [
    "Sharded axis",
    "Devices",
    "Declared by",
    "Mask",
    "Passes",
    "Kernels",
    "Collectives",
    "Largest, for each channel",
]
HEADER += ["Flax's passes", "Kernels", "Collectives"]
AXES = ["batch", "height", "width", "channels"]


def cases():
    under_jit = itertools.product(AXES, WAYS, [False], [8])
    masked = itertools.product(AXES[:2], WAYS[:1], [True], [8])
    named = itertools.product(AXES[:1], ["shard_map"], [False, True], [8])
    return [*under_jit, *masked, *named, *itertools.product(AXES[:1], WAYS[:1], [False], [64, 128, 512])]


def program(case, axis, how, count, layer):
    fixed, inputs = arguments(case)
    given = inputs[0], fixed, *inputs

    def spec(array):
        if array.ndim == 1:
            return P("devices") if axis == case.axis else P()
        return P(*[None] * axis, "devices")

    specs = jax.tree.map(spec, given)
    layer = partial(layer, axis_name="devices") if how == "shard_map" else layer
    function = partial(in_jax.layer_of, case, partial(in_jax.flax_batch_norm, layer=layer))
    if how == "shard_map":
        function = jax.shard_map(function, in_specs=specs[1:], out_specs=specs[0])
    return compile_on_mesh(in_jax.both_ways(function, apart=True), given, specs, how, count)


def measure(options):
    name, how, has_mask, count = options
    case = BatchNorm((128 * count, 256, 56, 56), True, "bfloat16", "masked" if has_mask else "alone")
    ours, flax = (program(case, AXES.index(name), how, count, layer) for layer in (linen.BatchNorm, nn.BatchNorm))
    counts, flax_counts = (Counts.of(p, arguments(case)[1][0], count) for p in (ours, flax))
    largest = max((collective.values for collective in ours.collectives), default=0) / case.shape[1]
    row = [name, count, how, "yes" * has_mask, counts.passes, counts.kernels, len(ours.collectives), round(largest)]
    row += [flax_counts.passes, flax_counts.kernels, len(flax.collectives)]
    bounds = {
        "8.2 passes": counts.passes <= 8.2,
        "only all-reduces": all(c.kind == "all-reduce" for c in ours.collectives),
        "4 values from each device, or from 64": largest <= 4 * min(count, 64),
    }
    if name != "batch":
        return row, bounds
    return row, bounds | {
        "one all-reduce each way, and one more above 64 devices": len(ours.collectives) == 2 + (count > 64)
    }
