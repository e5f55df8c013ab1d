"""Layer, RMS, group and instance norm."""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.test_util import check_grads

from jaxnorm import group_norm, instance_norm, l2_normalize, layer_norm, rms_norm
from tests.reference import assert_close, assert_values, f64, normal, own_statistics_plain, thorough, value_and_pullback

NORMS = {"layer": layer_norm, "rms": rms_norm, "group": partial(group_norm, num_groups=2), "instance": instance_norm}


def test_large_mean():
    x, expected = np.float32([9000, 9001, 9002, 9003]), [-1.341635, -0.447212, 0.447212, 1.341635]
    assert_values(layer_norm(x), expected)
    assert_values(group_norm(x.reshape(1, 2, 1, 2), 1), expected)


def test_float16_squares_do_not_overflow():
    y = rms_norm(np.float16([300, 400, -300, 400]))
    np.testing.assert_array_equal(y, np.float16([0.848528, 1.131371, -0.848528, 1.131371]))


def test_a_scale_runs_along_the_channels_of_a_square_array():
    assert_values(layer_norm([[1, 3], [5, 9]], scale=[2, 10], epsilon=0), [[-2, 10], [-2, 10]])
    assert_values(layer_norm([[1, 3], [5, 9]], scale=[2, 10], epsilon=0, axis=0), [[-2, -2], [10, 10]])


@pytest.mark.parametrize("function", [partial(group_norm, num_groups=1), instance_norm])
def test_masked_nan_under_a_mask_that_broadcasts_over_the_channels(function):
    x = np.float32([[1, 1], [2, 2], [3, 3], [np.nan, np.nan]]).reshape(1, 4, 1, 2)
    mask = (np.arange(4) < 3).reshape(1, 4, 1, 1)
    y, (dx,) = value_and_pullback(partial(function, mask=mask), x, x)
    assert_values(y, np.repeat([-1.224736, 0, 1.224736, 0], 2))
    chex.assert_tree_all_finite(dx)


@pytest.mark.parametrize("epsilon", [0, *thorough(1e-5)])
@pytest.mark.parametrize("name", NORMS)
def test_an_example_that_is_all_padding_reaches_nothing(name, epsilon):
    def function(x, scale, mask=None):
        return NORMS[name](x, scale=scale, offset=scale, epsilon=epsilon, mask=mask)

    x, dy, scale = normal((3, 5, 4)), normal((3, 5, 4), 1), normal(4, 2)
    mask = (np.arange(3) < 2).reshape(3, 1, 1)
    y, (dx, dscale) = value_and_pullback(
        partial(function, mask=mask), jnp.where(mask, dy, np.inf), jnp.where(mask, x, np.nan), scale
    )
    assert_close((y[:2], dx[:2], dscale), value_and_pullback(function, dy[:2], x[:2], scale))
    np.testing.assert_array_equal([y[2], dx[2]], 0)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4)])
@pytest.mark.parametrize("name", NORMS)
def test_empty(name, shape):
    x = np.zeros(shape, np.float32)
    y, (dx, dscale) = value_and_pullback(lambda x, scale: NORMS[name](x, scale=scale), x, x, np.ones(4, np.float32))
    chex.assert_shape([NORMS[name](x), y, dx], shape)
    np.testing.assert_array_equal(dscale, np.zeros(4))


@st.composite
def problems(draw, name):
    """Options for the norm, and its formula, for random ranks, axes, masks and shapes of the parameters."""
    shape = draw(st.lists(st.sampled_from([1, 3, 8, 35]), min_size=1 + (name == "instance"), max_size=3))
    order = draw(st.permutations(range(len(shape))))
    shape[order[-1]] = max(shape[order[-1]], 3)  # One value alone has a gradient of 0, with no scale to compare by.
    shape[order[0]] = 12
    others = order[1:]
    spare = len(others) - (name == "instance")
    channels = order[: 1 + (0 if name == "group" else draw(st.integers(0, min(1, spare))))]
    options, reduced, split = {"axis": channels}, channels, list(shape)
    if name in ("group", "instance"):
        rest = order[len(channels) :]
        options["batch_axis"] = rest[: draw(st.integers(0, len(rest) - (name == "instance")))]
        reduced = [a for a in rest if a not in options["batch_axis"]]
    if name == "group":
        options["num_groups"] = draw(st.sampled_from([1, 3]))
        split[order[0] : order[0] + 1] = options["num_groups"], 12 // options["num_groups"]
        reduced = [order[0] + 1, *(a + (a > order[0]) for a in reduced)]

    broadcasting = st.tuples(*(st.sampled_from([1, size]) for size in shape))
    mask = draw(st.none() | broadcasting.map(lambda shape: np.random.default_rng(0).random(shape) < 0.8))
    per_channel = st.just(tuple(size if a in channels else 1 for a, size in enumerate(shape)))
    parameters = [normal(draw(per_channel | broadcasting), seed) for seed in (2, 3)]

    def plain(x, scale, offset):
        valid = np.broadcast_to(True if mask is None else mask, shape)
        z = own_statistics_plain(x.reshape(split), tuple(reduced), 0.1, valid.reshape(split), centred=name != "rms")
        return jnp.where(valid, z.reshape(shape) * scale + offset, 0)

    return shape, {**options, "mask": mask, "epsilon": 0.1}, parameters, plain


