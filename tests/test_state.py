"""Running statistics, merged moments and folding."""

import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnorm import (
    Moments,
    RunningStats,
    Stream,
    batch_moments,
    batch_norm,
    batch_norm_step,
    batch_norm_train,
    fold_batch_norm,
    init_running,
    init_stream,
    merge_moments,
    update_running,
    update_stream,
)
from tests.reference import assert_close, assert_values, f64, normal

OLD = RunningStats(np.float32([7]), np.float32([9]))


def test_stored_field_names_never_change():
    assert RunningStats._fields == ("mean", "variance")
    assert Moments._fields == ("mean", "variance", "count")
    assert Stream._fields == ("mean", "variance", "count", "mean_remainder", "variance_remainder", "count_remainder")


def test_records_that_were_pickled_by_the_first_release_open():
    for record, name in [(RunningStats, b"jaxnorm._running\nRunningStats"), (Moments, b"jaxnorm._moments\nMoments")]:
        assert pickle.loads(b"c" + name + b"\n.") is record


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("shape", "expected"), [(3, (3,)), ([2, 3], (2, 3)), ((), ())])
def test_init(shape, expected):
    for given, dtype in [(None, np.float64), ("float32", np.float32)]:
        wanted = RunningStats(np.zeros(expected, dtype), np.ones(expected, dtype))
        chex.assert_trees_all_equal(init_running(shape, given), wanted, strict=True)


@pytest.mark.parametrize(("unbiased", "variance"), [(False, 1.0), (True, 1.1)])
def test_update(unbiased, variance):
    _, running = batch_norm_step([[1], [3]], init_running(1), training=True, decay=0.9, unbiased=unbiased)
    assert_values(running, [0.2, variance])


def test_an_unbiased_update_from_one_value_keeps_the_variance():
    y, running = batch_norm_step([[5]], OLD, training=True, scale=2, offset=3, decay=0.5, unbiased=True)
    assert_values([y[0], *running], [3, 6, 9])


@pytest.mark.parametrize("unbiased", [False, True])
@pytest.mark.parametrize(
    ("x", "mask", "is_finite"),
    [
        (np.zeros((0, 1)), None, True),
        ([[1], [2]], [[False], [False]], True),
        ([[1], [np.inf]], None, False),
        ([[1], [np.nan]], None, False),
        ([[-1e30], [1e30]], None, False),
    ],
)
def test_a_bad_batch_leaves_the_state_alone(x, mask, is_finite, unbiased):
    y, running = batch_norm_step(x, OLD, training=True, mask=mask, unbiased=unbiased)
    chex.assert_trees_all_equal(running, OLD)
    assert np.isfinite(y).all() == is_finite


def test_a_bad_channel_does_not_hold_back_the_others():
    _, running = batch_norm_step([[1, 1], [np.inf, 5]], init_running(2), training=True, decay=0)
    assert_values(running, [[0, 3], [1, 4]])


def test_narrow_statistics_become_float32_and_do_not_stall():
    running, moments = RunningStats(jnp.zeros(1, "bfloat16"), jnp.ones(1, "bfloat16")), batch_moments([[3], [7]])
    for _ in range(2000):
        running = update_running(running, moments)
    chex.assert_type(list(running), np.float32)
    np.testing.assert_allclose(running, [[5], [4]], rtol=1e-5)


@pytest.mark.usefixtures("x64")
def test_float64_batches_give_float64_statistics():
    x = np.array([[1e8], [1e8 + 2]])
    _, running = batch_norm_step(x, init_running(1, "float32"), training=True, decay=0)
    assert_values(batch_norm_step(x, running, training=False, epsilon=0)[0], [-1, 1])


def feed(stream, batch, times):
    moments = batch_moments(batch)
    return jax.lax.fori_loop(0, times, lambda _, stream: update_stream(stream, moments), stream)


@pytest.mark.usefixtures("optimized")
def test_a_long_stream_still_moves():
    stream = feed(feed(init_stream(1), [[99], [101]], 300_000), [[100], [102]], 300_000)
    np.testing.assert_allclose(stream.moments, [[100.5], [1.25], [1_200_000]], rtol=2e-7)


def test_a_few_values_at_a_time_move_a_stream_of_a_billion():
    stream = feed(update_stream(init_stream(1), ([100], [1], [1e9])), [[109], [111]], 50_000)
    share = 1e5 / (1e9 + 1e5)
    expected = [[100 + 10 * share], [1 + 100 * share * (1 - share)], [1e9 + 1e5]]
    np.testing.assert_allclose(stream.moments, expected, rtol=2e-7)


