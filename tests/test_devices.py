"""Sharded runs equal a one-device run, and communicate little."""

import math
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from benchmarks import hlo
from benchmarks.hard_inputs import HARD_INPUTS
from jaxnorm.layers import equinox
from tests.reference import assert_close, assert_values, f64, make_mesh, normal, thorough, value_and_pullback

SHAPE = (24, 4, 14, 6)
X, DY, SCALE, OFFSET = normal(SHAPE, mean=3), normal(SHAPE, 1), normal(6, 2), normal(6, 3)
# On 8 devices the shards hold 3, 1, 0, 2, 3, 3, 0 and 3 valid rows.
VALID = np.array([row < count for count in (3, 1, 0, 2, 3, 3, 0, 3) for row in range(3)])
MASK = VALID.reshape(-1, 1, 1, 1)
PADDED_X, PADDED_DY = jnp.where(MASK, X, np.nan), jnp.where(MASK, DY, np.inf)


def layer(x, scale, offset, mask=None, **options):
    return jaxnorm.batch_norm_train(x, scale=scale, offset=offset, mask=mask, **options)


def with_gradients(function, x, dy, scale, offset, mask=None):
    y, pullback, moments = jax.vjp(partial(function, mask=mask), x, scale, offset, has_aux=True)
    return y, *pullback(dy), moments


def assert_equals_one_device(results):
    y, dx, *rest = jax.tree.map(np.asarray, results)
    y, dx = y.reshape(SHAPE), dx.reshape(SHAPE)
    assert_close((y[VALID], dx[VALID], rest), with_gradients(layer, X[VALID], DY[VALID], SCALE, OFFSET))
    np.testing.assert_array_equal([y[~VALID], dx[~VALID]], 0)


def collectives(function, *arguments, **jit_options):
    return hlo.collectives(jax.jit(function, **jit_options).lower(*arguments).compile().as_text())


SPECS = [P(("a", "b")), P("a", "b"), P(None, "a", "b"), P("a", None, None, "b"), P()]


def place(mesh, spec, *arrays):
    def sharding(array):
        return NamedSharding(
            mesh, P(*(name if size > 1 else None for name, size in zip(spec, array.shape, strict=False)))
        )

    return [jax.device_put(array, sharding(array)) for array in arrays]


