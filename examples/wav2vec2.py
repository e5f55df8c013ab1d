"""Run wav2vec2's convolutional feature encoder on jaxnorm, and give a padded batch the features of each clip alone.

Its first layer normalizes each channel over time. PyTorch's group norm takes no mask, so there the padding changes
every feature of a short clip. The weights are those of `facebook/wav2vec2-base-960h`.
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from transformers import Wav2Vec2Model

import jaxnorm

RATE = 16_000


def encode(weights, strides, audio, lengths):
    """Features of shape (clips, channels, frames), and each clip's number of frames."""
    x = audio[:, None]
    for layer, stride in enumerate(strides):
        kernel = weights[f"conv_layers.{layer}.conv.weight"]
        x = jax.lax.conv(x, kernel, [stride], "VALID", precision="highest")
        lengths = (lengths - kernel.shape[-1]) // stride + 1
        if layer == 0:
            mask = jnp.arange(x.shape[-1]) < lengths[:, None, None]
            scale, offset = (weights[f"conv_layers.0.layer_norm.{name}"] for name in ("weight", "bias"))
            x = jaxnorm.group_norm(x, len(kernel), scale=scale, offset=offset, axis=1, mask=mask)
        x = jax.nn.gelu(x, approximate=False)
    return x, lengths


def clip(seconds, pitch):
    """A gliding tone with overtones and noise, scaled as the model expects."""
    time = np.arange(int(seconds * RATE)) / RATE
    sound = sum(np.sin(2 * np.pi * pitch * k * time * (1 + time / 10)) / k for k in range(1, 9))
    sound += np.random.default_rng(pitch).normal(0, 0.1, time.shape)
    return np.float32((sound - sound.mean()) / sound.std())


def difference(got, wanted):
    return float(np.abs(np.asarray(got) - np.asarray(wanted)).max() / np.abs(np.asarray(wanted)).max())


def main():
    model = Wav2Vec2Model.from_pretrained("facebook/wav2vec2-base-960h").requires_grad_(False)
    weights = {name: value.numpy() for name, value in model.feature_extractor.state_dict().items()}

    def in_jaxnorm(audio, lengths):
        return jax.jit(encode, static_argnums=1)(weights, tuple(model.config.conv_stride), audio, np.array(lengths))

    def in_pytorch(audio):
        return model.feature_extractor.eval()(torch.tensor(audio)).detach().numpy()

    long, short = clip(3, 120), clip(1, 210)
    alone, (frames,) = in_jaxnorm(short[None], [len(short)])
    pytorch_alone = in_pytorch(short[None])
    batch = np.stack([long, np.pad(short, (0, len(long) - len(short)))])
    padded, _ = in_jaxnorm(batch, [len(long), len(short)])

    port, ours = difference(alone, pytorch_alone), difference(padded[1:, :, :frames], alone)
    theirs = difference(in_pytorch(batch)[1:, :, :frames], pytorch_alone)
    print("Largest difference, relative to the largest feature:")
    print(f"  one clip, jaxnorm against PyTorch:               {port:.1e}")
    print(f"  in a padded batch against alone, with a mask:    {ours:.1e}")
    print(f"  in a padded batch against alone, in PyTorch:     {theirs:.1e}")
    assert max(port, ours) < 1e-4 < theirs


if __name__ == "__main__":
    main()
