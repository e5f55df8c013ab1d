"""What the layers do beyond their originals, and the options that `test_drop_in` does not draw."""

import importlib
import inspect
import sys
from functools import partial
from pathlib import Path

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from jaxnorm.layers import equinox, linen
from tests.frameworks import import_nnx
from tests.reference import assert_close, assert_values, large_residuals, normal, value_and_pullback

pytestmark = pytest.mark.usefixtures("lenient")

X, DY = normal((6, 5, 4), mean=1), normal((6, 5, 4), 1)
MASK = np.asarray(normal((6, 5, 1), 2) > -0.5)
KEY = jax.random.key(0)
RANDOM = {"scale_init": nn.initializers.normal(1), "bias_init": nn.initializers.normal(1)}


def flax_layer(library, name, features, **options):
    """A function of a Flax layer's arguments that returns `y` and the running statistics, if there are any."""
    if library == "linen":
        layer = getattr(linen, name)(**options, **({"use_running_average": False} if "Batch" in name else {}))

        def call(x, **arguments):
            variables = getattr(linen, name)(**{**options, "axis_name": None, "axis_index_groups": None}).init(
                KEY, x, *[True] * ("Batch" in name)
            )
            return layer.apply(variables, x, mutable="batch_stats", **arguments)

        return call
    flax_nnx, nnx = import_nnx()

    def call(x, **arguments):
        layer = getattr(nnx, name)(features, rngs=flax_nnx.Rngs(0), **options)
        return layer(x, **arguments), flax_nnx.state(layer, flax_nnx.BatchStat)

    return call


both_flaxes = pytest.mark.parametrize("library", ["linen", "nnx"])


@both_flaxes
@pytest.mark.parametrize(
    ("x", "valid", "expected"),
    [
        ([[1e7], [1e7 + 1]], True, [-0.99998, 0.99998]),
        ([[1e20], [-1e20]], True, [np.nan] * 2),
        ([[1], [2]], False, [0, 0]),
    ],
)
def test_a_mask_costs_no_accuracy(library, x, valid, expected):
    y, _ = flax_layer(library, "BatchNorm", 1)(np.float32(x), mask=np.full((2, 1), valid))
    np.testing.assert_allclose(y.ravel(), expected, rtol=1e-5)


@both_flaxes
def test_a_wholly_masked_token_and_a_mask_that_broadcasts_over_the_channels(library):
    y, _ = flax_layer(library, "LayerNorm", 4, epsilon=1e-5)(X, mask=MASK)
    assert_close(y, jaxnorm.layer_norm(X, mask=MASK))
    y, _ = flax_layer(library, "GroupNorm", 4, num_groups=2, epsilon=1e-5)(X, mask=MASK)
    assert_close(y * MASK, jaxnorm.group_norm(X, 2, mask=MASK))


@both_flaxes
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_groups": 2, "reduction_axes": (0, 1, 2)}, {"num_groups": 2, "batch_axis": ()}),
        ({"num_groups": 2, "reduction_axes": (2,)}, {"num_groups": 2, "batch_axis": (0, 1)}),
        ({"num_groups": None, "group_size": 2}, {"num_groups": 3}),
    ],
    ids=["all axes", "the channels alone", "group_size"],
)
def test_the_options_of_group_norm(library, options, expected):
    x = normal((3, 5, 6))
    y, _ = flax_layer(library, "GroupNorm", 6, epsilon=0.1, **options)(x)
    assert_close(y, jaxnorm.group_norm(x, epsilon=0.1, **expected))


@both_flaxes
def test_groups_of_flat_features_keep_the_dtype_and_the_named_axis(library):
    x, layer = X.astype("bfloat16"), flax_layer(library, "GroupNorm", 4, num_groups=2, axis_name="i", epsilon=0.1)
    y = jax.vmap(lambda x: layer(x)[0], 1, 1, "i")(x)
    assert y.dtype == np.float32
    assert_close(y, jaxnorm.group_norm(x.astype("float32"), 2, epsilon=0.1))


