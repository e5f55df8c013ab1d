"""Whole training steps, since a layer that wins alone can lose between convolutions."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.architectures import AlexNet, ResNet, step
from benchmarks.in_jax import compiled, our_lrn, plain_lrn
from benchmarks.report import table
from benchmarks.timing import check_agreement, race
from jaxnorm.layers import linen


def training_step(model, images):
    return compiled(partial(step, model), jax.jit(model.init)(jax.random.key(0), images), images)


def run():
    rows = []
    for name, size, peer, ours, theirs in [
        ("AlexNet", 227, "plain JAX", AlexNet(our_lrn), AlexNet(plain_lrn)),
        ("ResNet-18", 224, "Flax", ResNet(linen), ResNet(nn)),
    ]:
        images = jnp.asarray(np.random.default_rng(0).standard_normal((16, size, size, 3), np.float32))
        contestants = {"jaxnorm": training_step(ours, images), peer: training_step(theirs, images)}
        check_agreement(contestants, 5e-2)
        seconds = race({key: contestant.run for key, contestant in contestants.items()})
        memory = contestants["jaxnorm"].temporary_bytes / contestants[peer].temporary_bytes
        rows.append([name, round(seconds["jaxnorm"] * 1e3), peer, seconds[peer] / seconds["jaxnorm"], memory])
    header = ["Batch of 16", "ms", "Peer", "Times as fast", "Temporaries, against the peer's"]
    return "## A whole training step\n\n" + table(header, rows)