@pytest.mark.parametrize("spec", [SPECS[3], *thorough(*SPECS[:3], SPECS[4])], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_jit(kind, spec):
    mesh = make_mesh((4, 2), ("a", "b"), kind)
    x, dy, mask = place(mesh, spec, PADDED_X, PADDED_DY, MASK)
    with jax.set_mesh(mesh):
        results = jax.jit(partial(with_gradients, layer))(x, dy, np.asarray(SCALE), np.asarray(OFFSET), mask)
    assert_equals_one_device(results)
    assert results[0].sharding.is_equivalent_to(x.sharding, 4)
    assert results[-1].mean.sharding.is_fully_replicated or len(spec) == 4


def everything(x, dy, scale):
    running = jaxnorm.init_running(6)
    functions = [
        partial(jaxnorm.lrn, depth_radius=(1, 2)),
        partial(jaxnorm.lrn, depth_radius=2, axis=(1, 2)),
        partial(jaxnorm.lrn, depth_radius=6, axis=2),
        lambda x: jaxnorm.batch_norm(x, scale, 2.0),
        lambda x: jaxnorm.batch_renorm(x, running, scale=scale)[0],
        lambda x: jaxnorm.layer_norm(x, scale=scale, mask=MASK),
        lambda x: jaxnorm.rms_norm(x, axis=(1, 3)),
        lambda x: jaxnorm.group_norm(x, 3, scale=scale),
        lambda x: jaxnorm.group_norm(x, 3, scale=scale, batch_axis=(0, 1, 2), mask=MASK),
        lambda x: jaxnorm.instance_norm(x, offset=scale, mask=np.arange(14).reshape(1, 1, 14, 1) < 9),
    ]
    return (
        [value_and_pullback(function, dy, x) for function in functions],
        [function(x) for function in functions[-5:]],
        jaxnorm.lrn_grad(x, dy),
        jaxnorm.batch_norm_grad(x, dy, scale, 2.0, scale=scale),
        jaxnorm.batch_norm_step(x, running, training=True),
    )


@pytest.mark.parametrize("spec", SPECS[1:4], ids=str)
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.thorough
def test_every_other_operation_under_jit(kind, spec):
    mesh = make_mesh((4, 2), ("a", "b"), kind)
    x, dy = place(mesh, spec, X, DY)
    with jax.set_mesh(mesh):
        results = jax.jit(everything)(x, dy, np.asarray(SCALE))
    assert_close(results, jax.jit(everything)(X, DY, SCALE))


def test_an_explicitly_sharded_array_outside_a_mesh_context():
    (x,) = place(make_mesh((4, 2), ("a", "b"), AxisType.Explicit), P("a", None, None, "b"), X)
    assert_close((layer(x, SCALE, OFFSET), jaxnorm.lrn(x)), (layer(X, SCALE, OFFSET), jaxnorm.lrn(X)))


def sharded_layer(check_vma, mesh=None):
    rows = P("batch")
    mapped = jax.shard_map(
        partial(layer, axis_name="batch"),
        mesh=mesh or make_mesh(),
        in_specs=(rows, P(), P(), rows),
        out_specs=(rows, P()),
        check_vma=check_vma,
    )
    return lambda x, scale, offset, mask: mapped(x, scale, offset, mask)


@pytest.mark.parametrize("check_vma", [True, False])
def test_grad_outside_shard_map(check_vma):
    run = jax.jit(partial(with_gradients, sharded_layer(check_vma)))
    assert_equals_one_device(run(PADDED_X, PADDED_DY, SCALE, OFFSET, MASK))


def local_gradients(x, dy, scale, offset, mask, *, already_summed):
    y, dx, *shared, moments = with_gradients(partial(layer, axis_name="batch"), x, dy, scale, offset, mask)
    return y, dx, *(shared if already_summed else jax.lax.psum(shared, "batch")), moments


@pytest.mark.parametrize("check_vma", [True, False])
def test_grad_inside_shard_map(check_vma):
    rows = P("batch")
    run = jax.shard_map(
        partial(local_gradients, already_summed=check_vma),
        mesh=make_mesh(),
        in_specs=(rows, rows, P(), P(), rows),
        out_specs=(rows, rows, P(), P(), P()),
        check_vma=check_vma,
    )
    assert_equals_one_device(jax.jit(run)(PADDED_X, PADDED_DY, SCALE, OFFSET, MASK))


def by_device(array):
    return np.reshape(array, (8, -1, *array.shape[1:]))


def shared_by_all(tree):
    for leaf in jax.tree.leaves(tree):
        assert (np.asarray(leaf) == np.asarray(leaf)[:1]).all()
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], tree)


MAPS = {"vmap": partial(jax.vmap, axis_name="batch"), "pmap": partial(jax.pmap, axis_name="batch", backend="cpu")}


@pytest.mark.parametrize("name", MAPS)
def test_grad_outside_a_map(name):
    mapped = MAPS[name](partial(layer, axis_name="batch"), in_axes=(0, None, None, 0))
    *results, moments = with_gradients(
        lambda *arguments, mask: mapped(*arguments, mask),
        *map(by_device, (PADDED_X, PADDED_DY)),
        np.asarray(SCALE),
        np.asarray(OFFSET),
        by_device(MASK),
    )
    assert_equals_one_device((*results, shared_by_all(moments)))


@pytest.mark.parametrize("name", MAPS)
def test_grad_inside_a_map(name):
    mapped = MAPS[name](partial(local_gradients, already_summed=False), in_axes=(0, 0, None, None, 0))
    y, dx, *shared = mapped(by_device(PADDED_X), by_device(PADDED_DY), SCALE, OFFSET, by_device(MASK))
    assert_equals_one_device((y, dx, *shared_by_all(shared)))


def test_shard_map_over_two_named_axes_in_half_precision():
    spec, x, dy = P("a", "b"), X.astype("bfloat16"), DY.astype("bfloat16")
    mapped = jax.shard_map(
        partial(layer, axis_name=("a", "b")),
        mesh=make_mesh((4, 2), ("a", "b")),
        in_specs=(spec, P(), P()),
        out_specs=(spec, P()),
    )
    results = jax.jit(partial(with_gradients, lambda *arguments, mask: mapped(*arguments)))(x, dy, SCALE, OFFSET)
    expected = with_gradients(layer, x, dy, SCALE, OFFSET)
    assert_close(results[:2], expected[:2], float(jnp.finfo("bfloat16").eps))
    assert_close(results[2:], expected[2:])


@pytest.mark.parametrize("check_vma", [True, False])
def test_lrn_and_given_statistics_in_shard_map(check_vma):
    def function(x, p):
        return jaxnorm.batch_norm(jaxnorm.lrn(x, depth_radius=2, alpha=p[0] ** 2), p, p * p + 1, scale=p)

    rows = P("batch")
    mapped = jax.shard_map(function, mesh=make_mesh(), in_specs=(rows, P()), out_specs=rows, check_vma=check_vma)
    assert_close(*(jax.jit(partial(value_and_pullback, f))(DY, X, SCALE) for f in (mapped, function)))


