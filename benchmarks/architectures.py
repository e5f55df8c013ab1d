"""Small models of the common kinds. Each takes its norms from `layers`: jaxnorm's linen module, or Flax's own."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp


class Model(nn.Module):
    layers: object
    dtype: object = None

    def dense(self, features, **options):
        return nn.DenseGeneral(features, dtype=self.dtype, **options)

    def attend(self, x, head_size, query_key_norm=lambda x: x):
        query, key, value = (self.dense((x.shape[-1] // head_size, head_size))(x) for _ in range(3))
        heads = nn.dot_product_attention(query_key_norm(query), query_key_norm(key), value)
        return self.dense(x.shape[-1], axis=(-2, -1))(heads)

    def perceptron(self, x):
        return self.dense(x.shape[-1])(nn.gelu(self.dense(4 * x.shape[-1])(x)))


class Decoder(Model):
    """As in Qwen 3: RMS norm before each branch of the residual stream, and on the queries and keys."""

    constrain: Callable = lambda x: x

    @nn.compact
    def __call__(self, x):
        def norm(x):
            return self.layers.RMSNorm(dtype=self.dtype)(x)

        for _ in range(3):
            x = self.constrain(x + self.attend(norm(x), 128, norm))
            gate, up = (self.dense(3 * x.shape[-1], use_bias=False)(y) for y in [norm(x)] * 2)
            x = self.constrain(x + self.dense(x.shape[-1], use_bias=False)(nn.silu(gate) * up))
        return self.dense(1024)(norm(x))


class ViT(Model):
    @nn.compact
    def __call__(self, images):
        norm = partial(self.layers.LayerNorm, dtype=self.dtype)
        x = nn.Conv(768, (16, 16), 16, dtype=self.dtype)(images).reshape(len(images), -1, 768)
        for _ in range(3):
            x += self.attend(norm()(x), 64)
            x += self.perceptron(norm()(x))
        return self.dense(1000)(norm()(x).mean(1))


class DiT(Model):
    """Layer norm with no parameters, then a gain and a shift for each example."""

    @nn.compact
    def __call__(self, x):
        condition = nn.silu(x[:, :1])

        def modulated(x):
            y = self.layers.LayerNorm(use_scale=False, use_bias=False, dtype=self.dtype)(x)
            return y * (1 + self.dense(x.shape[-1])(condition)) + self.dense(x.shape[-1])(condition)

        x = self.dense(1152)(x)
        for _ in range(3):
            x += self.dense(x.shape[-1])(condition) * self.attend(modulated(x), 72)
            x += self.dense(x.shape[-1])(condition) * self.perceptron(modulated(x))
        return self.dense(16)(modulated(x))


class UNet(Model):
    """Residual blocks of group norm, SiLU and convolution, at two sizes."""

    @nn.compact
    def __call__(self, x):
        conv = partial(nn.Conv, kernel_size=(3, 3), dtype=self.dtype)

        def step(x, features):
            return conv(features)(nn.silu(self.layers.GroupNorm(32, dtype=self.dtype)(x)))

        def block(x, features):
            skip = x if x.shape[-1] == features else conv(features, kernel_size=(1, 1))(x)
            return skip + step(step(x, features), features)

        outer = block(conv(128)(x), 128)
        inner = block(conv(128, strides=2)(outer), 256)
        x = block(jnp.concatenate([outer, inner.repeat(2, 1).repeat(2, 2)], -1), 128)
        return step(x, 4)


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


class ResNet(Model):
    depth: int = 18  # Or 50.

    @nn.compact
    def __call__(self, x):
        def conv_norm(x, features, size, stride=1):
            x = nn.Conv(features, (size, size), stride, use_bias=False, dtype=self.dtype)(x)
            return self.layers.BatchNorm(use_running_average=False, dtype=self.dtype)(x)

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


# The model, and each device's input.
MODELS = {
    "Decoder": (Decoder, (8, 512, 2048)),
    "ViT": (ViT, (64, 224, 224, 3)),
    "DiT": (DiT, (32, 256, 16)),
    "U-Net": (UNet, (32, 64, 64, 4)),
    "ResNet-50": (partial(ResNet, depth=50), (128, 224, 224, 3)),
    "AlexNet": (AlexNet, (128, 227, 227, 3)),
}


def step(model, variables, images):
    """The loss, and the variables after one step of training."""

    def loss(params):
        logits, state = model.apply({**variables, "params": params}, images, mutable="batch_stats")
        return -nn.log_softmax(logits)[..., 0].astype(jnp.float32).mean(), state

    (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
    params = jax.tree.map(lambda p, g: p - 0.01 * g, variables["params"], gradients)
    return [value, *jax.tree.leaves((params, state))]
