import importlib
import sys

import chex
import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from jaxnorm.layers import equinox, linen
from tests.frameworks import import_nnx
from tests.reference import assert_close, assert_values, normal

pytestmark = pytest.mark.usefixtures("lenient")

X, DY = normal((6, 5, 4), mean=1), normal((6, 5, 4), 1)
MASK = np.asarray(normal((6, 5, 1), 2) > -0.5)
RANDOM = {"scale_init": nn.initializers.normal(1), "bias_init": nn.initializers.normal(1)}
OPTIONS = [
    {},
    {"axis": 1, "momentum": 0.8, "epsilon": 0.1},
    {"use_scale": False},
    {"use_bias": False, "use_fast_variance": False},
    {"dtype": jnp.bfloat16},
    {"param_dtype": jnp.bfloat16},
]


def assert_same(ours, theirs):
    chex.assert_trees_all_equal_shapes_and_dtypes(ours, theirs)
    is_narrow = any(leaf.dtype.itemsize == 2 for leaf in jax.tree.leaves(theirs))
    assert_close(ours, theirs, 2 * float(jnp.finfo("bfloat16").eps) if is_narrow else 1e-5)


def run_linen(layer, variables, x, training, mask=None, dy=DY):
    def apply(params, x):
        return layer.apply({**variables, "params": params}, x, not training, mask=mask, mutable="batch_stats")

    y, pullback, state = jax.vjp(apply, variables.get("params", {}), x, has_aux=True)
    return y, state, pullback(dy.astype(y.dtype))


@pytest.mark.parametrize("mask", [None, MASK, np.int32(MASK[0])], ids=["no mask", "mask", "integer mask of rank 2"])
@pytest.mark.parametrize("options", [*OPTIONS, {"axis": (1, 2)}], ids=str)
def test_linen_matches_flax(options, mask):
    if options.get("axis", -1) != -1 and mask is not None and mask.ndim == 2:
        mask = np.ones(4, np.int32)  # Or a whole channel would be masked, which Flax turns into NaN.
    ours, theirs = (module.BatchNorm(**RANDOM, **options) for module in (linen, nn))
    variables = theirs.init(jax.random.key(0), X, False)
    chex.assert_trees_all_equal(ours.init(jax.random.key(0), X, False), variables, strict=True)
    for training in (True, False):
        expected = run_linen(theirs, variables, X, training, mask)
        assert_same(run_linen(ours, variables, X, training, mask), expected)
        variables = {**variables, **expected[1]}


@pytest.mark.parametrize("options", [{}, {"dtype": jnp.bfloat16}, {"use_scale": False, "use_bias": False}], ids=str)
def test_linen_output_dtype_for_half_precision_input(options):
    x = X.astype("bfloat16")
    outputs = [module.BatchNorm(False, **options).init_with_output(jax.random.key(0), x) for module in (linen, nn)]
    assert_same(outputs[0][0], outputs[1][0])