def test_a_stream_keeps_the_variance_of_values_whose_mean_it_cannot_hold():
    """The floats here lie 8 apart, so the mean so far lives in its remainder."""
    stream, values = init_stream(1), 1e8 + 8.0 * np.array([0, 1, 0, 0, 1, 1, 0, 0, 0, 1])
    for value in values:
        stream = update_stream(stream, batch_moments([[value]]))
    assert_values([stream.variance, stream.mean - 1e8 + stream.mean_remainder], [values.var(), values.mean() - 1e8])


def test_no_gradient_passes_through_a_stream():
    def total(x, stream):
        return sum(update_stream(stream, batch_moments(x))).sum()

    stream = update_stream(init_stream(1), batch_moments([[0], [2]]))
    for gradient in jax.tree.leaves(jax.grad(total, (0, 1))(normal((4, 1)), stream)):
        np.testing.assert_array_equal(gradient, 0)


def test_a_stream_skips_bad_batches_channel_by_channel():
    stream = update_stream(init_stream(4), batch_moments([[0] * 4, [2] * 4]))
    bad = batch_moments([[np.inf, -1e30, 5, 4], [1, 1e30, 5, 4]], mask=[[True, True, False, True]])
    assert_values(update_stream(stream, bad).moments, [[1, 1, 1, 2.5], [1, 1, 1, 2.75], [2, 2, 2, 4]])


def test_merged_moments_have_the_gradient_of_the_whole_batch():
    x = normal((7, 2))
    merged = jax.jacobian(lambda x: merge_moments(batch_moments(x[:2]), batch_moments(x[2:]))[:2])
    assert_close(jax.jit(merged)(x), jax.jit(jax.jacobian(lambda x: (x.mean(0), x.var(0))))(x))


def test_no_gradient_passes_through_the_update():
    def total(x, running, decay):
        return sum(batch_norm_step(x, running, training=True, decay=decay)[1]).sum()

    for gradient in jax.tree.leaves(jax.grad(total, (0, 1, 2))(normal((4, 1)), OLD, 0.9)):
        np.testing.assert_array_equal(gradient, 0)


def test_a_step_is_its_parts():
    x, running = normal((4, 3, 5)), RunningStats(normal(3, 1), jnp.exp(normal(3, 2)))
    options = {"scale": normal(3, 3), "offset": normal(3, 4), "epsilon": 0.1, "axis": 1, "mask": x > -1}
    y, moments = batch_norm_train(x, **options)
    assert_close(batch_norm_step(x, running, training=True, **options), (y, update_running(running, moments)))
    assert_close(batch_norm_step(x, running, training=False, **options), (batch_norm(x, *running, **options), running))


def test_merge():
    merged = merge_moments(batch_moments([[0], [2]]), batch_moments([[10], [12], [14], [16]]))
    assert_values(merged, [9, 35.6667, 6])


@pytest.mark.parametrize("nothing", [Moments([0], [0], [0]), Moments([np.nan], [np.inf], [0])])
def test_merging_nothing_changes_nothing(nothing):
    moments = Moments(*np.float32([[1e30], [0.3], [5]]))
    chex.assert_trees_all_equal(merge_moments(moments, nothing), merge_moments(nothing, moments), moments)
    assert_values(merge_moments(nothing, nothing), [0, 0, 0])


def test_merging_many_batches():
    batches = normal((200, 50, 2), mean=100)
    merged, _ = jax.lax.scan(
        lambda total, x: (merge_moments(total, batch_moments(x)), None), Moments(*jnp.zeros((3, 2))), batches
    )
    assert_close(merged, (f64(batches).mean((0, 1)), f64(batches).var((0, 1)), np.full(2, 10_000)))


def test_fold():
    kernel, bias = fold_batch_norm([[1, 2], [3, 4]], None, [1, 2], 3, scale=[20, 200], epsilon=1, out_axis=1)
    assert_values(kernel, [[10, 200], [30, 400]])
    assert_values(bias, [-10, -200])


def test_fold_takes_the_bias_of_an_equinox_convolution():
    convolution = eqx.nn.Conv2d(2, 3, 2, key=jax.random.key(0))
    x, statistics = normal((2, 4, 4)), (normal(3, 1), jnp.exp(normal(3, 2)))
    kernel, bias = fold_batch_norm(convolution.weight, convolution.bias, *statistics, out_axis=0)
    assert bias.shape == (3, 1, 1)
    folded = eqx.tree_at(lambda layer: (layer.weight, layer.bias), convolution, (kernel, bias))
    assert_close(folded(x), batch_norm(convolution(x), *statistics, axis=0))


def test_fold_keeps_dtypes_and_the_precision_of_a_wide_bias():
    kernel, bias = fold_batch_norm(
        jnp.ones((2, 3), "bfloat16"), np.float32([1001, 1002]), 1000, 1, out_axis=0, epsilon=0
    )
    assert (kernel.dtype, bias.dtype) == (jnp.bfloat16, np.float32)
    assert_values(bias, [1, 2])
