"""Take a pretrained ResNet-18 made of Flax's own layers, and convert, export, fine-tune and recalibrate it.

The weights are `timm/resnet18.a1_in1k` from Hugging Face. Run it with `make port`.
"""

import collections
import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import optax
import torch
from flax import nnx
from huggingface_hub import hf_hub_download
from jax2onnx import to_onnx
from PIL import Image
from resnet18 import FIELDS, check, in_torch
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image
from tqdm import tqdm

from jaxnorm.layers.nnx import convert, recompute_statistics


class ConvNorm(nnx.Module):
    def __init__(self, weights, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, _, inputs, outputs = kernel.shape
        self.conv = nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(outputs, use_running_average=True, rngs=nnx.Rngs(0))
        self.conv.kernel[...] = kernel
        for variable, field in zip(
            (self.norm.mean, self.norm.var, self.norm.scale, self.norm.bias), FIELDS, strict=True
        ):
            variable[...] = weights[f"{norm}.{field}"]

    def __call__(self, x):
        return self.norm(self.conv(x))


class Block(nnx.Module):
    def __init__(self, weights, name):
        stride = 2 if f"{name}.downsample.0.weight" in weights else 1
        self.first = ConvNorm(weights, f"{name}.conv1", f"{name}.bn1", stride)
        self.second = ConvNorm(weights, f"{name}.conv2", f"{name}.bn2")
        self.skip = ConvNorm(weights, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else None

    def __call__(self, x):
        return nnx.relu(self.second(nnx.relu(self.first(x))) + (self.skip(x) if self.skip else x))


class ResNet18(nnx.Module):
    def __init__(self, weights):
        self.stem = ConvNorm(weights, "conv1", "bn1", 2)
        self.blocks = nnx.Sequential(*(Block(weights, f"layer{stage}.{i}") for stage in range(1, 5) for i in range(2)))
        self.head = nnx.Linear(512, 1000, rngs=nnx.Rngs(0))
        self.head.kernel[...], self.head.bias[...] = weights["fc.weight"].T, weights["fc.bias"]

    def __call__(self, x):
        # After a ReLU, zeros pad as well as any. jax2onnx would drop max_pool's own padding.
        x = jnp.pad(nnx.relu(self.stem(x)), [(0, 0), (1, 1), (1, 1), (0, 0)])
        x = nnx.max_pool(x, window_shape=(3, 3), strides=(2, 2))
        return self.head(self.blocks(x).mean((1, 2)))


def crops(count, seed, brightness=1.0):
    """Random crops of scikit-learn's two photographs, prepared as for ImageNet, and which of the two each is from."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    photographs = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]
    corners = rng.integers(0, (440, 227), (count, 2)).tolist()
    images = [
        photographs[n].resize((128, 128), box=(a, b, a + 200, b + 200))
        for n, (a, b) in zip(labels, corners, strict=True)
    ]
    return np.float32((brightness * np.stack(images) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]), labels


def export(model, weights):
    x, _ = crops(4, 0)
    exported = to_onnx(lambda x: model(x), [x.shape])
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    logits = session.run(None, {session.get_inputs()[0].name: x})[0]
    expected = in_torch(
        {name: torch.tensor(array) for name, array in weights.items()}, torch.tensor(x).permute(0, 3, 1, 2)
    )
    print("The ONNX graph:", dict(collections.Counter(node.op_type for node in exported.graph.node)))
    check("Logits in onnxruntime", [(logits, expected)])


def fine_tune(model):
    """Teach it to tell the photographs apart. Batches this small would spoil statistics that were not frozen."""
    frozen = convert(model, frozen=True)
    frozen.train()
    optimizer = nnx.Optimizer(frozen, optax.sgd(1e-3, 0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, labels):
        loss, gradients = nnx.value_and_grad(
            lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), labels).mean()
        )(model)
        optimizer.update(model, gradients)
        return loss

    losses = [step(frozen, optimizer, *crops(2, seed)) for seed in tqdm(range(30), "Fine-tuning", leave=False)]
    statistics = (jax.tree.leaves(nnx.state(m, nnx.BatchStat)) for m in (frozen, model))
    if not all(map(np.array_equal, *statistics)):
        sys.exit("The frozen statistics have moved.")
    print(f"Fine-tuned with frozen statistics: the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}")


def recalibrate(model):
    """Darkness changes the logits. With statistics from the same light, dark and bright photographs agree again."""
    # Zeros stand for mid-grey, so as padding they would draw a bright frame around a dark image.
    model = nnx.clone(model)
    model.stem.conv.padding = "REFLECT"

    def logits(brightness, recomputed):
        batches = (crops(16, seed, brightness)[0] for seed in range(1, 9))
        used = recompute_statistics(model, tqdm(batches, "Recomputing", 8, leave=False)) if recomputed else model
        return nnx.jit(ResNet18.__call__)(used, crops(64, 0, brightness)[0])

    for recomputed in (False, True):
        bright, dark = logits(1.0, recomputed), logits(0.2, recomputed)
        print(
            f"With {'recomputed' if recomputed else 'the stored'} statistics, at 20% of the light: "
            f"{jnp.mean(bright.argmax(1) == dark.argmax(1)):.0%} of the crops keep their class, and the logits "
            f"move by {jnp.std(bright - dark) / jnp.std(bright):.0%} of their spread"
        )


def compare_with_update_bn():
    """PyTorch averages the batches' unbiased variances, and leaves out how their means differ. So give it one batch."""
    x = np.random.default_rng(0).normal(3, 2, (64, 5)).astype(np.float32)
    theirs = torch.nn.BatchNorm1d(5)
    torch.optim.swa_utils.update_bn([torch.tensor(x)], theirs)
    ours = recompute_statistics(nnx.BatchNorm(5, rngs=nnx.Rngs(0)), [x[:40], x[40:]])
    check(
        "Statistics, beside update_bn",
        [(ours.mean[...], theirs.running_mean), (ours.var[...] * 64 / 63, theirs.running_var)],
    )


def main():
    logging.disable(logging.INFO)
    jax.config.update("jax_default_matmul_precision", "highest")
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    model = convert(ResNet18(weights))
    export(model, weights)
    fine_tune(model)
    recalibrate(model)
    compare_with_update_bn()


if __name__ == "__main__":
    main()
