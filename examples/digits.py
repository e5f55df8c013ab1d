"""Train a small convolutional network with LRN and batch norm on scikit-learn's 8x8 digits."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jaxnorm

WIDTHS = [32, 64]
STEPS, BATCH, GOAL = 800, 64, 0.98


def init(key):
    weights, keys = jax.nn.initializers.he_normal(), jax.random.split(key, 3)
    blocks = [
        {"kernel": weights(key, (3, 3, before, width)), "scale": jnp.ones(width), "offset": jnp.zeros(width)}
        for key, before, width in zip(keys, [1, *WIDTHS], WIDTHS, strict=False)
    ]
    params = {"blocks": blocks, "dense": weights(keys[-1], (4 * 4 * WIDTHS[-1], 10))}
    return params, [jaxnorm.init_running(width) for width in WIDTHS]


def network(params, state, x, training):
    new_state = []
    for block, running in zip(params["blocks"], state, strict=True):
        x = jax.lax.conv_general_dilated(x, block["kernel"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x, running = jaxnorm.batch_norm_step(
            x, running, training=training, decay=0.9, scale=block["scale"], offset=block["offset"]
        )
        x = jaxnorm.lrn(jax.nn.relu(x), depth_radius=2, alpha=0.1, beta=0.75)
        new_state.append(running)
    pooled = x.reshape(len(x), 4, 2, 4, 2, -1).max((2, 4))
    return pooled.reshape(len(x), -1) @ params["dense"], new_state


def main():
    digits = load_digits()
    images, held_out, labels, held_out_labels = train_test_split(
        np.float32(digits.images[..., None] / 16), digits.target, test_size=0.25, random_state=0, stratify=digits.target
    )
    optimizer = optax.adamw(optax.cosine_decay_schedule(5e-3, STEPS), weight_decay=0.05)
    params, state = init(jax.random.key(0))
    optimizer_state = optimizer.init(params)

    @jax.jit
    def step(params, state, optimizer_state, x, labels):
        def loss(params):
            logits, new_state = network(params, state, x, training=True)
            targets = optax.smooth_labels(jax.nn.one_hot(labels, 10), 0.1)
            return optax.softmax_cross_entropy(logits, targets).mean(), new_state

        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), state, optimizer_state, value

    rng = np.random.default_rng(0)
    for _ in (progress := trange(STEPS, desc="Training")):
        rows = rng.choice(len(images), BATCH, replace=False)
        params, state, optimizer_state, loss = step(params, state, optimizer_state, images[rows], labels[rows])
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    logits, _ = network(params, state, held_out, training=False)
    accuracy = np.mean(np.argmax(logits, -1) == held_out_labels)
    print(f"Accuracy on {len(held_out)} held-out images: {accuracy:.1%}")
    if accuracy < GOAL:
        sys.exit(f"That is below the {GOAL:.0%} that this network should reach.")


if __name__ == "__main__":
    main()
