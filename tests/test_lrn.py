from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads

from jaxnorm import lrn, lrn_grad
from tests.reference import assert_close, assert_values, f64, lrn_loop, lrn_plain, normal, thorough, value_and_pullback

RAMP = np.float32([1, 2, 3, 4])


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        (RAMP, {"depth_radius": 1, "bias": 2, "beta": 1}, [1 / 7, 1 / 8, 3 / 31, 4 / 27]),
        (RAMP, {"depth_radius": (0, 1), "beta": 1}, [1 / 6, 1 / 7, 3 / 26, 4 / 17]),
        (RAMP, {"depth_radius": (1, 0), "beta": 1}, [1 / 2, 1 / 3, 3 / 14, 2 / 13]),
        ([1, 2, 2], {"depth_radius": 2**31 - 1, "bias": 7}, [0.25, 0.5, 0.5]),
        ([1e5, 1, 1, 1, 1, 1], {"depth_radius": 1}, [1, 1e-5, 0.5, 0.5, 0.5, 0.57735]),
        (
            [100, 200, 300, 400, 500, 600],
            {"depth_radius": 2, "alpha": 1e-4 / 5, "beta": 0.75},
            [36.74196, 46.47362, 46.53024, 43.95363, 56.74354, 73.62382],
        ),
        (np.ones((3, 3)), {"depth_radius": 1, "beta": 1, "axis": (0, 1)}, 1 / np.array([5, 7, 5, 7, 10, 7, 5, 7, 5])),
        ([0, 0, 2], {"depth_radius": 0, "bias": 0, "beta": 0}, [0, 0, 2]),
    ],
)
def test_known_values(x, options, expected):
    assert_values(lrn(x, **options), expected)


@pytest.mark.parametrize(("radius", "expected"), [((0, 1), [0, 3 / 98, -3 / 49, 0]), ((1, 0), [-1 / 9, -1 / 18, 0, 0])])
def test_gradient_runs_over_the_mirrored_window(radius, expected):
    assert_values(jax.grad(lambda x: lrn(x, depth_radius=radius, beta=1)[1])(RAMP), expected)


def test_known_gradient():
    dx = lrn_grad([1, 2, 3, 4, 5], [2, 3, 4, 5, 6], depth_radius=2, alpha=2)
    assert_values(dx, [0.300068, 0.171165, -0.117088, -0.080969, 0.023107])


def test_known_hessian():
    hessian = jax.hessian(lambda x: lrn(x, depth_radius=1, beta=1)[0])(RAMP[:2])
    assert_values(hessian, [[-7 / 54, -1 / 27], [-1 / 27, 5 / 54]])


