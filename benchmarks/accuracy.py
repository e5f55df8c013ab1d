"""Print the errors of jaxnorm, Flax and PyTorch against float64, on hard inputs and with default settings."""

import itertools
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxnorm
from benchmarks.cases import EPSILON, Norm
from benchmarks.hard_inputs import HARD_INPUTS
from benchmarks.in_jax import flax_norm, our_norm
from benchmarks.in_torch import layer_of as torch_layer
from benchmarks.report import machine, table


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
    return [name, what, *(error(run(x, dy, dtype)[index], exact) for run in LIBRARIES.values())]


def other_norms():
    """Rows for the four other norms. The input has the shape (examples, positions, channels)."""
    shape = (4, 1024, 256)
    noise = np.random.default_rng(0).standard_normal(shape)
    inputs = {
        "mean 5000, deviation 1": np.float32(5000 + noise),
        "constant 1234.567 (the norm of y, which should be 0)": np.full(shape, 1234.567, np.float32),
        "float16, deviation 300": np.float16(300 * noise),
    }
    for kind, (name, x) in itertools.product(["layer", "RMS", "group", "instance"], inputs.items()):
        if kind == "RMS" and name.startswith("constant"):
            continue
        groups = x.astype(np.float64).reshape(4, 1024, 32, -1)
        axes = {"group": (1, 3), "instance": 1}.get(kind, (2, 3))
        deviations = groups - (kind != "RMS") * groups.mean(axes, keepdims=True)
        exact = (deviations / np.sqrt((deviations**2).mean(axes, keepdims=True) + EPSILON)).reshape(shape)

        case = Norm((4, 256, 1024), True, x.dtype.name, kind)
        parameters = [np.ones(256, np.float32), np.zeros(256, np.float32)][: 1 if kind == "RMS" else 2]
        results = [jax.jit(partial(function, case))(x, *parameters) for function in (our_norm, flax_norm)]
        last = torch.tensor(x.reshape(4, 32, 32, 256)).movedim(-1, 1)
        for tensor in (last, last.contiguous()):
            y = torch_layer(case)(tensor, *map(torch.tensor, parameters))
            results.append(y.reshape(4, 256, 1024).movedim(1, -1))
        yield [kind, name, *(error(y, exact) for y in results)]


def error(got, exact):
    return f"{np.linalg.norm(np.asarray(got, np.float64) - exact) / (np.linalg.norm(exact) or 1):.0e}"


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
    print(f"\n{table(['Norm', 'Input', *LIBRARIES], other_norms())}")
    print(f"\nOn {machine(['jax', 'flax', 'torch'])}.")


if __name__ == "__main__":
    main()