@both_flaxes
def test_padding_that_is_normalized_has_the_gradient_of_flax(library):
    def plain(x):
        return (x - x.mean((0, 1), where=MASK)) / jnp.sqrt(x.var((0, 1), where=MASK) + 1e-5)

    layer = flax_layer(library, "BatchNorm", 4)
    assert_close(*(value_and_pullback(f, DY, X) for f in (lambda x: layer(x, mask=MASK)[0], plain)))


@both_flaxes
@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm"])
def test_groups_of_a_named_axis(library, name):
    layer = flax_layer(library, name, 4, axis_name="i", axis_index_groups=[[0, 1], [2, 3, 4, 5]], epsilon=1e-3)
    y = jax.jit(jax.vmap(lambda x: layer(x)[0], axis_name="i"))(X)
    function = (
        (lambda x: jaxnorm.batch_norm_train(x)[0])
        if name == "BatchNorm"
        else partial(jaxnorm.layer_norm, axis=(0, 2), epsilon=1e-3)
    )
    assert_close((y[:2], y[2:]), (function(X[:2]), function(X[2:])))


@both_flaxes
@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"])
@pytest.mark.filterwarnings(
    "ignore:scatter inputs", "ignore:Casting complex"
)  # NNX's own, as it stores a complex mean.
def test_complex_input_goes_to_the_original(library, name):
    x, options = X + 1j * DY, {"num_groups": 2} if name == "GroupNorm" else {}
    original = getattr(nn, name)(*[False] * (name == "BatchNorm"), **options)
    y, expected = jax.jit(
        lambda x: (flax_layer(library, name, 4, **options)(x)[0], original.init_with_output(KEY, x)[0])
    )(x)
    np.testing.assert_allclose(y, expected, atol=1e-5)


@both_flaxes
def test_a_mask_that_does_not_fit_is_ignored_at_inference(library):
    layer = (
        flax_layer(library, "BatchNorm", 4) if library == "nnx" else partial(linen.BatchNorm().init_with_output, KEY)
    )
    y, _ = layer(X, use_running_average=True, mask=np.ones((7, 7), bool))
    assert_close(y, X / np.sqrt(1 + 1e-5))


@pytest.mark.usefixtures("x64")
def test_float64_linen_keeps_float64_statistics():
    layer, x = linen.BatchNorm(momentum=0, param_dtype=float), np.array([[1e8], [1e8 + 2]])
    variables = layer.init(KEY, x, False)
    variables |= layer.apply(variables, x, False, mutable="batch_stats")[1]
    assert_values(layer.apply(variables, x, True), [-0.999995, 0.999995])


@pytest.mark.usefixtures("x64")
def test_float64_nnx_and_equinox_keep_float64_statistics():
    x = np.array([[1e8], [1e8 + 2]])
    layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(1, "batch", momentum=0)
    assert_values(batched(eqx.nn.inference_mode(layer), x, batched(layer, x, state)[1])[0], [-0.999995, 0.999995])
    flax_nnx, nnx = import_nnx()
    layer = nnx.BatchNorm(1, momentum=0, param_dtype=float, rngs=flax_nnx.Rngs(0))
    layer(x)
    assert_values(layer(x, True), [-0.999995, 0.999995])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_16_bit_linen_statistics_become_float32(dtype):
    layer = flax_layer("linen", "BatchNorm", 4, param_dtype=jnp.bfloat16, force_float32_reductions=False)
    chex.assert_type(jax.tree.leaves(layer(X.astype(dtype))[1]), np.float32)


@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm"])
def test_linen_saves_only_its_16_bit_input_for_a_float32_output(name):
    x = jax.ShapeDtypeStruct((16, 16, 16), jnp.bfloat16)
    layer = partial(flax_layer("linen", name, 16), mask=np.ones((16, 16, 1), bool))
    assert large_residuals(lambda x: layer(x)[0], x) == [x.dtype]


def test_nnx_calls_a_custom_promote_dtype():
    flax_nnx, nnx = import_nnx()
    if not hasattr(flax_nnx.BatchNorm(4, rngs=flax_nnx.Rngs(0)), "promote_dtype"):
        pytest.skip("This Flax has no promote_dtype.")

    def doubled(arrays, dtype):
        return jax.tree.map(lambda array: 2 * array + 1, arrays)

    for name, options in [("BatchNorm", {"use_running_average": True}), ("BatchNorm", {}), ("RMSNorm", {})]:
        layers = (getattr(m, name)(4, promote_dtype=doubled, rngs=flax_nnx.Rngs(0), **options) for m in (nnx, flax_nnx))
        assert_close(*(layer(X) for layer in layers))


