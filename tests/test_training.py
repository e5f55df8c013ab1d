"""Batch norm with the batch's own statistics."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from jaxnorm import RunningStats, batch_moments, batch_norm_train, batch_renorm
from tests.reference import (
    assert_close,
    assert_values,
    f64,
    normal,
    thorough,
    train_loop,
    train_plain,
    value_and_pullback,
)

one_channel = partial(batch_norm_train, axis=(), epsilon=1e-5)


def layer(x, scale, offset, **options):
    return batch_norm_train(x, scale=scale, offset=offset, **options)[0]


def test_large_mean():
    y, moments = one_channel([10000, 10001, 10002, 10003])
    assert moments.variance == 1.25
    assert_values(y, [-1.341635, -0.447212, 0.447212, 1.341635])


@pytest.mark.thorough
def test_derivatives_to_third_order():
    def function(first):
        return one_channel(jnp.stack([first, 1.0, 3.0]), epsilon=1)[0][0]

    for expected in [0.2719753, 0.1419002, 0.0524414]:
        function = jax.grad(function)
        assert_values(function(0.0), expected)


def test_a_constant_channel_has_the_right_higher_derivatives():
    hessian = jax.hessian(lambda x: batch_moments(x, axis=()).variance)(jnp.full(4, 0.1))
    assert_values(hessian, (np.eye(4) - 1 / 4) / 2)


def test_masked_nan():
    def function(x):
        return one_channel(x, mask=[True, True, True, False])[0]

    x = np.float32([1, 2, 6, np.nan])
    assert_values(function(x), [-0.925819, -0.462910, 1.388729, 0])
    for jacobian in (jax.jacrev, jax.jacfwd):
        assert_values(jacobian(function)(x)[0], [0.176347, -0.220433, 0.044086, 0])


def test_a_broadcast_mask_counts_every_position():
    x, mask = np.reshape([1, 3, 5, 7, 0, 0], (1, 3, 2, 1)), np.reshape([True, True, False], (1, 3, 1, 1))
    assert_values(batch_moments(x, mask=mask), [4, 5, 4])


def test_one_value():
    y, (dx,) = value_and_pullback(lambda x: one_channel(x, scale=2, offset=3)[0], jnp.ones(1), jnp.array([5.0]))
    assert (y, dx) == (3, 0)


@pytest.mark.parametrize("epsilon", [0, 1e-5])
@pytest.mark.parametrize(("x", "mask"), [(np.zeros((0, 2)), None), (np.full((3, 2), np.nan), np.zeros((3, 1), bool))])
def test_no_values_give_zeros(x, mask, epsilon):
    x = jnp.asarray(x)
    results = value_and_pullback(partial(layer, mask=mask, epsilon=epsilon), x, x, jnp.ones(2), jnp.ones(2))
    for leaf in jax.tree.leaves((results, batch_moments(x, mask=mask))):
        np.testing.assert_array_equal(leaf, 0)


@st.composite
def problems(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 8, 19]), min_size=1, max_size=4)))
    channels = tuple(draw(st.lists(st.integers(0, len(shape) - 1), max_size=min(2, len(shape) - 1), unique=True)))
    mask_shape = draw(st.none() | st.tuples(*(st.sampled_from([1, size]) for size in shape)))
    return shape, channels, None if mask_shape is None else np.random.default_rng(0).random(mask_shape) < 0.7


@given(problems(), st.sampled_from(["float16", "bfloat16", "float32"]))
def test_matches_a_loop(problem, dtype):
    shape, channels, mask = problem
    x = normal(shape, dtype=dtype, mean=1, deviation=2)
    padded = x if mask is None else np.where(mask, np.asarray(x), np.array(np.nan, x.dtype))
    y, moments = batch_norm_train(padded, axis=channels, mask=mask)
    expected_y, *expected = train_loop(x, channels, mask)
    assert y.dtype == x.dtype
    chex.assert_type(list(moments), np.float32)
    assert_close(y, expected_y, max(float(jnp.finfo(dtype).eps), 1e-5))
    assert_close((moments, batch_moments(padded, axis=channels, mask=mask)), (expected, expected))


@pytest.mark.parametrize("shape", [(50, 3), (16, 14, 14, 2), *thorough((2, 17, 19, 3), (5, 3), (3, 5, 7, 4))])
@pytest.mark.parametrize("axis", [1, -1, *thorough(0)])
def test_gradients_match_autodiff(shape, axis):
    arguments = normal(shape, mean=3), normal(shape[-1], 1), normal(shape[-1], 2)
    dy = normal(shape, 3)

    def moved(x, scale, offset):
        return jnp.moveaxis(layer(jnp.moveaxis(x, -1, axis), scale, offset, axis=axis), axis, -1)

    ours, plain = (jax.jit(partial(value_and_pullback, f))(dy, *arguments) for f in (moved, train_plain))
    assert_close(ours, plain)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("mask", [(np.arange(4) != 1).reshape(4, 1, 1), None])
@pytest.mark.thorough
def test_finite_differences_in_every_argument(mask):
    def function(x, scale, offset, epsilon):
        return batch_norm_train(x, scale=scale, offset=offset, epsilon=epsilon, axis=1, mask=mask)

    arguments = normal((4, 3, 5), 0, "float64"), normal(3, 1, "float64"), normal(3, 2, "float64"), jnp.array(0.1)
    chex.assert_type(jax.tree.leaves(function(*arguments)), np.float64)
    check_grads(jax.jit(function), arguments, order=2)


@pytest.mark.parametrize("junk", [np.nan, *thorough(np.inf, 3e38)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_padding_reaches_nothing(junk, dtype):
    x, dy, scale = normal((6, 20, 3), 0, dtype), normal((6, 20, 3), 1, dtype), normal(3, 2)
    mask = (np.arange(6) >= 2).reshape(6, 1, 1)
    padded_x, padded_dy = jnp.where(mask, x, junk), jnp.where(mask, dy, junk)
    y, (dx, *rest) = value_and_pullback(partial(layer, mask=mask), padded_dy, padded_x, scale, scale)
    expected_y, (expected_dx, *expected_rest) = value_and_pullback(layer, dy[2:], x[2:], scale, scale)
    assert_close((y[2:], dx[2:]), (expected_y, expected_dx), max(float(jnp.finfo(dtype).eps), 1e-5))
    assert_close(rest, expected_rest)
    np.testing.assert_array_equal(f64([y[:2], dx[:2]]), 0)


def test_renorm_inside_its_limits_applies_the_running_statistics():
    assert_values(batch_renorm([2, 8], RunningStats(0.5, 2.25), epsilon=0, axis=())[0], [1, 5])


def test_renorm_clips_and_passes_no_gradient_through_its_corrections():
    x, dy, scale, offset = normal((9, 3), mean=4), normal((9, 3), 1), normal(3, 2), normal(3, 3)
    running = RunningStats(jnp.array([-50.0, 4.0, 500.0]), jnp.array([1e-3, 1.0, 1e3]))
    deviation = np.sqrt(f64(running.variance) + 1e-3)
    r = np.float32(np.clip(np.sqrt(f64(x).var(0) + 1e-3) / deviation, 1 / 2, 2))
    d = np.float32(np.clip((f64(x).mean(0) - f64(running.mean)) / deviation, -3, 3))

    def ours(x, scale, offset):
        return batch_renorm(x, running, rmax=2, dmax=3, scale=scale, offset=offset)[0]

    def plain(x, scale, offset):
        return train_plain(x, r * scale, d * scale + offset)

    assert_close(value_and_pullback(ours, dy, x, scale, offset), value_and_pullback(plain, dy, x, scale, offset))
