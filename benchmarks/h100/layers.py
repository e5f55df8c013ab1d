"""Single layers on one H100, each held to a bound."""

import dataclasses
import itertools
import math
from functools import partial

import jax

from benchmarks import in_jax
from benchmarks.cases import ALEXNET, DTYPES, GOOGLENET, LAYOUTS, RESNET50, BatchNorm, Lrn, Norm, norm_cases
from benchmarks.h100.compiler import compile_for_h100, on_one_device

HEADER = [
    "Case",
    "Passes",
    "Cost",
    "Kernels",
    "Instructions",
    "Temporaries",
    "Forward alone",
    "Peer's passes",
    "Cost",
    "Kernels",
    "Temporaries",
]


def cases():
    lrn, batch_norm = [], []
    for last, dtype in itertools.product(LAYOUTS, DTYPES):
        second = partial(Lrn, (256, *ALEXNET[1]), last, dtype)
        lrn += [Lrn((256, *layer), last, dtype) for layer in (*ALEXNET, GOOGLENET[1])]
        lrn += [second(beta=0.6), second(beta=0.6, radius=1), *(second(radius=radius) for radius in (5, 16, 64))]
        lrn += [Lrn((256, *GOOGLENET[0]), last, dtype, radius, within_channel=True) for radius in (1, 2)]
        batch_norm += [BatchNorm((256, *shape[1:]), last, dtype) for shape in RESNET50]
        batch_norm += [BatchNorm((256, *RESNET50[2][1:]), last, dtype, kind) for kind in ("relu", "masked")]
    norms = list(norm_cases(batch=16))
    return {
        "LRN": lrn,
        "Training batch norm": batch_norm,
        "Layer and RMS norm": [case for case in norms if case.kind in ("layer", "RMS")],
        "Group and instance norm": [case for case in norms if case.kind in ("group", "instance")],
    }


def arguments(case):
    """The types of what is fixed, and of what gets a gradient."""
    x, channel = jax.ShapeDtypeStruct(case.stored_shape, case.dtype), jax.ShapeDtypeStruct(case.shape[1:2], "float32")
    if isinstance(case, Lrn):
        return (), [x]
    if isinstance(case, Norm):
        return (), [x, channel] if case.kind == "RMS" else [x, channel, channel]
    mask = jax.ShapeDtypeStruct([1 if axis == case.axis else size for axis, size in enumerate(x.shape)], bool)
    return (channel, channel, mask if case.kind == "masked" else None), [x, channel, channel]


@dataclasses.dataclass
class Counts:
    """In units of x: its bytes, or for instructions its values."""

    passes: float
    cost: float
    kernels: int
    instructions: int
    temporaries: float

    @classmethod
    def of(cls, program, x, devices=1):
        values = math.prod(x.shape) // devices
        size = values * x.dtype.itemsize
        instructions = round(sum(program.instructions) / values)
        return cls(
            program.bytes / size,
            program.cost / size,
            len(program.kernels),
            instructions,
            program.temporary_bytes / size,
        )


def count(case, function, backward=True):
    fixed, inputs = on_one_device(arguments(case))
    layer = partial(in_jax.layer_of, case, function)
    program = (
        compile_for_h100(in_jax.both_ways(layer, apart=True), inputs[0], fixed, *inputs)
        if backward
        else compile_for_h100(layer, fixed, *inputs)
    )
    return Counts.of(program, inputs[0])


def measure(case):
    """A row of the table, and the bounds that it is held to, each with whether it holds."""
    ours, peer = (count(case, function) for function in in_jax.FUNCTIONS[type(case)].values())
    forward = count(case, in_jax.FUNCTIONS[type(case)]["jaxnorm"], backward=False).passes
    row = [case, *dataclasses.astuple(ours), forward, peer.passes, peer.cost, peer.kernels, peer.temporaries]
    if isinstance(case, Lrn):
        most = 2.1 if case.radius <= 16 else 4.1
        return row, _lrn_bounds(case, ours, peer) | {f"a forward of {most} passes": forward <= most}
    if isinstance(case, BatchNorm):
        is_narrow = case.dtype == "bfloat16"
        if case.kind == "masked":
            most = 8.25 if is_narrow and not case.channels_last else 8.2
            return row, {f"{most} passes": ours.passes <= most}
        # The sample takes up to three kernels, and finishing two sums at once saves two.
        kernels = peer.kernels + (case.channels_last and not is_narrow)
        return row, {"8.15 passes": ours.passes <= 8.15, f"{kernels} kernels": ours.kernels <= kernels}
    if case.kind in ("group", "instance"):
        return row, {"8.2 passes": ours.passes <= 8.2, "a forward of 3.2 passes": forward <= 3.2}
    kernels = 2 if math.prod(case.stored_shape[:-1]) == 1 else 1  # XLA does not fuse the norm of a lone row.
    after_a_product = count(case, lambda case, x, *rest: in_jax.our_norm(case, x * x, *rest), backward=False)
    bounds = {f"a forward of {kernels} kernels, with the product before it": after_a_product.kernels <= kernels}
    if case.is_decoding:
        return row, bounds
    frozen = count(case, lambda case, x, *rest: in_jax.our_norm(case, x, *jax.lax.stop_gradient(rest))).passes
    bare = count(case, lambda case, x, *_: in_jax.our_norm(case, x, None)).passes
    row[0] = f"{case} (frozen {frozen:.2f}, no parameters {bare:.2f})"
    return row, bounds | {"7.2 passes": ours.passes <= 7.2, "5.1 frozen": frozen <= 5.1, "6.2 with none": bare <= 6.2}


def _lrn_bounds(case, ours, peer):
    is_narrow = case.dtype == "bfloat16"
    if case.within_channel:
        return {"no more passes than plain JAX": ours.passes <= peer.passes}
    if case.radius > 16:
        return {
            "half a pass more than plain JAX, at less cost": ours.passes <= peer.passes + 0.5 and ours.cost < peer.cost
        }
    if case.radius > 2 or (is_narrow and case.radius == 2 and case.beta == 0.6):
        most = 10.1 if is_narrow else 8.1
        return {f"{most} passes": ours.passes <= most}
    return {
        "5.1 passes in 2 kernels, with no temporary": ours.passes <= 5.1
        and ours.kernels == 2
        and ours.temporaries < 0.01
    }