@pytest.mark.parametrize("name", ["BatchNorm", "LayerNorm"])
def test_a_sharded_scale_shards_the_output(name):
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)
    layers = [getattr(module, name)(*[False] * (name == "BatchNorm"), **RANDOM) for module in (linen, nn)]
    variables = jax.device_put(layers[1].init(KEY, X), NamedSharding(mesh, P()))
    variables["params"] = jax.device_put(variables["params"], NamedSharding(mesh, P("b")))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.asarray(X), P("a"))
        ours, theirs = (jax.jit(partial(layer.apply, mutable="batch_stats"))(variables, x) for layer in layers)
    assert_close(ours, theirs)
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)


@partial(jax.jit, static_argnums=(0, 3))
def run_linen(layer, variables, x, training, mask=None, dy=DY):
    def apply(params, x):
        return layer.apply({**variables, "params": params}, x, not training, mask=mask, mutable="batch_stats")

    y, pullback, state = jax.vjp(apply, variables.get("params", {}), x, has_aux=True)
    return y, state, pullback(dy.astype(y.dtype))


@pytest.mark.parametrize("training", [True, False])
def test_linen_keeps_nan_padding_out_of_the_gradients(training):
    layer, dy = linen.BatchNorm(**RANDOM), jnp.where(MASK, DY, 0)
    variables = layer.init(jax.random.key(0), X, False)
    spoiled = run_linen(layer, variables, jnp.where(MASK, X, np.nan), training, MASK, dy)
    assert_close(spoiled[1:], run_linen(layer, variables, X, training, MASK, dy)[1:])


def test_linen_under_a_named_vmap_initialised_on_one_example():
    layer = linen.BatchNorm(False, axis_name="batch")
    variables = layer.init(jax.random.key(0), X[0, 0])
    mapped = jax.vmap(lambda x: layer.apply(variables, x, mutable="batch_stats"), out_axes=(0, None), axis_name="batch")
    assert_close(mapped(X[0]), nn.BatchNorm(False).apply(variables, X[0], mutable="batch_stats"))


def test_linen_is_right_where_flax_cancels():
    y, _ = linen.BatchNorm(False).init_with_output(jax.random.key(0), np.float32([[10000], [10001], [10002], [10003]]))
    assert_values(y, [-1.341635, -0.447212, 0.447212, 1.341635])


def test_nnx_lrn():
    assert_close(import_nnx()[1].LocalResponseNorm([1, 2], axis=1)(X), jaxnorm.lrn(X, depth_radius=(1, 2), axis=1))


