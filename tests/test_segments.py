"""Each segment gets what it gets alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks.hard_inputs import HARD_INPUTS
from jaxnorm import group_norm, instance_norm
from tests.reference import assert_close, f64, make_mesh, normal, own_statistics_plain, thorough, value_and_pullback

NORMS = {"group": partial(group_norm, num_groups=2), "instance": instance_norm}
SCALE = np.float32([1, 2, -1, 0.5])
both_norms = pytest.mark.parametrize("name", NORMS)


def drawn_ids(shape):
    """In any order. Segment 3 is empty, and -1 and 5 are padding."""
    return np.random.default_rng(0).choice([-1, 0, 1, 2, 4, 5], shape, p=[0.1, 0.5, 0.2, 0.05, 0.05, 0.1])


def one_by_one(name, ids, mask, x, scale, **options):
    return sum(NORMS[name](x, scale=scale, offset=scale, mask=(ids == id) & mask, **options) for id in range(5))


def together(name, ids, mask, x, scale, **options):
    return NORMS[name](x, scale=scale, offset=scale, mask=mask, segment_ids=ids, num_segments=5, **options)


@both_norms
@pytest.mark.parametrize(
    ("shape", "ids_shape", "mask_shape", "options"),
    [
        ((700, 4), (700, 1), (1, 1), {"batch_axis": ()}),
        pytest.param((2, 4, 300), (2, 1, 300), (2, 4, 300), {"axis": 1}, marks=pytest.mark.thorough),
        pytest.param((2, 9, 7, 4), (1, 9, 1, 1), (2, 1, 7, 1), {}, marks=pytest.mark.thorough),
        pytest.param((6, 2, 5, 4), (6, 2, 5, 1), (6, 1, 1, 1), {"batch_axis": 1}, marks=pytest.mark.thorough),
    ],
    ids=["nodes", "sound", "rows of images", "images"],
)
def test_values_and_gradients(name, shape, ids_shape, mask_shape, options):
    ids, mask = drawn_ids(ids_shape), np.asarray(normal(mask_shape, 2)) > -1
    x, dy = (jnp.where((ids >= 0) & (ids < 5) & mask, normal(shape, seed, mean=3), np.nan) for seed in (0, 1))
    assert_close(
        *(value_and_pullback(partial(f, name, ids, mask, **options), dy, x, SCALE) for f in (together, one_by_one))
    )


@pytest.mark.parametrize("transform", ["vmap over ids", "jvp", *thorough("vmap", "named vmap", "hessian")])
def test_transformations(transform):
    x, ids = normal((3, 1, 20, 4)), drawn_ids((3, 1, 20, 1))

    def run(function):
        def f(x, ids, **options):
            return function("group", ids, ids < 9, x, SCALE, **options)

        if transform == "jvp":
            return jax.jvp(lambda x: f(x, ids[0]), (x[0],), (x[1],))
        if transform == "hessian":
            return jax.hessian(lambda x: jnp.sin(f(x, ids[0])).sum())(x[0])
        mapped = jax.vmap(partial(f, axis_name="i" if "named" in transform else None), axis_name="i")
        mapped = (lambda x, ids: jax.vmap(f, (None, 0))(x[0], ids)) if "ids" in transform else mapped
        return value_and_pullback(lambda x: mapped(x, ids), jnp.cos(x), x)

    assert_close(*(jax.jit(partial(run, function))() for function in (together, one_by_one)))


@pytest.mark.parametrize("spec", [P(None, "a"), *thorough(P("a"))], ids=["positions", "examples"])
@pytest.mark.parametrize("how", ["explicit", "shard_map", *thorough("automatic")])
def test_on_a_mesh(how, spec):
    x, dy, ids = np.asarray(normal((4, 1200, 4))), np.asarray(normal((4, 1200, 4), 1)), drawn_ids((4, 1200, 1))

    def function(ids, x, axis_name=None):
        return together("group", ids, None, x, SCALE, axis_name=axis_name)

    expected = value_and_pullback(partial(function, ids), dy, x)
    with jax.set_mesh(make_mesh((4,), ("a",), AxisType.Explicit if how == "explicit" else AxisType.Auto)):
        if how == "shard_map":
            function = jax.shard_map(
                partial(function, axis_name="a" if spec[0] is None else None), in_specs=spec, out_specs=spec
            )
        run = jax.jit(lambda ids, dy, x: value_and_pullback(partial(function, ids), dy, x))
        assert_close(run(*jax.device_put((ids, dy, x), spec)), expected)


@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.usefixtures("optimized")
@pytest.mark.thorough
def test_accuracy_of_a_huge_segment_among_many_small_ones(name):
    x = HARD_INPUTS[name]()
    ids = np.where(np.arange(len(x)) % 1009 == 1, np.arange(len(x)) // 4036 + 1, 0)
    y = instance_norm(x[None, :, None], segment_ids=ids[None, :, None], num_segments=2000).ravel()
    for id in (0, 1, 500):
        expected = own_statistics_plain(f64(x[ids == id]), 0)
        np.testing.assert_allclose(np.asarray(y)[ids == id], expected, rtol=5e-5, atol=2e-5 * expected.std())


@both_norms
def test_a_constant_segment_gives_exactly_the_offset(name):
    ids = np.arange(900).reshape(1, -1, 1) % 3
    x = np.broadcast_to(np.float32([1e30, 1234.567, -0.1])[ids], (1, 900, 4))
    np.testing.assert_array_equal(NORMS[name](x, offset=0.7, segment_ids=ids, num_segments=3), np.float32(0.7))


@pytest.mark.thorough
def test_memory_follows_the_data_and_not_the_segments():
    def scratch(nodes, count):
        x, ids = jax.ShapeDtypeStruct((nodes, 64), "float32"), jax.ShapeDtypeStruct((nodes, 1), "int32")
        gradient = jax.grad(
            lambda x, ids: jnp.sin(instance_norm(x, batch_axis=(), segment_ids=ids, num_segments=count)).sum()
        )
        return jax.jit(gradient).lower(x, ids).compile().memory_analysis().temp_size_in_bytes

    base = scratch(8192, 16)
    assert scratch(8192, 160) < 1.1 * base
    assert scratch(81920, 160) < 11 * base


def test_ids_as_people_hold_them():
    x, expected = [[1], [3], [10], [30], [7]], [[-1], [1], [-1], [1], [0]]
    for ids in ([[0], [0], [1], [1], [2**32]], np.uint8([[0], [0], [1], [1], [255]])):
        assert_close(instance_norm(x, batch_axis=(), epsilon=0, segment_ids=ids, num_segments=2), np.float32(expected))
    assert instance_norm(np.zeros((0, 3)), batch_axis=(), segment_ids=np.zeros((0, 1), int), num_segments=2).shape == (
        0,
        3,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_segments": None}, "go together"),
        ({"segment_ids": None}, "go together"),
        ({"num_segments": 0}, "positive integer"),
        ({"segment_ids": np.zeros((6, 1))}, "must be integers"),
        ({"segment_ids": np.zeros(6, int)}, r"segment_ids\[:, None\]"),
        ({"segment_ids": np.zeros((6, 4), int)}, "size 1 along the channel"),
        ({"batch_axis": 0}, r"pass batch_axis=\(\)"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        group_norm(
            np.ones((6, 4)), 2, **{"batch_axis": (), "segment_ids": np.zeros((6, 1), int), "num_segments": 2, **options}
        )
