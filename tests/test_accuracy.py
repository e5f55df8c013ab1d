"""Inputs on which the obvious formulas lose their digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.hard_inputs import HARD_INPUTS
from jaxnorm import batch_moments, batch_norm_train, lrn
from tests.reference import assert_values, f64, lrn_plain, normal, relative_error, train_float64, value_and_pullback


@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.parametrize(("shape", "axis"), [((-1, 2), 1), ((32, 256, -1, 2), 3), ((32, 2, 256, -1), 1)])
def test_variance_of_millions_of_values(name, shape, axis):
    values = HARD_INPUTS[name]()
    x = np.stack([values, values[::-1]], -1)
    x = x.reshape(shape) if shape[-1] == 2 else np.moveaxis(x.reshape(32, 256, -1, 2), -1, axis)
    moments = batch_moments(x, axis=axis)
    np.testing.assert_allclose(moments.variance, f64(values).var(), rtol=1e-4)
    np.testing.assert_allclose(moments.mean, f64(values).mean(), rtol=1e-6, atol=1e-5 * f64(values).std())


@pytest.mark.parametrize("mask_shape", [(64, 1, 1), (1, 500, 1), (64, 500, 1)])
def test_variance_when_only_the_last_values_are_valid(mask_shape):
    x = normal((64, 500, 2), mean=5000)
    size = np.prod(mask_shape)
    mask = (np.arange(size) >= size * 0.99 - 1).reshape(mask_shape)
    expected = f64(x).var((0, 1), where=np.broadcast_to(mask, x.shape))
    np.testing.assert_allclose(batch_moments(x, mask=mask).variance, expected, rtol=1e-4)


@pytest.mark.parametrize("shape", [(7, 1), (1_000_000, 1), (3, 41, 43, 1)])
@pytest.mark.parametrize("value", [0.1, 123456792.0, -1 / 3, 1e-20, 1e20, 1e30, 3e38])
def test_a_constant_channel_gives_exactly_the_offset(shape, value):
    y, moments = batch_norm_train(np.full(shape, value, np.float32), scale=3, offset=0.7, epsilon=1e-5)
    np.testing.assert_array_equal(y, np.float32(0.7))
    assert moments.mean == np.float32(value)
    assert moments.variance == 0


def test_float16_squares_do_not_overflow():
    y, moments = batch_norm_train(np.float16([-300, 300]), axis=(), epsilon=1e-5)
    assert (y.dtype, moments.variance.dtype) == ("float16", "float32")
    assert_values([*y, moments.variance], [-1, 1, 90000])


@pytest.mark.parametrize(
    ("dtype", "mean", "deviation"),
    [("bfloat16", 0, 1), ("bfloat16", 100, 3), ("bfloat16", 0, 1e15), ("float16", 0, 1), ("float16", 300, 30)],
)
@pytest.mark.parametrize(("dy_mean", "dy_deviation"), [(0, 1), (1, 0.01), (1000, 10)])
def test_half_precision_is_rounded_once(dtype, mean, deviation, dy_mean, dy_deviation):
    shape = (16, 20, 20, 4)
    x, dy = normal(shape, 0, dtype, mean, deviation), normal(shape, 1, dtype, dy_mean, dy_deviation)

    def layer(x, scale, offset):
        return batch_norm_train(x, scale=scale, offset=offset)[0]

    y, (dx, dscale, doffset) = value_and_pullback(layer, dy, x, jnp.ones(4), jnp.zeros(4))
    assert y.dtype == dx.dtype == x.dtype
    for got, wanted in zip((y, dx, dscale, doffset), train_float64(x, dy), strict=True):
        assert relative_error(got, wanted) < float(jnp.finfo(dtype).eps) / 2


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_lrn_is_rounded_once(dtype):
    x, dy = normal((50, 30), 0, dtype, deviation=100), normal((50, 30), 1, dtype, 1, 0.01)
    ours = value_and_pullback(lambda x: lrn(x, depth_radius=2, alpha=1e-3, beta=0.75), dy, x)
    exact = value_and_pullback(lambda x: lrn_plain(x, {1: (2, 2)}, 1, 1e-3, 0.75), f64(dy), f64(x))
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(exact), strict=True):
        assert relative_error(got, wanted) < float(jnp.finfo(dtype).eps) / 2