def batched(layer, x, state):
    return jax.vmap(layer, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(x, state)


@pytest.mark.parametrize("dtype", [None, jnp.bfloat16])
@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox_is_right_at_inference_from_the_first_step(mode, dtype):
    layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(1, "batch", mode=mode, dtype=dtype)
    x, step = np.float32([[8], [12]]), eqx.filter_jit(batched)
    for _ in range(20):
        _, state = step(layer, x, state)
        np.testing.assert_allclose(step(eqx.nn.inference_mode(layer), x, state)[0], [[-1], [1]], rtol=2e-5)


@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox_masks_padding_and_skips_what_it_cannot_use(mode):
    layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(2, "batch", mode=mode)

    @jax.jit
    def step(x, mask, state):
        return jax.vmap(lambda x, mask: layer(x, state, mask=mask), out_axes=(0, None), axis_name="batch")(x, mask)

    x = np.float32([[8, 1], [12, 3], [np.nan, np.nan]])
    for valid in ([False, False], [True, True], [True, False]):
        y, state = step(x, np.array([valid, valid, [False, False]]), state)
        np.testing.assert_allclose(y, np.outer([-1, 1, 0], valid), rtol=2e-5)
    np.testing.assert_allclose(layer.statistics(state), [[10, 2], [4, 1]], rtol=2e-5)


def test_an_equinox_checkpoint_of_the_first_release_gives_the_same_output():
    """The file was written by commit 2e8f6c4, after three steps. It ends with an input and that release's output."""

    def make():
        last = equinox.BatchNorm(4, "batch", channelwise_affine=False)
        first = [eqx.nn.Conv1d(3, 4, 1, key=KEY), equinox.BatchNorm(4, "batch", momentum=0.9)]
        return eqx.nn.Sequential([*first, equinox.LocalResponseNorm(1), last])

    like = *eqx.nn.make_with_state(make)(), np.zeros((3, 5), np.float32), np.zeros((4, 5), np.float32)
    model, state, x, expected = equinox.deserialise_0_1(Path(__file__).parent / "data/equinox_0_1.eqx", like)
    assert_close(eqx.nn.inference_mode(model)(x, state)[0], expected)
    assert_values(model[1].weight, [1, 2, -3, 0.5])


def renorm_ensemble(library):
    """The state of one layer, and a training step that returns `y` and the next state."""
    options = {"momentum": 0.5, "warmup_steps": 2, "rmax": 2, "dmax": 1}
    if library == "linen":
        layer = linen.BatchRenorm(False, **options)
        variables = layer.init(KEY, X[0])
        return {"batch_stats": variables.pop("batch_stats")}, lambda state, x: layer.apply(
            variables | state, x, mutable="batch_stats"
        )
    if library == "equinox":
        layer, state = eqx.nn.make_with_state(equinox.BatchRenorm)(4, "batch", **options)
        return state, lambda state, x: batched(layer, x, state)
    flax_nnx, nnx = import_nnx()
    graph, state = flax_nnx.split(nnx.BatchRenorm(4, rngs=flax_nnx.Rngs(0), **options))

    def step(state, x):
        layer = flax_nnx.merge(graph, state)
        return layer(x), flax_nnx.state(layer)

    return state, step


@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_renorm_warms_up_in_an_ensemble_inside_scan(library):
    batches = normal((4, 2, 5, 4), mean=2, deviation=3)  # Steps, members, examples, channels.
    state, step = renorm_ensemble(library)
    states = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), state)
    states, ys = jax.lax.scan(lambda states, x: jax.vmap(step)(states, x)[::-1], states, batches)
    assert [list(leaf) for leaf in jax.tree.leaves(states) if leaf.dtype == np.int32] == [[4, 4]]

    for member in range(2):
        running = jaxnorm.init_running(4)
        for steps, x in enumerate(batches[:, member]):
            start = 0.5**steps if library == "equinox" and steps else 0
            estimate = running.mean / (1 - start), (running.variance - start) / (1 - start)
            limits = {"rmax": 2, "dmax": 1} if steps >= 2 else {"rmax": 1, "dmax": 0}
            y, moments = jaxnorm.batch_renorm(x, estimate, epsilon=1e-5, **limits)
            running = jaxnorm.update_running(running, moments, decay=0.5)
            assert_close(ys[steps, member], y)


def test_renorm_counts_no_step_at_inference():
    variables = linen.BatchRenorm().init(KEY, X, True)
    assert linen.BatchRenorm().apply(variables, X, True, mutable="batch_stats")[1]["batch_stats"]["steps"] == 0
    flax_nnx, nnx = import_nnx()
    layer = nnx.BatchRenorm(4, rngs=flax_nnx.Rngs(0))
    for use_running_average in (True, False, True):
        layer(X, use_running_average)
    assert layer.steps[...] == 1


@pytest.mark.parametrize("inference", [True, False])
def test_the_equinox_call_overrides_the_layers_mode(inference):
    layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(5, "batch", inference=not inference)
    y, state = batched(partial(layer, inference=inference), X, state)
    trained = jaxnorm.batch_norm_train(X, axis=1, epsilon=1e-5)[0]
    assert_close(y, X / np.sqrt(1 + 1e-5) if inference else trained)
    assert state.get(layer.batch_counter) == (not inference)


EPSILONS, MOMENTA = np.float32([1e-3, 0.1, 1, 3]), np.float32([0, 0.5, 0.9, 1])


