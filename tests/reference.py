"""The formulas, written as plainly as possible, and helpers to compare with them."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh


def thorough(*points):
    """Further points of a grid, which only `--thorough` runs."""
    return [pytest.param(point, marks=pytest.mark.thorough) for point in points]


def normal(shape, seed=0, dtype="float32", mean=0.0, deviation=1.0):
    return jnp.asarray(mean + deviation * np.random.default_rng(seed).standard_normal(shape), dtype)


def make_mesh(shape=(8,), names=("batch",), kind=AxisType.Auto):
    devices = np.array(jax.devices("cpu")[: np.prod(shape)]).reshape(shape)
    return Mesh(devices, names, axis_types=kind if isinstance(kind, tuple) else (kind,) * len(shape))


def f64(array):
    return np.asarray(array).astype(np.float64)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal trees, to within `tolerance` times the largest expected value of each leaf."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = f64(got), f64(wanted)
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=0), equal_nan=False)


def assert_values(actual, expected):
    """Each value equals a literal that was written down to about six digits."""
    np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), rtol=1e-5, atol=1e-6, equal_nan=False)


def relative_error(actual, expected):
    return np.linalg.norm(f64(actual) - expected) / np.linalg.norm(expected)


def value_and_pullback(function, dy, *arguments):
    @jax.jit
    def run(dy, *arguments):
        y, pullback = jax.vjp(function, *arguments)
        return y, pullback(dy)

    return run(dy, *arguments)


def large_residuals(function, x):
    """The dtypes of the arrays near the size of `x` that are kept for the backward pass."""
    pullback = jax.eval_shape(lambda x: jax.vjp(function, x)[1], x)
    return [leaf.dtype for leaf in jax.tree.leaves(pullback) if leaf.size > x.size // 4]


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def lrn_loop(x, window, bias, alpha, beta):
    """`window` maps each axis to (before, after)."""
    x = f64(x)
    y = np.empty_like(x)
    for index in np.ndindex(x.shape):
        box = list(index)
        for axis, (before, after) in window.items():
            box[axis] = slice(max(index[axis] - before, 0), index[axis] + after + 1)
        y[index] = x[index] / (bias + alpha * np.sum(x[tuple(box)] ** 2)) ** beta
    return y


def lrn_plain(x, window, bias, alpha, beta):
    squares = x * x
    for axis, (before, after) in window.items():
        gap = np.subtract.outer(np.arange(x.shape[axis]), np.arange(x.shape[axis]))
        band = jnp.asarray((gap >= -before) & (gap <= after), x.dtype)
        squares = jnp.moveaxis(
            jnp.matmul(jnp.moveaxis(squares, axis, -1), _lift(band, x), precision="highest"), -1, axis
        )
    return x * (bias + alpha * squares) ** -beta


def _lift(matrix, x):
    return jnp.expand_dims(matrix, range(max(x.ndim - 2, 0)))


def batch_norm_plain(x, mean, variance, scale, offset, epsilon):
    return (x - mean) / jnp.sqrt(variance + epsilon) * scale + offset


def train_plain(x, scale, offset, epsilon=1e-3):
    """Channels last."""
    axes = tuple(range(x.ndim - 1))
    mean = x.mean(axes, keepdims=True)
    variance = ((x - mean) ** 2).mean(axes, keepdims=True)
    return batch_norm_plain(x, mean, variance, scale.reshape(mean.shape), offset.reshape(mean.shape), epsilon)


def own_statistics_plain(x, axes, epsilon=1e-5, mask=None, centred=True):
    """`x`, normalized over `axes`. It takes NumPy or JAX arrays."""
    xp = x.__array_namespace__()
    mask = xp.broadcast_to(True if mask is None else mask, x.shape)
    count = xp.maximum(mask.sum(axes, dtype=x.dtype, keepdims=True), 1)
    centre = xp.where(mask, x, 0).sum(axes, keepdims=True) / count if centred else 0
    deviations = xp.where(mask, x - centre, 0)
    return deviations / xp.sqrt((deviations**2).sum(axes, keepdims=True) / count + epsilon)


def group_plain(x, groups, epsilon=1e-5, mask=None):
    """Batch first and channels last."""
    shape = (len(x), -1, groups, x.shape[-1] // groups)
    mask = None if mask is None else np.broadcast_to(mask, x.shape).reshape(shape)
    return own_statistics_plain(x.reshape(shape), (1, 3), epsilon, mask).reshape(x.shape)


def train_loop(x, channels, mask=None, epsilon=1e-3):
    """y, mean, variance and count, one channel at a time."""
    x, channels = f64(x), sorted(channels)
    mask = np.broadcast_to(True if mask is None else mask, x.shape)
    y, moments = np.zeros_like(x), np.zeros((3, *(x.shape[axis] for axis in channels)))
    for channel in itertools.product(*(range(x.shape[axis]) for axis in channels)):
        where = np.zeros(x.shape, bool)
        where[tuple(channel[channels.index(a)] if a in channels else slice(None) for a in range(x.ndim))] = True
        values = x[where & mask]
        if values.size:
            y[where & mask] = (values - values.mean()) / np.sqrt(values.var() + epsilon)
            moments[:, *channel] = values.mean(), values.var(), values.size
    return y, *moments


def train_float64(x, dy, epsilon=1e-3):
    """y, dx, dscale and doffset for unit scale, channels last, by the textbook formula."""
    x, dy, axes = f64(x), f64(dy), tuple(range(x.ndim - 1))
    r = 1 / np.sqrt(x.var(axes) + epsilon)
    y = (x - x.mean(axes)) * r
    return y, r * (dy - dy.mean(axes) - y * (dy * y).mean(axes)), (dy * y).sum(axes), dy.sum(axes)
