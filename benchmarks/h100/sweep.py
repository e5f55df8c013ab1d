"""Single layers of drawn shapes on eight H100s, with the batch sharded. XLA's choices jump with the shape."""

import itertools
from functools import partial

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from benchmarks import in_jax
from benchmarks.cases import BatchNorm, Norm
from benchmarks.h100.compiler import WAYS, compile_on_mesh
from benchmarks.h100.layers import Counts, arguments

HEADER = ["Norm", "Case", "Declared by", "Passes", "Collectives", "Flax's passes", "Collectives"]
NAMED = [
    ("group", (256, 64, 56, 56)),
    ("group", (128, 512, 28, 28)),
    ("group", (96, 192, 48, 40)),
    ("RMS", (8, 4096, 2048)),
    ("layer", (64, 768, 197)),
]
VALUES = 2**26  # At least this many in a drawn shape: 16 MiB on each device.


def cases(seed=0):
    rng = np.random.default_rng(seed)

    def drawn(kind):
        if kind in ("layer", "RMS"):
            example = 128 * int(rng.integers(3, 41)), int(rng.integers(100, 3000))
        else:
            example = 32 * int(rng.integers(2, 25)), *map(int, rng.integers(14, 100, 2))
        return kind, (8 * int(np.ceil(VALUES * rng.uniform(1, 4) / np.prod(example) / 8)), *example)

    shapes = NAMED + [drawn(kind) for kind in ("batch", "group", "instance", "layer", "RMS") for _ in range(5)]
    layers = [BatchNorm(s, True, "bfloat16") if k == "batch" else Norm(s, True, "bfloat16", k) for k, s in shapes]
    return list(zip(layers, itertools.cycle(WAYS)))


def measure(options):
    case, how = options
    fixed, inputs = arguments(case)
    given = inputs[0], fixed, *inputs
    specs = jax.tree.map(lambda array: P("devices") if array.ndim > 1 else P(), given)
    programs = [
        compile_on_mesh(in_jax.both_ways(partial(in_jax.layer_of, case, function), apart=True), given, specs, how)
        for function in in_jax.FUNCTIONS[type(case)].values()
    ]
    ours, flax = (Counts.of(program, inputs[0], 8).passes for program in programs)
    kind = case.kind if isinstance(case, Norm) else "batch"
    row = [kind, case, how, ours, len(programs[0].collectives), flax, len(programs[1].collectives)]
    most = 7.4 if kind in ("layer", "RMS") else 8.4
    if case.shape == (64, 768, 197):  # Each device has too few rows for blocks of 197, and no other length fits.
        most = round(flax, 1)
    return row, {f"{most} passes": ours <= most, "no more collectives than Flax": row[4] <= row[6]}
