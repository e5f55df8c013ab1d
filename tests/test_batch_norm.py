"""Batch norm with given statistics."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from jaxnorm import batch_norm, batch_norm_grad
from tests.reference import assert_close, assert_values, batch_norm_plain, f64, normal, value_and_pullback


def positional(x, mean, variance, scale, offset, epsilon=1e-3, **options):
    return batch_norm(x, mean, variance, scale=scale, offset=offset, epsilon=epsilon, **options)


def test_a_given_variance_is_not_clamped():
    assert_values(batch_norm([0.001], 0, -5e-6, epsilon=1e-5), [0.447214])


def test_parameters_broadcast_rather_than_repeat():
    assert_values(batch_norm(np.zeros((2, 3)), [[10], [20]], 1, epsilon=0), [[-10] * 3, [-20] * 3])


def test_a_large_mean_is_subtracted_first():
    assert_values(batch_norm([1e7 + 1], 1e7, 9, offset=0.001, epsilon=0), [1 / 3 + 0.001])


@st.composite
def problems(draw):
    """A shape, its channel axes, and for each parameter its shape as given and as broadcast."""
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=1, max_size=4)))
    channels = tuple(draw(st.lists(st.integers(0, len(shape) - 1), max_size=2, unique=True)))
    parameters = []
    for _ in range(4):
        kind = draw(st.sampled_from(["scalar", "channels", "broadcast"]))
        kept = {"scalar": (), "channels": channels, "broadcast": draw(st.sets(st.integers(0, len(shape) - 1)))}[kind]
        full = tuple(size if axis in kept else 1 for axis, size in enumerate(shape))
        parameters.append((full if kind == "broadcast" else tuple(shape[axis] for axis in sorted(kept)), full))
    return shape, channels, parameters


@given(problems(), st.sampled_from(["float16", "bfloat16", "float32"]))
def test_matches_numpy_and_autodiff(problem, dtype):
    shape, channels, shapes = problem
    x, dy = normal(shape, 0, dtype), normal(shape, 1, dtype, mean=0.5)
    parameters = [np.exp(np.asarray(normal(given, seed, deviation=0.5))) for seed, (given, _) in enumerate(shapes, 2)]

    def broadcast(parameters):
        return [p.reshape(full) for p, (_, full) in zip(parameters, shapes, strict=True)]

    def plain(x, *parameters):
        return batch_norm_plain(x, *broadcast(parameters), 1e-3)

    y, gradients = value_and_pullback(partial(positional, axis=channels), dy, x, *parameters)
    direct = batch_norm_grad(x, dy, *parameters[:2], scale=parameters[2], offset=parameters[3], axis=channels)
    _, expected = value_and_pullback(plain, np.float32(dy), np.float32(x), *parameters)
    mean, variance, scale, offset = map(f64, broadcast(parameters))
    tolerance = max(float(jnp.finfo(dtype).eps), 1e-5)
    assert y.dtype == x.dtype
    assert_close(y, (f64(x) - mean) / np.sqrt(variance + 1e-3) * scale + offset, tolerance)
    for got in (gradients, tuple(direct)):
        chex.assert_trees_all_equal_shapes_and_dtypes(got, (x, *parameters))
        assert_close(got[0], expected[0], tolerance)
        assert_close(got[1:], expected[1:])


@pytest.mark.usefixtures("x64")
@pytest.mark.thorough
def test_finite_differences_in_every_argument():
    shapes = [(5, 3, 4), (3,), (1, 3, 1), (), (5, 1, 4), ()]
    arguments = [jnp.exp(normal(shape, seed, "float64", deviation=0.3)) for seed, shape in enumerate(shapes)]
    check_grads(jax.jit(partial(positional, axis=1)), arguments, order=2)


def test_gradients_have_their_arguments_dtypes_and_none_stays_none():
    x = normal((4, 3))
    grads = batch_norm_grad(x, x, np.zeros(3, np.float16), [1, 2, 3], offset=jnp.zeros((1, 3), "bfloat16"))
    assert (grads.mean.dtype, grads.variance.dtype, grads.offset.dtype) == ("float16", "float32", jnp.bfloat16)
    assert grads.scale is None


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_padding_reaches_nothing(junk):
    x, dy, parameters = normal((6, 3)), normal((6, 3), 1), [jnp.exp(normal(3, seed)) for seed in range(4)]
    mask = (np.arange(6) < 4)[:, None]
    padded_x, padded_dy = jnp.where(mask, x, junk), jnp.where(mask, dy, junk)
    y, (dx, *rest) = value_and_pullback(partial(positional, mask=mask), padded_dy, padded_x, *parameters)
    assert_close((y[:4], dx[:4], rest), value_and_pullback(positional, dy[:4], x[:4], *parameters))
    np.testing.assert_array_equal([y[4:], dx[4:]], 0)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty(shape):
    grads = batch_norm_grad(np.zeros(shape), np.zeros(shape), np.zeros(shape[1]), np.ones(shape[1]))
    assert grads.x.shape == shape
    np.testing.assert_array_equal(grads.mean, np.zeros(shape[1]))