@pytest.mark.parametrize("radius", [1, 30, *thorough(4, 7, 16)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("first", [np.nan, *thorough(np.inf, 1e18)])
def test_a_bad_value_reaches_only_its_window(radius, axis, first):
    clean = np.ones((70, 70), np.float32)
    spoiled = clean.copy()
    spoiled[0, 0] = first
    run = partial(value_and_pullback, partial(lrn, depth_radius=radius, axis=axis), clean)
    (y, (dx,)), (clean_y, (clean_dx,)) = run(spoiled), run(clean)
    for got, wanted, reach in [(y, clean_y, radius), (dx, clean_dx, 2 * radius)]:
        np.testing.assert_array_equal(np.delete(got, range(reach + 1), axis), np.delete(wanted, range(reach + 1), axis))


def test_float16_squares_do_not_overflow():
    x = np.float16([300, 400, 0])
    y, (dx,) = value_and_pullback(partial(lrn, depth_radius=2, alpha=2e-5, beta=0.75), np.ones_like(x), x)
    np.testing.assert_array_equal(y, np.float16([78.25423, 104.339, 0]))
    chex.assert_tree_all_finite(dx)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
def test_empty(shape):
    x = jnp.zeros(shape)
    y, (dx,) = value_and_pullback(lrn, x, x)
    chex.assert_shape([y, dx, lrn_grad(x, x)], shape)


@st.composite
def problems(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    axes = draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=2, unique=True))
    shape[axes[0]] = draw(st.sampled_from([1, 2, 7, 13, 45]))
    sides = st.sampled_from([0, 1, 2, 3, 6, 20, 100])
    window = {axis: (draw(sides), draw(sides)) for axis in axes}
    beta = draw(st.sampled_from([0.25, 0.5, 0.75, 1.0, 1.75, 0.6, 0.0, -0.5]))
    return tuple(shape), window, beta


@given(problems(), st.sampled_from(["float16", "bfloat16", "float32"]))
def test_matches_a_loop_and_autodiff(problem, dtype):
    shape, window, beta = problem
    x, dy = normal(shape, 0, dtype, deviation=2), normal(shape, 1, dtype)
    options = {"depth_radius": tuple(window.values()), "axis": tuple(window), "bias": 1.5, "alpha": 0.3, "beta": beta}
    y, (dx,) = jax.jit(partial(value_and_pullback, partial(lrn, **options)))(dy, x)

    plain = partial(lrn_plain, window=window, bias=1.5, alpha=0.3, beta=beta)
    _, (expected_dx,) = jax.jit(partial(value_and_pullback, plain))(np.float32(dy), np.float32(x))
    tolerance = max(float(jnp.finfo(dtype).eps), 1e-5)
    chex.assert_type([y, dx], x.dtype)
    assert_close(y, lrn_loop(x, window, 1.5, 0.3, beta), tolerance)
    assert_close((dx, lrn_grad(x, dy, **options)), (expected_dx, expected_dx), tolerance)


@pytest.mark.parametrize(
    "radius", [(6, 6), (64, 64), (70, 0), (149, 148), *thorough((16, 16), (0, 70), (1, 99), (20, 21))]
)
@pytest.mark.parametrize("axis", [1, *thorough(0)])
def test_wide_windows(radius, axis):
    shape = (150, 3) if axis == 0 else (3, 150)
    x, dy = normal(shape), normal(shape, 1)
    ours = partial(lrn, depth_radius=radius, axis=axis)
    plain = partial(lrn_plain, window={axis: radius}, bias=1.0, alpha=1.0, beta=0.5)
    assert_close(value_and_pullback(ours, dy, x), value_and_pullback(plain, dy, x))


@pytest.mark.parametrize("radius", [1, 2, 3])
def test_box_windows(radius):
    x, dy = normal((9, 8, 2)), normal((9, 8, 2), 1)
    ours = partial(lrn, depth_radius=[(radius, radius - 1), (radius, radius)], axis=(0, 1))
    plain = partial(lrn_plain, window={0: (radius, radius - 1), 1: (radius, radius)}, bias=1.0, alpha=1.0, beta=0.5)
    assert_close(value_and_pullback(ours, dy, x), value_and_pullback(plain, dy, x))


def test_zeros_at_the_edge_with_no_bias():
    x, dy = np.float32([0, 0, 3, 1, 0, 0]), normal(6)
    plain = partial(lrn_plain, window={0: (2, 2)}, bias=0.0, alpha=1.0, beta=0.5)
    assert_close(lrn_grad(x, dy, depth_radius=2, bias=0), value_and_pullback(plain, dy, x)[1])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("window", [(-1, (1, 2)), (0, 1), ((0, 1), ((1, 0), (2, 1))), (1, 6)])
@pytest.mark.thorough
def test_finite_differences_in_every_argument(window):
    axis, radius = window

    def function(x, bias, alpha, beta):
        return lrn(x, depth_radius=radius, bias=bias, alpha=alpha, beta=beta, axis=axis)

    arguments = normal((4, 15), dtype="float64"), *jnp.array([1.5, 0.3, 0.6])
    assert function(*arguments).dtype == np.float64
    check_grads(jax.jit(function), arguments, order=2)


def test_scalar_gradients_match_autodiff():
    x, dy = normal((5, 9)), normal((5, 9), 1)
    scalars = jnp.array([1.5, 0.3, 0.6])
    ours = value_and_pullback(lambda s: lrn(x, depth_radius=(1, 2), bias=s[0], alpha=s[1], beta=s[2]), dy, scalars)
    assert_close(ours, value_and_pullback(lambda s: lrn_plain(x, {1: (1, 2)}, *s), dy, scalars))


def test_values_far_from_one_keep_their_gradient():
    x, dy = normal((3, 7)), normal((3, 7), 1)
    gradient = partial(lrn_grad, dy=dy, depth_radius=1, bias=0, beta=0.75)
    for unit in (1e-12, 1e12):
        assert_close(f64(gradient(x * unit)) * unit**1.5, gradient(x))


def test_the_program_grows_with_the_logarithm_of_the_radius():
    def lines(radius):
        gradient = jax.jit(jax.grad(lambda x: lrn(x, depth_radius=radius).sum()))
        return len(gradient.lower(jnp.ones((2, 50_000))).as_text().splitlines())

    assert max(lines(1000), lines(20_000), lines(2**31 - 1)) <= 2 * lines(64)
