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
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        pool = partial(nn.max_pool, window_shape=(3, 3), strides=(2, 2))
        Conv, Dense = partial(nn.Conv, dtype=self.dtype), partial(nn.Dense, dtype=self.dtype)
        for conv in (Conv(96, (11, 11), 4, "VALID"), Conv(256, (5, 5))):
            x = pool(self.lrn(nn.relu(conv(x)), 2, 1.0, 1e-4 / 5, 0.75, (3,)))
        for features in (384, 384, 256):
            x = nn.relu(Conv(features, (3, 3))(x))
        x = pool(x).reshape(len(x), -1)
        for _ in range(2):
            x = nn.relu(Dense(4096)(x))
        return Dense(1000)(x)


class ResNet(nn.Module):
    batch_norm: Callable
    depth: int = 18  # Or 50.
    dtype: object = None

    @nn.compact
    def __call__(self, x):
        def conv_norm(x, features, size, stride=1):
            x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return self.batch_norm(use_running_average=False, dtype=self.dtype)(x)

        x = nn.max_pool(nn.relu(conv_norm(x, 64, 7, 2)), (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate((2, 2, 2, 2) if self.depth == 18 else (3, 4, 6, 3)):
            for block in range(blocks):
                features, stride = 64 * 2**stage, 2 if stage and not block else 1
                if self.depth == 18:
                    y = conv_norm(nn.relu(conv_norm(x, features, 3, stride)), features, 3)
                else:
                    y = nn.relu(conv_norm(nn.relu(conv_norm(x, features, 1)), features, 3, stride))
                    y = conv_norm(y, 4 * features, 1)
                x = nn.relu(y + (x if x.shape == y.shape else conv_norm(x, y.shape[-1], 1, stride)))
        return nn.Dense(1000, dtype=self.dtype)(x.mean((1, 2)))


def step(model, variables, images):
    def loss(params):
        logits, state = model.apply({**variables, "params": params}, images, mutable="batch_stats")
        return -jnp.trace(nn.log_softmax(logits)) / len(images), state

    (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
    params = jax.tree.map(lambda p, g: p - 0.01 * g, variables["params"], gradients)
    return [value, *jax.tree.leaves((params, state))]


def training_step(model, images):
    return compiled(partial(step, model), jax.jit(model.init)(jax.random.key(0), images), images)


def run():
    rows = []
    for name, size, peer, ours, theirs in [
        ("AlexNet", 227, "plain JAX", AlexNet(our_lrn), AlexNet(plain_lrn)),
        ("ResNet-18", 224, "Flax", ResNet(linen.BatchNorm), ResNet(nn.BatchNorm)),
    ]:
        images = jnp.asarray(np.random.default_rng(0).standard_normal((16, size, size, 3), np.float32))
        contestants = {"jaxnorm": training_step(ours, images), peer: training_step(theirs, images)}
        check_agreement(contestants, 5e-2)
        seconds = race({key: contestant.run for key, contestant in contestants.items()})
        memory = contestants["jaxnorm"].temporary_bytes / contestants[peer].temporary_bytes
        rows.append([name, round(seconds["jaxnorm"] * 1e3), peer, seconds[peer] / seconds["jaxnorm"], memory])
    header = ["Batch of 16", "ms", "Peer", "Times as fast", "Temporaries, against the peer's"]
    return "## A whole training step\n\n" + table(header, rows)
