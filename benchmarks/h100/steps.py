"""Whole training steps on one H100, convolutions included."""

from functools import partial

import flax.linen as nn
import jax

from benchmarks import models
from benchmarks.h100.compiler import compile_for_h100, on_one_device
from benchmarks.in_jax import our_lrn, plain_lrn
from jaxnorm.layers import linen

HEADER = ["Batch of 128", "GB moved", "Kernels", "Temporaries, GB", "Peer's GB moved", "Kernels", "Temporaries, GB"]


def cases():
    return [("AlexNet", "float32"), ("AlexNet", "bfloat16"), ("ResNet-50", "bfloat16")]


def measure(options):
    name, dtype = options
    if name == "AlexNet":
        size, pair = 227, [models.AlexNet(lrn, dtype) for lrn in (our_lrn, plain_lrn)]
    else:
        size, pair = 224, [models.ResNet(layer, 50, dtype) for layer in (linen.BatchNorm, nn.BatchNorm)]
    images = jax.ShapeDtypeStruct((128, size, size, 3), dtype)
    arguments = on_one_device((jax.eval_shape(pair[0].init, jax.random.key(0), images), images))
    ours, peer = (compile_for_h100(partial(models.step, model), *arguments, count_instructions=False) for model in pair)
    row = [
        f"{name}, {dtype}",
        *(n for p in (ours, peer) for n in (p.bytes / 1e9, len(p.kernels), p.temporary_bytes / 1e9)),
    ]
    return row, {
        "fewer bytes": ours.bytes < peer.bytes,
        "no more kernels": len(ours.kernels) <= len(peer.kernels),
        "no more memory": ours.temporary_bytes <= peer.temporary_bytes,
    }