@pytest.mark.parametrize("name", NORMS)
@settings(max_examples=settings().max_examples // 3)
@given(data=st.data(), dtype=st.sampled_from(["float16", "bfloat16", "float32"]))
def test_matches_the_formula_and_autodiff(name, data, dtype):
    shape, options, parameters, plain = data.draw(problems(name))
    x, dy = normal(shape, 0, dtype, 1, 2), normal(shape, 1, dtype)

    def ours(x, scale, offset):
        return NORMS[name](x, scale=scale, offset=offset, **options)

    y, (dx, *rest) = value_and_pullback(ours, dy, x, *parameters)
    expected_y, (expected_dx, *expected_rest) = value_and_pullback(plain, np.float32(dy), np.float32(x), *parameters)
    chex.assert_type([y, dx], x.dtype)
    tolerance = max(float(jnp.finfo(dtype).eps), 1e-5)
    assert_close((ours(x, *parameters), y, dx), (expected_y, expected_y, expected_dx), tolerance)
    assert_close(rest, expected_rest)


@pytest.mark.parametrize("mask_shape", [(5, 12), (1, 12), (5, 1)])
def test_groups_of_flat_features(mask_shape):
    x, dy, scale = normal((5, 12)), normal((5, 12), 1), normal(12, 2)
    mask = np.broadcast_to(normal(mask_shape, 3) < 0.5, x.shape)

    def plain(x, scale):
        z = own_statistics_plain(x.reshape(5, 3, 4), 2, 0.1, mask.reshape(5, 3, 4))
        return jnp.where(mask, z.reshape(5, 12) * scale[None], 0)

    def ours(x, scale):
        return group_norm(x, 3, scale=scale, epsilon=0.1, mask=mask[: mask_shape[0], : mask_shape[1]])

    expected = value_and_pullback(plain, dy, x, scale)
    assert_close((ours(x, scale), value_and_pullback(ours, dy, x, scale)), (expected[0], expected))


def test_l2_normalize_and_its_gradient():
    x, dy, mask = normal((3, 4, 5)), normal((3, 4, 5), 1), normal((3, 4, 1), 2) > -0.5

    def plain(x):
        x = jnp.where(mask, x, 0)
        return x / jnp.sqrt((x * x).sum((1, 2), keepdims=True) + 0.1)

    expected = value_and_pullback(plain, dy, x)
    assert_close(value_and_pullback(partial(l2_normalize, epsilon=0.1, axis=(1, 2), mask=mask), dy, x), expected)
    spread = jax.vmap(lambda x, mask: l2_normalize(x, epsilon=0.1, mask=mask, axis_name="i"), 1, 1, "i")
    assert_close(value_and_pullback(lambda x: spread(x, mask), dy, x), expected)


def test_l2_normalize_at_zero_and_at_both_ends_of_the_range():
    x = np.float32([[0, 0], [3e-30, 4e-30], [2.4e38, -3.2e38]])
    y, (dx,) = value_and_pullback(l2_normalize, np.ones_like(x), x)
    np.testing.assert_allclose(y, [[0, 0], [3e-24, 4e-24], [0.6, -0.8]], rtol=1e-6)
    assert_values(dx, [[1e6, 1e6], [1e6, 1e6], [0, 0]])


def test_a_scale_for_each_head_is_offered_the_shape_that_keeps_the_statistics():
    with pytest.raises(ValueError, match=r"such as \(1, 1, 4, 16\), which keeps") as error:
        layer_norm(np.ones((2, 7, 4, 16)), scale=np.ones((4, 16)))
    assert "name that axis" not in str(error.value)


def test_rms_over_two_middle_axes():
    x = normal((2, 3, 5, 4))
    assert_close(rms_norm(x, axis=(1, 2)), own_statistics_plain(f64(x), (1, 2), centred=False))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.thorough
def test_finite_differences_in_every_argument(name):
    def function(x, scale, offset, epsilon):
        return NORMS[name](x, scale=scale, offset=offset, epsilon=epsilon, mask=np.arange(5).reshape(1, 5, 1) != 1)

    shapes = [(2, 5, 4), (2, 1, 4), (4,)]
    arguments = *(normal(shape, seed, "float64") for seed, shape in enumerate(shapes)), jnp.array(0.1)
    check_grads(jax.jit(function), arguments, order=2, modes=["rev"])
