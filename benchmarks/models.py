"""Whole training steps, since a layer that wins alone can lose between convolutions."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.architectures import MODELS, AlexNet, ResNet, step
from benchmarks.in_jax import compiled, our_lrn, plain_lrn
from benchmarks.report import table
from benchmarks.timing import ROUNDS, check_agreement, race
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


def on_gpu(match, is_tiny):
    """The models of `make h100`, on one device."""
    rows = []
    for name, (model, shape) in MODELS.items():
        if match not in name:
            continue
        shape = (
            (2, *(min(size, 67 if name == "AlexNet" else 32) for size in shape[1:-1]), min(shape[-1], 128))
            if is_tiny
            else shape
        )
        x = jnp.asarray(np.random.default_rng(0).standard_normal(shape, np.float32), "bfloat16")
        norms = (our_lrn, plain_lrn) if name == "AlexNet" else (linen, nn)
        ours, peer = (training_step(model(norm, "bfloat16"), x) for norm in norms)
        # In 16 bits the gradients of a deep model differ by their rounding, so compare the losses.
        np.testing.assert_allclose(ours.run()[0], peer.run()[0], rtol=0.1)
        seconds, peer_seconds = race({"jaxnorm": ours.run, "peer": peer.run}, 1 if is_tiny else ROUNDS).values()
        rows.append([name, seconds * 1e3, peer_seconds / seconds, ours.temporary_bytes / peer.temporary_bytes])
    header = ["Model", "ms", "Times as fast as with Flax, or plain JAX", "Temporaries, against the peer's"]
    return "## Whole training steps, in bfloat16\n\n" + table(header, rows)
