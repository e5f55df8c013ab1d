"""Whole training steps on one H100 and on eight, beside the same model with Flax's norms or plain JAX's LRN."""

import itertools
from functools import partial

import flax.linen as nn
import jax
from jax.sharding import PartitionSpec as P

from benchmarks import architectures
from benchmarks.architectures import MODELS
from benchmarks.h100.compiler import WAYS, compile_for_h100, compile_on_mesh, on_one_device
from benchmarks.in_jax import our_lrn, plain_lrn
from jaxnorm.layers import linen

HEADER = ["Model", "Devices", "GB moved", "Share of the peer's", "Temporaries, GB", "Share of the peer's"]
HEADER += ["Kernels", "Peer's", "Collectives", "Peer's"]
ONE, FEATURES = "one", "eight, features sharded"
# The most bytes and memory, as shares of the peer's, where that is not 1. docs/compiled.md explains those above 1.
BOUNDS = {"Decoder": (0.98, 1), "U-Net": (0.87, 1), "ViT": (1, 1.01), "DiT": (1.04, 1.02), FEATURES: (1, 1)}


def cases():
    with_norms = itertools.product(list(MODELS)[:-1], [ONE, *WAYS], ["bfloat16"])
    return [*with_norms, ("Decoder", FEATURES, "bfloat16"), ("AlexNet", ONE, "float32"), ("AlexNet", ONE, "bfloat16")]


def program(model, shape, how):
    x = jax.ShapeDtypeStruct((shape[0] * (1 if how == ONE else 8), *shape[1:]), model.dtype)
    arguments = jax.eval_shape(model.init, jax.random.key(0), x), x
    if how == ONE:
        return compile_for_h100(partial(architectures.step, model), *on_one_device(arguments), count_instructions=False)
    spec = P("devices")
    if how == FEATURES:
        spec, how = P(None, None, "devices"), "automatic mesh"
        model = model.clone(constrain=partial(jax.lax.with_sharding_constraint, shardings=spec))
    specs = jax.tree.map(lambda _: P(), arguments[0]), spec
    return compile_on_mesh(partial(architectures.step, model), arguments, specs, how)


def measure(options):
    name, how, dtype = options
    model, shape = MODELS[name]
    norms = (our_lrn, plain_lrn) if name == "AlexNet" else (linen, nn)
    ours, peer = (program(model(norm, dtype), shape, how) for norm in norms)
    shares = ours.bytes / peer.bytes, ours.temporary_bytes / peer.temporary_bytes
    row = [name + ", float32" * (dtype == "float32"), f"eight, {how}" if how in WAYS else how]
    row += [ours.bytes / 1e9, f"{shares[0]:.3f}", ours.temporary_bytes / 1e9, f"{shares[1]:.3f}"]
    row += [len(ours.kernels), len(peer.kernels), len(ours.collectives), len(peer.collectives)]
    most = BOUNDS.get(how) or BOUNDS.get(name, (1, 1))
    bounds = {
        f"{most[0]} of the peer's bytes": round(shares[0], 2) <= most[0],
        f"{most[1]} of the peer's memory": round(shares[1], 2) <= most[1],
    }
    if how == ONE and name in ("AlexNet", "ResNet-50"):
        bounds["fewer bytes, and no more kernels or memory"] = shares[0] < 1 and shares[1] <= 1 and row[6] <= row[7]
    return row, bounds