def test_a_flax_checkpoint_loads_into_a_whole_model():
    def model(module):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x, training):
                return module.BatchNorm(not training, momentum=0.5, **RANDOM)(nn.Dense(3)(x))

        return Model()

    variables = model(nn).init(jax.random.key(0), X, True)
    variables |= model(nn).apply(variables, X, True, mutable="batch_stats")[1]
    target = model(linen).init(jax.random.key(1), X, True)
    restored = flax.serialization.from_bytes(target, flax.serialization.to_bytes(variables))
    assert_close(model(linen).apply(restored, X, False), model(nn).apply(variables, X, False))
    assert set(target["batch_stats"]["BatchNorm_0"]) == {"mean", "var"}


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("mask", [None, MASK], ids=["no mask", "mask"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_nnx_matches_flax(options, mask, dtype):
    flax_nnx, nnx = import_nnx()

    @flax_nnx.jit
    def step(layer, x):
        def loss(layer, x):
            y = layer(x, mask=mask)
            return (y * DY).sum(), y

        (gradients, dx), y = flax_nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)
        return y, dx, gradients

    features = X.shape[options.get("axis", -1)]
    ours, theirs = (m.BatchNorm(features, rngs=flax_nnx.Rngs(0), **RANDOM, **options) for m in (nnx, flax_nnx))
    for mode in ("train", "train", "eval"):
        for layer in (ours, theirs):
            getattr(layer, mode)()
        assert_same(*((step(layer, X.astype(dtype)), flax_nnx.state(layer)) for layer in (ours, theirs)))


def test_nnx_loads_flax_state():
    flax_nnx, nnx = import_nnx()
    theirs = flax_nnx.BatchNorm(4, momentum=0.5, rngs=flax_nnx.Rngs(0), **RANDOM)
    theirs(X)
    ours = nnx.BatchNorm(4, rngs=flax_nnx.Rngs(1))
    flax_nnx.update(ours, flax_nnx.state(theirs))
    assert_close(ours(X, True), theirs(X, True))
    assert_close(nnx.LocalResponseNorm([1, 2], axis=1)(X), jaxnorm.lrn(X, depth_radius=(1, 2), axis=1))


def batched(layer, x, state):
    return jax.vmap(layer, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(x, state)


@pytest.mark.parametrize("shape", [(6, 5), (6, 5, 4)])
def test_equinox_trains_like_equinox_and_infers_from_its_state(shape):
    x, dy = normal(shape, mean=2), normal(shape, 1)

    @eqx.filter_jit
    @eqx.filter_grad(has_aux=True)
    def gradient(arguments, state):
        y, state = batched(*arguments, state)
        return (y * dy).sum(), (y, state)

    ours, state = eqx.nn.make_with_state(equinox.BatchNorm)(5, "batch", momentum=0.5)
    theirs, their_state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(5, "batch", mode="batch")
    gradients, (y, state) = gradient((ours, x), state)
    expected_gradients, (expected_y, _) = gradient((theirs, x), their_state)
    assert_close((y, gradients), (expected_y, expected_gradients))

    _, running = jaxnorm.batch_norm_step(x, jaxnorm.init_running(5), training=True, decay=0.5, axis=1)
    assert_close(state.get(ours.running), running)
    y, _ = eqx.nn.inference_mode(ours)(x[0], state)
    assert_close(y, jaxnorm.batch_norm(x[0], *running, epsilon=1e-5, axis=0))


def test_equinox_in_a_sequential_model_and_a_checkpoint(tmp_path):
    def make():
        return eqx.nn.make_with_state(
            lambda: eqx.nn.Sequential([equinox.LocalResponseNorm(1), equinox.BatchNorm(5, "batch")])
        )()

    model, state = make()
    y, state = batched(model, X, state)
    assert_close(y, jaxnorm.batch_norm_train(jaxnorm.lrn(X, depth_radius=1, axis=1), axis=1, epsilon=1e-5)[0])
    eqx.tree_serialise_leaves(tmp_path / "model.eqx", (model, state))
    restored, restored_state = eqx.tree_deserialise_leaves(tmp_path / "model.eqx", make())
    chex.assert_trees_all_equal(restored_state.get(restored[1].running), state.get(model[1].running))


def test_linen_lrn():
    options = {"depth_radius": (1, 2), "bias": 2, "alpha": 0.3, "beta": 0.6, "axis": 1}
    assert_close(linen.LocalResponseNorm(**options).apply({}, X), jaxnorm.lrn(X, **options))


@pytest.mark.parametrize(("module", "library"), [("linen", "flax"), ("nnx", "flax"), ("equinox", "equinox")])
def test_a_missing_extra_says_what_to_install(module, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"jaxnorm.layers.{module}", raising=False)
    with pytest.raises(ModuleNotFoundError, match=f"pip install {library}"):
        importlib.import_module(f"jaxnorm.layers.{module}")
