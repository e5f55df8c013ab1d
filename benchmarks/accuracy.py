"""Print the errors of jaxnorm, Flax and PyTorch against float64, on hard inputs and with default settings."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxnorm
from benchmarks.hard_inputs import HARD_INPUTS
from benchmarks.report import machine, table

EPSILON = 1e-5


# Each takes x and dy of shape (rows, channels) and returns y, dx and the biased variance.
def in_jax(layer):
    def run(x, dy, dtype):
        y, pullback, variance = jax.vjp(layer, jnp.asarray(x, dtype), has_aux=True)
        return y, pullback(jnp.asarray(dy, dtype))[0], variance

    return run


def our_layer(x):
    y, moments = jaxnorm.batch_norm_train(x, epsilon=EPSILON)
    return y, moments.variance


@jax.jit
def flax_layer(x):
    layer = nn.BatchNorm(use_running_average=False, momentum=0, epsilon=EPSILON, dtype=x.dtype)
    y, state = layer.apply(layer.init(jax.random.key(0), x), x, mutable="batch_stats")
    return y, state["batch_stats"]["var"]


def in_torch(x, dy, dtype, channels_first):
    """PyTorch has a kernel for each layout, and they add up differently."""
    x, dy = (torch.tensor(array).to(getattr(torch, dtype)) for array in (x, dy))
    x.requires_grad_()
    mean, variance = torch.zeros(x.shape[1]), torch.ones(x.shape[1])
    laid_out = x.T[None].contiguous() if channels_first else x
    y = torch.nn.functional.batch_norm(laid_out, mean, variance, training=True, momentum=1.0, eps=EPSILON)
    y = y[0].T if channels_first else y
    return y.detach().float(), torch.autograd.grad(y, x, dy)[0].float(), variance * (len(x) - 1) / len(x)


def in_float64(x, dy):
    r = 1 / np.sqrt(x.var(0) + EPSILON)
    y = (x - x.mean(0)) * r
    return y, r * (dy - dy.mean(0) - y * (dy * y).mean(0)), x.var(0)


LIBRARIES = {
    "jaxnorm": in_jax(our_layer),
    "Flax": in_jax(flax_layer),
    "PyTorch, channels last": partial(in_torch, channels_first=False),
    "PyTorch, channels first": partial(in_torch, channels_first=True),
}


def row(name, what, x, dy, dtype="float32"):
    x, dy = (np.asarray(jnp.asarray(array, dtype), np.float64) for array in (x, dy))
    index = ["y", "dx", "variance"].index(what)
    exact = in_float64(x, dy)[index]
    results = (np.asarray(run(x, dy, dtype)[index], np.float64) for run in LIBRARIES.values())
    return [name, what, *(f"{np.linalg.norm(got - exact) / (np.linalg.norm(exact) or 1):.0e}" for got in results)]


def main():
    rows = []
    for name, make in HARD_INPUTS.items():
        x = np.stack([make(), make()[::-1]], -1)
        rows.append(row(name, "variance", x, x))
    x, noise = np.random.default_rng(0).standard_normal((2, 25_000, 8))
    rows += [
        row("mean 5000, deviation 1", "y", 5000 + x, noise),
        row("mean 5000, deviation 1", "dx", 5000 + x, noise),
        row("constant 123456792 (the norm of y, which should be 0)", "y", np.full_like(x, 123456792), noise),
        row("bfloat16, dy = 1 ± 0.01", "dx", x, 1 + noise / 100, "bfloat16"),
        row("float16, dy = 1 ± 0.01", "dx", x, 1 + noise / 100, "float16"),
        row("float16, mean 1000, deviation 3", "y", 1000 + 3 * x, noise, "float16"),
    ]
    print(table(["Input", "Error in", *LIBRARIES], rows))
    print(f"\nOn {machine(['jax', 'flax', 'torch'])}.")


if __name__ == "__main__":
    main()
