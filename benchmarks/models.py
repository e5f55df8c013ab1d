"""Whole training steps, since a layer that wins alone can lose between convolutions."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.in_jax import compiled, our_lrn, plain_lrn
from benchmarks.report import table
from benchmarks.timing import check_agreement, race
from jaxnorm.layers import linen


class AlexNet(nn.Module):
    lrn: Callable

    @nn.compact
    def __call__(self, x):
        pool = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))
        for conv in (nn.Conv(96, (11, 11), 4, "VALID"), nn.Conv(256, (5, 5))):
            x = pool(self.lrn(nn.relu(conv(x)), 2, 1.0, 1e-4 / 5, 0.75, (3,)))
        for features in (384, 384, 256):
            x = nn.relu(nn.Conv(features, (3, 3))(x))
        x = pool(x).reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(nn.Dense(4096)(x))
        return nn.Dense(1000)(x)


class ResNet18(nn.Module):
    batch_norm: Callable

    @nn.compact
    def __call__(self, x):
        def conv_norm(x, features, size, stride):
            x = nn.Conv(features, (size, size), stride, use_bias=False)(x)
            return self.batch_norm(use_running_average=False)(x)

        x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for features in (64, 64, 128, 128, 256, 256, 512, 512):
            stride = 1 if features == x.shape[-1] else 2
            y = conv_norm(nn.relu(conv_norm(x, features, 3, stride)), features, 3, 1)
            x = nn.relu(y + (x if stride == 1 else conv_norm(x, features, 1, stride)))
        return nn.Dense(1000)(x.mean((1, 2)))


def training_step(model, images):
    def step(variables, images):
        def loss(params):
            logits, state = model.apply({**variables, "params": params}, images, mutable="batch_stats")
            return -jnp.trace(nn.log_softmax(logits)) / len(images), state

        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        return [
            value,
            *jax.tree.leaves((jax.tree.map(lambda p, g: p - 0.01 * g, variables["params"], gradients), state)),
        ]

    return compiled(step, jax.jit(model.init)(jax.random.key(0), images), images)


def run():
    rows = []
    for name, size, peer, ours, theirs in [
        ("AlexNet", 227, "plain JAX", AlexNet(our_lrn), AlexNet(plain_lrn)),
        ("ResNet-18", 224, "Flax", ResNet18(linen.BatchNorm), ResNet18(nn.BatchNorm)),
    ]:
        images = jnp.asarray(np.random.default_rng(0).standard_normal((16, size, size, 3), np.float32))
        contestants = {"jaxnorm": training_step(ours, images), peer: training_step(theirs, images)}
        check_agreement(contestants, 5e-2)
        seconds = race({key: contestant.run for key, contestant in contestants.items()})
        memory = contestants["jaxnorm"].temporary_bytes / contestants[peer].temporary_bytes
        rows.append([name, round(seconds["jaxnorm"] * 1e3), peer, seconds[peer] / seconds["jaxnorm"], memory])
    header = ["Batch of 16", "ms", "Peer", "Times as fast", "Temporaries, against the peer's"]
    return "## A whole training step\n\n" + table(header, rows)