@pytest.mark.parametrize("name", ["vmap", "shard_map", *thorough("pmap")])
def test_groups(name):
    groups = [[0, 5, 6], [1, 2, 3, 4, 7]]

    def local(x, dy):
        function = partial(layer, axis_name="batch", axis_index_groups=groups)
        return with_gradients(function, x, dy, np.asarray(SCALE), np.asarray(OFFSET))[:2]

    x, dy = np.array(by_device(X)), by_device(DY)
    x[1] = np.nan  # It must stay in its own group.
    spread = partial(jax.shard_map, mesh=make_mesh(), in_specs=P("batch"), out_specs=P("batch"))
    y, dx = (MAPS[name](local) if name in MAPS else jax.jit(spread(local)))(x, dy)
    first = np.array(groups[0])
    assert_close((f64(y)[first], f64(dx)[first]), with_gradients(layer, x[first], dy[first], SCALE, OFFSET)[:2])


@pytest.mark.parametrize(("second", "expected"), [([True, False, False], [4, 12.5, 4]), ([False] * 3, [2, 2 / 3, 3])])
def test_shards_are_weighted_by_count(second, expected):
    x, mask = np.float32([1, 2, 3, 10, 99, 99])[:, None], np.array([True] * 3 + second)[:, None]
    assert_values(jax.jit(sharded_layer(True, make_mesh((2,))))(x, 1.0, 0.0, mask)[1], expected)


def test_known_gradient_across_two_devices():
    mapped = jax.shard_map(
        lambda x, scale: jaxnorm.batch_norm_train(x, scale=scale, epsilon=1e-5, axis=(), axis_name="batch")[0],
        mesh=make_mesh((2,)),
        in_specs=(P("batch"), P()),
        out_specs=P("batch"),
    )
    _, (dx, dscale) = value_and_pullback(
        jax.jit(mapped), np.float32([[1, 0], [0, 2]]), np.float32([[1, 2], [3, 10]]), 1.0
    )
    assert_values(dx, [0.223446, -0.110309, -0.161220, 0.048083])
    assert_values(dscale, 2.545583)


@pytest.mark.parametrize("name", HARD_INPUTS)
@pytest.mark.parametrize("kind", [AxisType.Auto, *thorough(AxisType.Explicit)])
def test_variance_of_millions_of_sharded_values(kind, name):
    values = HARD_INPUTS[name]()
    (x,) = place(make_mesh(kind=kind), P("batch"), values.reshape(256, 128, 128, 1))
    np.testing.assert_allclose(jaxnorm.batch_moments(x).variance, f64(values).var(), rtol=1e-4)


