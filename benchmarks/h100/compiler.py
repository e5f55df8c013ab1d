"""Compile for an H100 with XLA's GPU compiler, which needs no GPU, and count what the program would do."""

import dataclasses
import functools
import math
import re
import tempfile
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding

from benchmarks import hlo

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84942979072
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
}
"""
# 132 cores of 128 lanes at 1.98 GHz, over 3.35 TB/s.
INSTRUCTIONS_PER_BYTE = 10
WAYS = ["automatic mesh", "explicit mesh", "in_shardings"]


@functools.cache
def devices(count=8):
    return topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x{count // 8}x8").devices


def on_one_device(tree):
    sharding = jax.sharding.SingleDeviceSharding(devices()[0])
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


@dataclasses.dataclass
class Program:
    """What one device does."""

    kernels: list[hlo.Kernel]
    instructions: list[int]  # For each kernel, over all its threads.
    collectives: list[hlo.Collective]
    temporary_bytes: int

    @property
    def bytes(self):
        return sum(kernel.bytes for kernel in self.kernels)

    @property
    def cost(self):
        """Bytes, with each kernel charged for its arithmetic instead where its memory traffic cannot hide that."""
        pairs = zip(self.kernels, self.instructions, strict=True)
        return sum(max(kernel.bytes, count / INSTRUCTIONS_PER_BYTE) for kernel, count in pairs)


def compile_for_h100(function, *arguments, count_instructions=True, **jit_options):
    lowered = jax.jit(function, **jit_options).trace(*arguments).lower(lowering_platforms=("cuda",))
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": ".*"} if count_instructions else None)
        executed = _executed_instructions(Path(folder))
    text = compiled.as_text()
    kernels = hlo.kernels(text)
    instructions = [executed.get(kernel.name, 0) for kernel in kernels]  # Copies and library calls have no PTX.
    return Program(kernels, instructions, hlo.collectives(text), compiled.memory_analysis().temp_size_in_bytes)


def compile_on_mesh(function, arguments, specs, how, count=8):
    """For arguments that are sharded over the axis "devices" as `specs` say, in one of the `WAYS`."""
    kind = AxisType.Explicit if how == "explicit mesh" else AxisType.Auto
    mesh = Mesh(np.array(devices(count)), ("devices",), axis_types=(kind,))
    shardings = jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs)
    if how == "in_shardings":
        return compile_for_h100(function, *arguments, count_instructions=False, in_shardings=shardings)
    placed = jax.tree.map(
        lambda a, sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments, shardings
    )
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return compile_for_h100(function, *placed, count_instructions=False)


def _executed_instructions(dump):
    ptx = "".join(path.read_text() for path in dump.glob("*.ptx"))
    bodies = dict(re.findall(r"\.entry (\w+)\(.*?^\{(.*?)^\}$(?=\s*(?:\.|//|\Z))", ptx, re.DOTALL | re.MULTILINE))
    launches = "".join(path.read_text() for path in dump.glob("*thunk_sequence.txt"))
    launch = r"kernel=(\w+), profile_annotation=([^,]+), launch dimensions=blocks: \{(.*?)\}, threads/block: \{(.*?)\}"
    return {
        name: _per_thread(bodies[symbol]) * math.prod(map(int, f"{blocks},{threads}".split(",")))
        for symbol, name, blocks, threads in re.findall(launch, launches)
    }


def _per_thread(ptx):
    """PTX instructions that one thread runs, if it takes both sides of every branch."""
    lines = [line.strip() for line in ptx.splitlines()]
    runs = [int(line.endswith(";") and not line.startswith((".", "ld.param", "cvta"))) for line in lines]
    for end, line in enumerate(lines):
        label = re.search(r"bra(?:\.uni)?\s+(\S+);", line)
        if label and (start := lines.index(f"{label[1]}:")) < end:
            trips = _trips("\n".join(lines[:start]), "\n".join(lines[start : end + 1]))
            runs[start : end + 1] = [count * trips for count in runs[start : end + 1]]
    return sum(runs)


def _trips(before, loop):
    """How often a loop runs, from the counter that it steps and compares with a constant. 1 for any other jump back."""
    for relation, counter, limit in reversed(re.findall(r"setp\.(\w+)\.\w+\s+%p\d+, (%\w+), (-?\d+);", loop)):
        step = re.search(rf"add\.\w+\s+(%\w+), {counter}, (-?\d+);", loop)
        source = re.search(rf"add\.\w+\s+{counter}, (%\w+), (-?\d+);", loop)
        register, stride, lag = (source[1], source[2], 0) if source else (counter, step and step[2], 1)
        first = re.findall(rf"mov\.\w+\s+{register}, (-?\d+);", before)
        if stride and first and relation in ("lt", "gt", "ne", "eq"):
            return math.ceil((int(limit) - int(first[-1])) / int(stride)) + lag
    return 1