@both_flaxes
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("BatchNorm", {"epsilon": EPSILONS, "momentum": MOMENTA}),
        ("BatchNorm", {"axis": {2}}),
        ("LayerNorm", {"epsilon": EPSILONS, "reduction_axes": {2, 1}}),
        ("RMSNorm", {"epsilon": EPSILONS, "feature_axes": {2}}),
        ("GroupNorm", {"epsilon": EPSILONS, "num_groups": 2}),
        ("InstanceNorm", {"epsilon": EPSILONS}),
    ],
    ids=lambda value: ", ".join(value) if isinstance(value, dict) else value,
)
def test_options_for_each_channel_and_sets_of_axes(library, name, options):
    def original(x):
        layer = getattr(nn, name)(*[False] * (name == "BatchNorm"), **options)
        return layer.apply(layer.init(KEY, x), x, mutable="batch_stats")

    def with_gradient(layer):
        y, pullback, state = jax.vjp(layer, X, has_aux=True)
        return y, pullback(DY), state

    assert_close(*(jax.jit(partial(with_gradient, f))() for f in (flax_layer(library, name, 4, **options), original)))


def test_nnx_takes_the_last_reduction_axis_of_groups_for_the_channels():
    flax_nnx, nnx = import_nnx()
    x, options = normal((3, 5, 2, 4)), {"num_groups": 2, "reduction_axes": (1, 2), "rngs": flax_nnx.Rngs(0)}
    assert_close(nnx.GroupNorm(4, epsilon=0.1, **options)(x), jaxnorm.group_norm(x, 2, epsilon=0.1, batch_axis=(0, 2)))
    layers = (module.GroupNorm(4, 1, reduction_axes=(1,), rngs=flax_nnx.Rngs(0)) for module in (nnx, flax_nnx))
    assert_close(*(layer(X) for layer in layers))


@pytest.mark.parametrize(("name", "arguments"), [("LayerNorm", [(5, 4)]), ("RMSNorm", [(5, 4)]), ("GroupNorm", [1, 5])])
def test_equinox_takes_a_scalar_weight_and_its_own_default_state(name, arguments):
    layers = (getattr(module, name)(*arguments) for module in (equinox, eqx.nn))
    ours, theirs = (eqx.tree_at(lambda layer: layer.weight, layer, jnp.array(2.0)) for layer in layers)
    y = ours(X[0], inspect.signature(type(theirs).__call__).parameters["state"].default)
    assert isinstance(y, jax.Array)
    assert_close(y, theirs(X[0]))


@pytest.mark.filterwarnings("ignore:A JAX array is being set as static")
@pytest.mark.parametrize("mode", ["batch", "ema"])
def test_equinox_takes_a_momentum_for_each_channel(mode):
    def states(module):
        layer, state = eqx.nn.make_with_state(module.BatchNorm)(4, "batch", momentum=MOMENTA, mode=mode)
        return batched(lambda *a: layer(*a), X[1], batched(lambda *a: layer(*a), X[0], state)[1])

    assert_close(states(equinox), states(eqx.nn))


def test_the_first_steps_variance_in_equinox_is_within_its_stated_rounding():
    layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(1, "batch")
    for steps in range(1, 4):
        _, state = batched(layer, np.float32([[-0.01], [0.01]]), state)
        assert abs(layer.statistics(state).variance - 1e-4) <= 1.2e-7 / (1 - 0.99**steps)


def test_a_momentum_of_none_is_named():
    with pytest.raises(TypeError, match="momentum must be"):
        linen.BatchNorm(False, momentum=None).init(KEY, X)
    layer, state = eqx.nn.make_with_state(equinox.BatchNorm)(5, "batch", momentum=None)
    with pytest.raises(TypeError, match="momentum must be"):
        batched(layer, X, state)


def test_linen_lrn():
    options = {"depth_radius": (1, 2), "bias": 2, "alpha": 0.3, "beta": 0.6, "axis": 1}
    assert_close(linen.LocalResponseNorm(**options).apply({}, X), jaxnorm.lrn(X, **options))


@pytest.mark.parametrize(("module", "library"), [("linen", "flax"), ("nnx", "flax"), ("equinox", "equinox")])
def test_a_missing_extra_says_what_to_install(module, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"jaxnorm.layers.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {library}"):
        importlib.import_module(f"jaxnorm.layers.{module}")
