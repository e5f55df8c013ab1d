"""Port a pretrained PyTorch ResNet-18 to JAX, fold its batch norms, fine-tune it, and check each stage.

The weights are `timm/resnet18.a1_in1k` from Hugging Face. Run it with `make port`.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image

import jaxnorm
from jaxnorm import compat

TOLERANCE, LEARNING_RATE = 1e-4, 1e-3
FIELDS = ["running_mean", "running_var", "weight", "bias"]


def features(x, conv_norm, relu, pool):
    """The architecture, which both frameworks share."""
    x = pool(relu(conv_norm(x, "conv1", "bn1", 2)))
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if block in ("layer2.0", "layer3.0", "layer4.0") else 1
        y = relu(conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2", 1)
        x = relu(y + (x if stride == 1 else conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)))
    return x.mean((2, 3))


def in_torch(weights, x, training=False):
    def conv_norm(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = F.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return F.batch_norm(x, *(weights[f"{norm}.{field}"] for field in FIELDS), training)

    x = features(x, conv_norm, F.relu, lambda x: F.max_pool2d(x, 3, 2, 1))
    return x @ weights["fc.weight"].T + weights["fc.bias"]


def in_jax(weights, x, training=False, folded=False):
    """The logits, and the new running statistics."""
    statistics = {}

    def convolve(x, kernel, stride):
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), [(kernel.shape[-1] // 2,) * 2] * 2)

    def conv_norm(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        mean, variance, scale, offset = (weights[f"{norm}.{field}"] for field in FIELDS)
        if folded:
            kernel, bias = jaxnorm.fold_batch_norm(
                kernel, None, mean, variance, scale=scale, offset=offset, epsilon=1e-5, out_axis=0
            )
            return convolve(x, kernel, stride) + bias[:, None, None]
        y, running = compat.torch.batch_norm(convolve(x, kernel, stride), mean, variance, scale, offset, training)
        statistics[f"{norm}.running_mean"], statistics[f"{norm}.running_var"] = running
        return y

    def pool(x):
        return jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 3, 3), (1, 1, 2, 2), [(0, 0)] * 2 + [(1, 1)] * 2)

    return features(x, conv_norm, jax.nn.relu, pool) @ weights["fc.weight"].T + weights["fc.bias"], statistics


def photographs():
    """Two crops of each of scikit-learn's two photographs, prepared as for ImageNet."""
    crops = [
        Image.fromarray(load_sample_image(name)).resize((224, 224), box=(left, 0, left + 427, 427))
        for name in ("china.jpg", "flower.jpg")
        for left in (50, 150)
    ]
    return ((np.stack(crops) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)


def check(what, pairs):
    worst = np.max([np.abs(np.asarray(ours) - theirs.numpy()).max() / np.ptp(theirs.numpy()) for ours, theirs in pairs])
    print(f"{what}: within {worst:.1e} of PyTorch's, relative to the range")
    if not worst <= TOLERANCE:
        sys.exit(f"That is more than {TOLERANCE}.")


def infer(weights, x):
    expected = in_torch({name: torch.tensor(array) for name, array in weights.items()}, torch.tensor(x))
    for what, folded in [("Logits", False), ("Logits with every batch norm folded", True)]:
        logits, _ = jax.jit(in_jax, static_argnames="folded")(weights, x, folded=folded)
        check(what, [(logits, expected)])
    print("ImageNet classes:", np.argmax(logits, -1))


def fine_tune(weights, x, labels):
    theirs = {name: torch.tensor(array, requires_grad="running" not in name) for name, array in weights.items()}
    trained = [name for name in weights if "running" not in name]
    optimizer = torch.optim.SGD([theirs[name] for name in trained], LEARNING_RATE)

    @jax.jit
    def gradient(weights):
        def loss(params):
            logits, statistics = in_jax(weights | params, x, training=True)
            return -jax.nn.log_softmax(logits)[jnp.arange(len(x)), labels].mean(), statistics

        return jax.grad(loss, has_aux=True)({name: weights[name] for name in trained})

    for step in (1, 2, 3):
        optimizer.zero_grad()
        F.cross_entropy(in_torch(theirs, torch.tensor(x), training=True), torch.tensor(labels)).backward()
        optimizer.step()
        gradients, statistics = gradient(weights)
        weights = weights | statistics | {name: weights[name] - LEARNING_RATE * gradients[name] for name in trained}
        label = f"Step {step} in {x.dtype}"
        check(f"{label}, all {len(statistics)} running statistics", [(weights[n], theirs[n]) for n in statistics])
        check(f"{label}, all {len(gradients)} gradients", [(gradients[n], theirs[n].grad) for n in trained])


def main():
    jax.config.update("jax_default_matmul_precision", "highest")
    checkpoint = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name: array for name, array in checkpoint.items() if "num_batches_tracked" not in name}
    infer(weights, np.float32(photographs()))
    # In float32 a few values round to the other side of a ReLU or a max, which changes some gradients by
    # percents in either framework. Float64 shows whether the two really compute the same thing.
    jax.config.update("jax_enable_x64", True)
    fine_tune({name: np.float64(array) for name, array in weights.items()}, photographs(), np.array([0, 0, 1, 1]))


if __name__ == "__main__":
    main()
