"""Inputs on which the obvious formulas lose their digits."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.hard_inputs import HARD_INPUTS
from jaxnorm import batch_moments, batch_norm_train, group_norm, instance_norm, layer_norm, lrn, lrn_grad, rms_norm
from tests.reference import (
    assert_close,
    assert_values,
    f64,
    group_plain,
    lrn_plain,
    normal,
    own_statistics_plain,
    relative_error,
    thorough,
    train_float64,
    value_and_pullback,
)

pytestmark = pytest.mark.usefixtures("optimized")


@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.parametrize("layout", [((32, 256, -1, 2), 3), *thorough(((-1, 2), 1), ((32, 2, 256, -1), 1))])
def test_variance_of_millions_of_values(name, layout):
    shape, axis = layout
    values = HARD_INPUTS[name]()
    x = np.stack([values, values[::-1]], -1)
    x = x.reshape(shape) if shape[-1] == 2 else np.moveaxis(x.reshape(32, 256, -1, 2), -1, axis)
    moments = batch_moments(x, axis=axis)
    np.testing.assert_allclose(moments.variance, f64(values).var(), rtol=1e-4)
    np.testing.assert_allclose(moments.mean, f64(values).mean(), rtol=1e-6, atol=1e-5 * f64(values).std())


@pytest.mark.parametrize("length", [2048, 4096, 7168, 8192, 14336])
def test_variance_of_a_row_whose_whole_sample_is_outlying(length):
    for seed in range(8):
        x = np.array(normal(length, seed, mean=1000))
        x[: length // 32] = 1e6 + 12345.6 * seed
        np.testing.assert_allclose(batch_moments(x, axis=()).variance, f64(x).var(), rtol=1e-4)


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


def test_a_nearly_constant_channel_keeps_its_variance():
    x = np.full(5000, 123456792, np.float32)
    x[-1] += 8
    y, moments = batch_norm_train(x, axis=())
    assert_values([moments.variance, y[-1]], [0.01279744, 68.09321])


SIZE = 4096


@st.composite
def channels(draw):
    """Constant, nearly constant, sorted or outlying values, at any magnitude whose variance a float32 holds."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kind = draw(st.sampled_from(["constant", "nearly constant", "sorted", "outlying"]))
    exponent = draw(st.integers(*{"constant": (-37, 37), "nearly constant": (-6, 22)}.get(kind, (-8, 14))))
    centre = np.float32(rng.choice([-1, 1]) * rng.uniform(1, 10) * 10.0**exponent)
    values = np.full(SIZE, centre)
    count = draw(st.sampled_from([1, 3, SIZE // 32, SIZE // 2]))
    where = draw(st.sampled_from([slice(count), slice(-count, None), slice(None, None, SIZE // count)]))
    if kind == "nearly constant":
        values[where] += np.spacing(centre) * draw(st.integers(1, 100))
    elif kind != "constant":
        values = np.float32(centre + abs(centre) * 10.0 ** draw(st.integers(-5, 1)) * rng.standard_normal(SIZE))
        if kind == "sorted":
            values.sort()
        else:
            values[where] = 1000 * centre
    return values, draw(st.sampled_from([np.arange(SIZE) >= 0, np.arange(SIZE) >= SIZE - 40, rng.random(SIZE) < 0.5]))


def as_one_batch(x, mask):
    return batch_norm_train(x.reshape(8, -1, 1), mask=mask.reshape(8, -1, 1), epsilon=TINY)[0]


def in_shards(x, mask):
    return jax.vmap(partial(batch_norm_train, axis=(), epsilon=TINY, axis_name="i"), axis_name="i")(
        x.reshape(8, -1), mask=mask.reshape(8, -1)
    )[0]


def under_grad(function):
    return lambda x, mask: jax.vjp(lambda x: function(x, mask), x)[0]


TINY = 1e-36
WAYS = {
    "batch": as_one_batch,
    "named axis": in_shards,
    "layer": lambda x, mask: layer_norm(x, mask=mask, epsilon=TINY),
    "group": lambda x, mask: group_norm(x.reshape(1, -1, 4), 1, mask=mask.reshape(1, -1, 4), epsilon=TINY),
}
WAYS |= {f"{name}, under grad": under_grad(WAYS[name]) for name in ("layer", "group")}
WAYS = {name: jax.jit(function) for name, function in WAYS.items()}


@settings(max_examples=25 * settings().max_examples)
@given(channels())
def test_any_channel_is_normalized_accurately(channel):
    x, mask = channel
    moments = batch_moments(x, axis=())
    # Differences from one value are exact in float64, which the mean itself need not be.
    exact = f64(x) - x[0]
    np.testing.assert_allclose(moments.variance, exact.var(), rtol=1e-4)
    np.testing.assert_allclose(moments.mean, f64(x).mean(), rtol=2e-7, atol=1e-5 * exact.std())
    expected = own_statistics_plain(f64(x) - x[mask][0], 0, TINY, mask)
    for name, function in WAYS.items():
        y = function(np.where(mask, x, np.float32(np.nan)), mask).ravel()
        np.testing.assert_allclose(y, expected, rtol=5e-5, atol=2e-5 * expected.std(), err_msg=name)


@pytest.mark.parametrize("value", [1234.567, 1e30, -3.4028235e38])
@pytest.mark.parametrize("function", [layer_norm, instance_norm, partial(group_norm, num_groups=2)])
def test_constant_values_give_exactly_the_offset(function, value):
    x = np.full((2, 77, 6), value, np.float32)
    function = partial(function, scale=3, offset=0.7)
    np.testing.assert_array_equal([function(x), value_and_pullback(function, x, x)[0]], np.float32(0.7))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["float32", *thorough("bfloat16", "float16", "float64")])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (layer_norm, partial(own_statistics_plain, axes=-1)),
        (rms_norm, partial(own_statistics_plain, axes=-1, centred=False)),
        (instance_norm, partial(own_statistics_plain, axes=1)),
        (partial(group_norm, num_groups=4), partial(group_plain, groups=4)),
    ],
    ids=["layer", "rms", "instance", "group"],
)
def test_each_norm_is_within_a_few_roundings(ours, plain, dtype):
    x, dy = normal((3, 200, 96), 0, dtype, 300, 10), normal((3, 200, 96), 1, dtype, 1, 0.3)
    shift = 0 if ours is rms_norm else 300
    y, (dx,) = value_and_pullback(plain, f64(dy), f64(x) - shift)
    roundings = 0.5 if x.dtype.itemsize == 2 else 8  # At full width the sums round too, in whatever order.
    for got, wanted in zip(jax.tree.leaves((ours(x), value_and_pullback(ours, dy, x))), (y, y, dx), strict=True):
        assert got.dtype == x.dtype
        assert relative_error(got, wanted) < roundings * float(jnp.finfo(dtype).eps)


@pytest.mark.parametrize("function", [layer_norm, instance_norm, partial(group_norm, num_groups=1)])
def test_an_overflowed_variance_gives_nan(function):
    x = np.float32([[[1e20, -1e20], [-1e20, 1e20]]])
    assert np.isnan([function(x), value_and_pullback(function, x, x)[0]]).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("length", [1024, *thorough(1, 5)])
def test_rms_norm_is_right_for_every_finite_row(length, dtype):
    largest = float(jnp.finfo(dtype).max)
    sizes = np.array([0, *np.logspace(-36, 38, 149), largest])[:, None]
    rows = np.random.default_rng(0).uniform(0.5, 1, (len(sizes), length)) * (-1) ** np.arange(length)
    spikes = np.where(np.arange(length) == length - 1, sizes, 1)
    x, scale = jnp.asarray(np.concatenate([sizes * rows, spikes]), dtype), np.full(length, 0.01, np.float32)

    def plain(x, scale):
        return own_statistics_plain(x, -1, centred=False) * scale[None]

    dy = normal(x.shape, 1, dtype)
    y, (dx, dscale) = value_and_pullback(lambda x, scale: rms_norm(x, scale=scale), dy, x, scale)
    exact_y, (exact_dx, exact_dscale) = value_and_pullback(plain, f64(dy), f64(x), f64(scale))
    rounding, tiny = max(float(jnp.finfo(dtype).eps), 1e-5), float(jnp.finfo(dtype).tiny)
    for got in (y, rms_norm(x, scale=scale)):
        np.testing.assert_allclose(f64(got), exact_y, rtol=rounding, atol=tiny)
    assert_close(dscale, exact_dscale, 1e-4)
    # dx is a difference of terms of about dy * scale / rms, or else below the smallest float.
    term = 0.01 * np.abs(f64(dy)).max(1, keepdims=True) / np.sqrt((f64(x) ** 2).mean(1, keepdims=True) + 1e-5)
    assert (np.abs(f64(dx) - exact_dx) <= rounding * term + 1e-33).all()


def test_a_huge_row_spoils_no_other():
    x = np.float32([[3, 4], [-1e30, -1e30]])
    y, (_, dscale) = value_and_pullback(
        lambda x, s: rms_norm(x, scale=s), np.float32([[1, 1], [0, 0]]), x, np.ones(2, "f")
    )
    assert_values([*y, dscale], [[0.848528, 1.131371], [-1, -1], [0.848528, 1.131371]])
    spread = jax.vmap(partial(rms_norm, axis_name="i"), 1, 1, "i")(x[..., None])
    assert_values(spread, y)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x: batch_norm_train(x)[0], partial(own_statistics_plain, axes=(0, 1))),
        (lambda x: batch_moments(x).variance, partial(jnp.var, axis=(0, 1))),
        (layer_norm, partial(own_statistics_plain, axes=-1)),
        (rms_norm, partial(own_statistics_plain, axes=-1, centred=False)),
        (partial(group_norm, num_groups=4), partial(group_plain, groups=4)),
    ],
    ids=["batch", "moments", "layer", "rms", "group"],
)
@pytest.mark.thorough
def test_a_small_gradient_survives_a_huge_variance(ours, plain):
    for deviation in (1e9, 1e10, 1e15, 1e18):
        x = normal((3, 20, 16), 0, "float32", deviation, deviation)
        dy = normal(ours(x).shape, 1) * 1e-10
        (dx,), (exact,) = value_and_pullback(ours, dy, x)[1], value_and_pullback(plain, f64(dy), f64(x))[1]
        assert relative_error(dx, exact) < 1e-6


@pytest.mark.parametrize("beta", [0.01, 0.6, 1.2, 1.95, 1.99, 2.3, -0.6])
def test_a_general_power_over_the_whole_range(beta):
    # Beyond this range y itself is no normal number.
    reach = min(18, 30 / abs(1 - 2 * beta))
    for x, roundings in [(np.linspace(0.5, 2, 5000), 6), (np.logspace(-reach, reach, 5000), 150)]:
        x, function = np.float32(x), partial(lrn, depth_radius=0, bias=0, beta=beta)
        for y in (function(x), jax.vjp(function, x)[0]):
            np.testing.assert_allclose(y, f64(x) ** (1 - 2 * beta), rtol=roundings * 2**-23)


def test_a_general_power_of_a_negative_base_is_nan():
    y, _ = jax.vjp(partial(lrn, depth_radius=0, bias=-2, beta=0.6), np.float32([1, 2]))
    assert np.isnan(y[0])
    assert_values(y[1], 2**0.4)


def test_lrn_near_the_largest_floats():
    assert_values(lrn([5e18, 1e19]), [0.447214, 0.894427])
    assert_values(lrn_grad([5e18, 1e19], [1e10, 0]) * 1e10, [7.155418, -3.577709])


@pytest.mark.parametrize("beta", [0.25, 0.5, 0.75, 1, 2, 0.6, jnp.array(0.5)], ids=str)
def test_an_lrn_window_that_overflows_gives_nan(beta):
    x = np.float32([1e20, 2e20, 1, 1, 1, 1])
    function = partial(lrn, depth_radius=1, beta=beta)
    y, (dx,) = value_and_pullback(function, np.ones_like(x), x)
    for result in (function(x), y, dx):
        assert np.isnan(result[:3]).all()
        assert np.isfinite(result[4:]).all()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("radius", [2, *thorough(5)])
@pytest.mark.parametrize(
    ("beta", "bias", "y_range", "dx_range"),
    [
        (0.5, 1, (1e-30, 1e18), (1e-30, 1e17)),
        (0.75, 1, (1e-30, 1e18), (1e-30, 1e15)),
        (0.6, 2, (1e-30, 1e18), (1e-30, 1e15)),
        (1, 1, (1e-30, 1e18), (1e-30, 1e13)),
        (2, 1, (1e-30, 1e11), (1e-30, 1e8)),
        (0.75, 0, (1e-17, 1e18), (1e-10, 1e9)),
    ],
)
def test_lrn_at_both_ends_of_its_stated_range(beta, bias, y_range, dx_range, radius):
    x, dy = normal((3, 14)), normal((3, 14), 1)
    options = {"depth_radius": radius, "bias": bias, "beta": beta}
    plain = partial(lrn_plain, window={1: (radius, radius)}, bias=bias, alpha=1, beta=beta)
    exact = jax.jit(partial(value_and_pullback, plain))
    for unit in y_range:
        assert relative_error(lrn(x * unit, **options), exact(f64(dy), f64(x * unit))[0]) < 1e-5
    for unit in dx_range:
        assert relative_error(lrn_grad(x * unit, dy, **options), exact(f64(dy), f64(x * unit))[1][0]) < 1e-5


def test_float16_squares_do_not_overflow():
    y, moments = batch_norm_train(np.float16([-300, 300]), axis=(), epsilon=1e-5)
    assert (y.dtype, moments.variance.dtype) == ("float16", "float32")
    assert_values([*y, moments.variance], [-1, 1, 90000])


@pytest.mark.parametrize(
    ("dtype", "mean", "deviation"),
    [("bfloat16", 0, 1), ("bfloat16", 100, 3), ("bfloat16", 0, 1e15), ("float16", 0, 1), ("float16", 300, 30)],
)
@pytest.mark.parametrize("dy_spread", [(1, 0.01), *thorough((0, 1), (1000, 10))])
def test_half_precision_is_rounded_once(dtype, mean, deviation, dy_spread):
    shape = (16, 20, 20, 4)
    x, dy = normal(shape, 0, dtype, mean, deviation), normal(shape, 1, dtype, *dy_spread)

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
