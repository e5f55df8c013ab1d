"""Training batch norm on eight H100s. The counts are those of one."""

import itertools
from functools import partial

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks import in_jax
from benchmarks.cases import BatchNorm
from benchmarks.h100.compiler import compile_for_h100, devices
from benchmarks.h100.layers import Counts, arguments
from jaxnorm.layers import linen

HEADER = ["Sharded axis", "Declared by", "Mask", "Passes", "Kernels", "Collectives", "Largest, for each channel"]
HEADER += ["Flax's passes", "Kernels", "Collectives"]
AXES = ["batch", "height", "width", "channels"]


def cases():
    under_jit = itertools.product(AXES, ["automatic mesh", "explicit mesh", "in_shardings"], [False])
    masked = itertools.product(AXES[:2], ["automatic mesh"], [True])
    return [*under_jit, *masked, ("batch", "shard_map", False), ("batch", "shard_map", True)]


def program(case, axis, how, layer):
    kind = AxisType.Explicit if how == "explicit mesh" else AxisType.Auto
    mesh = Mesh(np.array(devices()), ("devices",), axis_types=(kind,))
    fixed, inputs = arguments(case)
    given = inputs[0], fixed, *inputs

    def spec(array):
        if array.ndim == 1:
            return P("devices") if axis == case.axis else P()
        return P(*[None] * axis, "devices")

    specs = jax.tree.map(spec, given)
    shardings = jax.tree.map(lambda array: NamedSharding(mesh, spec(array)), given)
    layer = partial(layer, axis_name="devices") if how == "shard_map" else layer
    function = partial(in_jax.layer_of, case, partial(in_jax.flax_batch_norm, layer=layer))
    if how == "in_shardings":
        return compile_for_h100(in_jax.both_ways(function, apart=True), *given, in_shardings=shardings)
    if how == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=specs[1:], out_specs=specs[0])
    placed = jax.tree.map(
        lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), given, shardings
    )
    return compile_for_h100(in_jax.both_ways(function, apart=True), *placed)


def measure(options):
    name, how, has_mask = options
    case = BatchNorm((1024, 256, 56, 56), True, "bfloat16", "masked" if has_mask else "alone")
    ours, flax = (program(case, AXES.index(name), how, layer) for layer in (linen.BatchNorm, nn.BatchNorm))
    counts, flax_counts = (Counts.of(p, arguments(case)[1][0], len(devices())) for p in (ours, flax))
    largest = max((collective.values for collective in ours.collectives), default=0) / case.shape[1]
    row = [name, how, "yes" * has_mask, counts.passes, counts.kernels, len(ours.collectives), round(largest)]
    row += [flax_counts.passes, flax_counts.kernels, len(flax.collectives)]
    bounds = {
        "8.2 passes": counts.passes <= 8.2,
        "only all-reduces": all(c.kind == "all-reduce" for c in ours.collectives),
    }
    if how == "shard_map":
        return row, bounds | {
            "one all-reduce each way": len(ours.collectives) == 2,
            "4 values from each device": largest <= 32,
        }
    return row, bounds | {"only sums move": largest <= 4}