def test_sorted_shards_with_a_large_mean():
    x = np.sort(normal((80_000, 1), mean=9000), 0)
    _, moments = jax.jit(sharded_layer(True))(x, 1.0, 0.0, np.ones(x.shape, bool))
    np.testing.assert_allclose(moments.variance, f64(x).var(), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", *thorough("bfloat16")])
@pytest.mark.parametrize("masked", [True, *thorough(False)])
@pytest.mark.parametrize("how", ["auto", "explicit", "in_shardings", "shard_map"])
def test_a_synchronised_layer_needs_one_small_all_reduce_each_way(how, masked, dtype):
    mesh = make_mesh(kind=AxisType.Explicit if how == "explicit" else AxisType.Auto)
    function = sharded_layer(True) if how == "shard_map" else layer
    arrays = [X.astype(dtype), DY.astype(dtype), MASK]
    options = {"in_shardings": NamedSharding(mesh, P("batch"))} if how == "in_shardings" else {}
    arrays = [np.asarray(array) for array in arrays] if options else place(mesh, P("batch"), *arrays)
    scale, offset = np.asarray(SCALE), np.asarray(OFFSET)

    forward = collectives(lambda x, dy, mask: function(x, scale, offset, mask if masked else None), *arrays, **options)
    both = collectives(
        lambda x, dy, mask: with_gradients(function, x, dy, scale, offset, mask if masked else None), *arrays, **options
    )
    assert len(forward) == 1  # It carries each device's four statistics.
    assert len(both) - len(forward) <= 1
    assert all(kind == "all-reduce" for kind, _ in both)
    # The backward has two sums for dx and two for the parameters. XLA may send those of dy with the statistics.
    assert sum(size for _, size in both) <= (4 * mesh.size + 4) * SHAPE[-1]


@pytest.mark.parametrize("how", ["in_shardings", "auto", "explicit"])
@pytest.mark.parametrize(
    ("shape", "axis", "sharded", "devices"),
    [((8, 64, 64, 4), 3, 1, 8), ((8, 64, 64, 4), 3, 2, 8), ((5, 4, 14, 14), 1, 3, 2), ((6, 4, 9, 48), 1, 3, 3)],
)
@pytest.mark.thorough
def test_only_sums_move_whichever_axis_is_sharded(shape, axis, sharded, devices, how):
    mesh = make_mesh((devices,), kind=AxisType.Explicit if how == "explicit" else AxisType.Auto)
    sharding = NamedSharding(mesh, P(*[None] * sharded, "batch"))
    arrays = [np.asarray(normal(shape)), np.asarray(normal([1 if a == axis else n for a, n in enumerate(shape)]) > 0)]

    def run(x, mask):
        functions = [
            lambda x: jaxnorm.batch_norm_train(x, axis=axis)[0],
            lambda x: jaxnorm.batch_norm_train(x, axis=axis, mask=mask)[0],
            lambda x: jaxnorm.instance_norm(x, axis=axis, batch_axis=(), mask=mask),
        ]
        return [value_and_pullback(function, x * x, x) for function in functions]

    options = {"in_shardings": sharding} if how == "in_shardings" else {}
    placed = arrays if options else jax.device_put(arrays, sharding)
    compiled = jax.jit(run, **options).lower(*placed).compile()
    # XLA may combine those of the three layers. Each sends at most four values for each channel and part of the batch.
    parts = 1 if how == "explicit" else math.gcd(shape[0], devices)
    assert all(kind == "all-reduce" and size <= 3 * 4 * 4 * parts for kind, size in hlo.collectives(compiled.as_text()))
    assert_close(compiled(*placed), jax.jit(run)(*arrays))


@pytest.mark.thorough
def test_an_idle_device_does_not_change_the_program():
    program = """
import jax, jaxnorm
x = jax.ShapeDtypeStruct((1024, 4096), "float32")
text = jax.jit(jax.grad(lambda x: jaxnorm.batch_norm_train(x)[0].sum())).lower(x).as_text()
"""
    here = {}
    exec(program, here)
    command = [sys.executable, "-c", f"{program}assert jax.device_count('cpu') == 1; print(end=text)"]
    assert subprocess.check_output(command, text=True) == here["text"]


@pytest.mark.parametrize("name", ["shard_map", "vmap"])
@pytest.mark.parametrize(
    ("function", "sharded"),
    [
        (jaxnorm.layer_norm, 3),
        (jaxnorm.rms_norm, 3),
        (partial(jaxnorm.group_norm, num_groups=2), 1),
        (jaxnorm.instance_norm, 2),
    ],
    ids=["layer", "rms", "group", "instance"],
)
@pytest.mark.thorough
def test_features_or_a_sequence_spread_over_a_named_axis(function, sharded, name):
    def local(x, scale):
        return function(x, scale=scale, axis_name="batch")

    def mapped(x, scale):
        if name == "shard_map":
            spec = P(*[None] * sharded, "batch")
            return jax.shard_map(local, mesh=make_mesh((2,)), in_specs=spec, out_specs=spec)(x, scale)
        halves = (jnp.stack(jnp.split(array, 2, sharded)) for array in (x, scale))
        return jnp.concatenate(jax.vmap(local, axis_name="batch")(*halves), sharded)

    scale = normal((1, *SHAPE[1:]), 2)
    expected = value_and_pullback(lambda x, scale: function(x, scale=scale), DY, X, scale)
    assert_close((jax.jit(mapped)(X, scale), value_and_pullback(mapped, DY, X, scale)), (expected[0], expected))


def test_a_named_vmap_inside_shard_map_sends_one_result_for_each_device():
    # JAX has no collectives over the axis of a vmap inside a shard_map that checks.
    examples = jax.vmap(lambda x: jaxnorm.batch_norm_train(x, axis_name=("batch", "example"))[0], axis_name="example")
    mapped = jax.shard_map(examples, mesh=make_mesh(), in_specs=P("batch"), out_specs=P("batch"), check_vma=False)
    assert collectives(mapped, X) == [("all-reduce", 8 * 4 * SHAPE[-1])]
    assert_close(value_and_pullback(mapped, DY, X), value_and_pullback(lambda x: layer(x, 1, 0)[0], DY, X))


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("name", ["a shared mask", "LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm"])
def test_vmap_on_the_default_mesh(name):
    def made():
        if name == "a shared mask":
            return jax.vmap(partial(jaxnorm.layer_norm, mask=np.arange(16) < 9))
        arguments = {"GroupNorm": (2, 16), "BatchNorm": (16, "batch")}.get(name, (16,))
        layer, state = eqx.nn.make_with_state(getattr(equinox, name))(*arguments)
        return lambda x: jax.vmap(layer, (0, None), (0, None), "batch")(x, state)[0]

    x, dy = (np.asarray(normal((8, 16), seed)) for seed in (0, 1))
    expected = value_and_pullback(made(), dy, x)
    with jax.set_mesh(make_mesh((4,), ("data",), AxisType.Explicit)):
        x, dy = jax.device_put((x, dy), P("data"))
        y = jax.jit(made())(x)
        assert_close((y, value_and_pullback(made(), dy, x)), (expected[0], expected))
    assert y.sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.parametrize("shape", [(64, 8, 8, 16), *thorough((8, 8, 8, 16), (12, 3, 40, 16))], ids=str)
def test_a_mesh_of_one_explicit_and_one_automatic_axis(shape):
    def run(x, dy):
        functions = lambda x: layer(x, 1, 0)[0], jaxnorm.layer_norm, partial(jaxnorm.group_norm, num_groups=4)
        return [value_and_pullback(function, dy, x) for function in functions]

    x, dy = (np.asarray(normal(shape, seed)) for seed in (0, 1))
    expected = jax.jit(run)(x, dy)
    with jax.set_mesh(make_mesh((4, 2), ("a", "b"), (AxisType.Explicit, AxisType.Auto))):
        assert_close(jax.jit(run)(*jax.device_put((x, dy), P("a"))), expected)


@pytest.mark.parametrize("axis_name", [None, "model"])
def test_a_sharded_vmap_of_a_shard_map(axis_name):
    spec = P(None, "model") if axis_name else P("model")
    local = partial(jaxnorm.layer_norm, scale=2.0, axis_name=axis_name)
    inner = jax.shard_map(local, mesh=make_mesh((4, 2), ("data", "model")), in_specs=spec, out_specs=spec)
    x, dy = normal((8, 4, 16)), normal((8, 4, 16), 1)
    functions = jax.vmap(inner, spmd_axis_name="data"), partial(jaxnorm.layer_norm, scale=2.0)
    assert_close(*(value_and_pullback(function, dy, x) for function in functions))


def test_index_groups_over_two_nested_vmaps():
    local = partial(layer, scale=1, offset=0, axis_name=("inner", "outer"), axis_index_groups=[[0, 3], [1, 2, 4, 5]])
    x = normal((2, 3, 5, 4))
    y, _ = jax.vmap(jax.vmap(local, axis_name="inner"), axis_name="outer")(x)
    members = np.array([0, 1]), np.array([0, 1])  # Their indices are 2 * inner + outer.
    assert_close(y[members], layer(x[members], 1, 0)[0])


def test_a_batch_on_the_second_axis_is_not_gathered():
    x, dy = place(make_mesh(), P(None, "batch"), normal((5, 24, 6)), normal((5, 24, 6), 1))
    found = collectives(partial(with_gradients, layer), x, dy, np.asarray(SCALE), np.asarray(OFFSET))
    assert {kind for kind, _ in found} == {"all-reduce"}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("axis", [1, -1, (1, 2)])
def test_lrn_needs_no_collective(kind, axis):
    function = partial(value_and_pullback, partial(jaxnorm.lrn, depth_radius=2, axis=axis))
    assert collectives(function, *place(make_mesh(kind=kind), P("batch"), DY, X)) == []


@pytest.mark.thorough
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.two_processes", str(port)]
    root = Path(__file__).parents[1]
    workers = [subprocess.Popen([*command, str(rank)], cwd=root, stdout=subprocess.PIPE, text=True) for rank in (0, 1)]
    try:
        outputs = [worker.communicate(timeout=120)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert all("equal to one device" in output for output in outputs)


@pytest.mark.parametrize("mean", [5000, -5000])
def test_a_device_with_only_padding_costs_the_others_no_digits(mean):
    x = np.asarray(normal(SHAPE, mean=mean))
    y = jax.jit(lambda x, mask: layer(x, None, None, mask, epsilon=0)[0])(*place(make_mesh(), P("batch"), x, MASK))
    valid = f64(x[VALID])
    np.testing.assert_allclose(np.asarray(y)[VALID], (valid - valid.mean((0, 1, 2))) / valid.std((0, 1, 2)), atol=1e-5)
