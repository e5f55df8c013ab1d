"""Each layer beside its original, on seeded random options and inputs."""

import dataclasses
import io
import random
from collections.abc import Callable
from functools import partial

import chex
import equinox as eqx
import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxnorm.layers import equinox, linen
from tests.frameworks import import_nnx
from tests.reference import assert_close, f64, normal, thorough

pytestmark = pytest.mark.usefixtures("lenient")

MEMBERS = 4  # Each layer runs under a named vmap of this size.
FLAX = ["BatchNorm", "LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm"]
NAMES = {"linen": FLAX, "nnx": FLAX, "equinox": FLAX[:4]}
GRID = [
    pytest.param(library, name, marks=[] if name in ("BatchNorm", "GroupNorm") else pytest.mark.thorough)
    for library, names in NAMES.items()
    for name in names
]


@dataclasses.dataclass
class Layer:
    """One library's layer as a pure function."""

    parameters: object
    state: object
    apply: Callable  # (parameters, state, x, training) -> y, state
    save: Callable  # (parameters, state) -> a checkpoint
    load: Callable  # a checkpoint -> parameters, state


def flax_options(pick, name, shape, library):
    options = {
        "epsilon": pick(1e-5, 0.1),
        "dtype": pick(None, None, jnp.bfloat16, jnp.float32),
        "param_dtype": pick(jnp.float32, jnp.float32, jnp.bfloat16),
        "use_scale": pick(True, True, False),
        "scale_init": nn.initializers.normal(1),
        "use_fast_variance": pick(True, False),
        **pick({}, {"axis_name": "i"}),
    }
    if name != "RMSNorm":
        options |= {"use_bias": pick(True, True, False), "bias_init": nn.initializers.normal(1)}
    features = pick(-1, -1, np.int64(1), *[(1, -1)] * (library == "linen" and len(shape) > 3))
    if name == "BatchNorm":
        options |= {"axis": features, "momentum": pick(0.99, 0.5)}
    elif name == "GroupNorm":
        features = -1
        options |= pick({"num_groups": 2}, {"num_groups": None, "group_size": 2})
        options["reduction_axes"] = pick(None, *[(0, -1), (1, -1)] * (library == "linen"))
    else:
        options["feature_axes"] = features
    if name in ("LayerNorm", "RMSNorm"):
        options["reduction_axes"] = pick(-1, (1, -1), [0, 1])
    # Flax turns what is wholly masked into NaN, and weighs members equally, so all have this one mask.
    checkered = np.indices(shape).sum(0) % 3 != 0
    mask = pick(None, checkered, checkered[0].astype("int32" if library == "linen" else bool))
    return options, np.prod([shape[axis] for axis in np.ravel(features)]), mask


def in_linen(module, name, pick, x):
    options, _, mask = flax_options(pick, name, x.shape[1:], "linen")
    layer = getattr(module, name)(**options)
    flag = (lambda training: (not training,)) if name == "BatchNorm" else lambda _: ()
    init = jax.vmap(lambda x: layer.init(jax.random.key(0), x, *flag(True)), out_axes=None, axis_name="i")
    variables = jax.jit(init)(x)

    def apply(parameters, state, x, training):
        return layer.apply({"params": parameters, **state}, x, *flag(training), mask=mask, mutable="batch_stats")

    start = variables.pop("params", {}), variables
    return Layer(
        *start, apply, lambda *both: flax.serialization.to_bytes(both), partial(flax.serialization.from_bytes, start)
    )


def in_nnx(module, name, pick, x):
    nnx = import_nnx()[0]
    options, features, mask = flax_options(pick, name, x.shape[1:], "nnx")
    graph, *start = nnx.split(getattr(module, name)(int(features), rngs=nnx.Rngs(0), **options), nnx.Param, ...)

    def apply(parameters, state, x, training):
        layer = nnx.merge(graph, parameters, state, copy=True)
        layer.train() if training else layer.eval()
        return layer(x, mask=mask), nnx.split(layer, nnx.Param, ...)[2]

    def load(checkpoint):
        layer = nnx.merge(graph, *start, copy=True)
        for part in checkpoint:
            nnx.update(layer, part)
        return nnx.split(layer, nnx.Param, ...)[1:]

    return Layer(*start, apply, lambda *both: [nnx.to_pure_dict(part) for part in both], load)


def in_equinox(module, name, pick, x):
    shape = x.shape[1:]
    options = {"eps": pick(1e-5, 0.1)}
    if name == "BatchNorm":
        options |= {"input_size": shape[0], "axis_name": pick("i", ["i"]), "mode": pick("batch", "ema")}
        # With a momentum of 0 in the mode "batch", Equinox's own correction is right too.
        options |= {"channelwise_affine": pick(True, False), "momentum": pick(0.99, 0.5) * (options["mode"] == "ema")}
    elif name == "GroupNorm":
        options |= {"groups": pick(1, 2, shape[0]), "channels": shape[0], "channelwise_affine": pick(True, False)}
    else:
        options |= {"shape": shape, "use_weight": pick(True, False), "use_bias": pick(True, False)}
    if name != "BatchNorm":
        options["dtype"] = pick(None, jnp.bfloat16)
    layer, state = eqx.nn.make_with_state(getattr(module, name))(**options)
    arrays, static = eqx.partition(layer, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)

    def model(parameters):
        return eqx.combine(structure.unflatten(parameters), static)

    def apply(parameters, state, x, training):
        return eqx.nn.inference_mode(model(parameters), not training)(x, jax.tree.map(lambda leaf: leaf, state))

    def save(parameters, state):
        eqx.tree_serialise_leaves(file := io.BytesIO(), (model(parameters), state))
        return file.getvalue()

    def load(checkpoint):
        loaded, loaded_state = eqx.tree_deserialise_leaves(io.BytesIO(checkpoint), (layer, state))
        return jax.tree.leaves(eqx.filter(loaded, eqx.is_array)), loaded_state

    return Layer([normal(p.shape, seed, p.dtype) for seed, p in enumerate(leaves)], state, apply, save, load)


def train_then_infer(layer, parameters, state, x, dy):
    """Outputs, gradients and states of two steps of training and one of inference."""
    results = []
    for training in (True, True, False) if jax.tree.leaves(state) else (True,):

        def mapped(parameters, x, state=state, training=training):
            y, states = jax.vmap(lambda x: layer.apply(parameters, state, x, training), axis_name="i")(x)
            return y, jax.tree.map(lambda leaf: leaf[0], states)

        y, pullback, state = jax.vjp(mapped, parameters, x, has_aux=True)
        results.append((y, pullback(dy.astype(y.dtype)), state))
        x = x * 2
    return results


def assert_same(ours, theirs, rounded):
    """A leaf is held to the precision of its own dtype. Only those in `rounded` have passed through 16 bits."""
    for got, wanted in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert_close(got, wanted, 2 * float(jnp.finfo("bfloat16").eps) if got.dtype.itemsize == 2 or rounded else 2e-5)


@pytest.mark.parametrize("seed", [0, *thorough(1, 2)])
@pytest.mark.parametrize(("library", "name"), GRID)
def test_matches_the_original(library, name, seed):
    def picker():
        rng = random.Random(f"{library} {name} {seed}")
        return lambda *choices: rng.choice(choices)

    pick = picker()
    shape = (MEMBERS, 4, *pick((5, 6), (5, 3, 6)))
    x, dy = normal(shape, 0, pick("float32", "float32", "bfloat16"), mean=1), normal(shape, 1, "bfloat16")
    if (library, name) == ("equinox", "BatchNorm"):
        x = x.astype("float32")  # The original takes 16-bit statistics of 16-bit input.
    make = {"linen": in_linen, "nnx": in_nnx, "equinox": in_equinox}[library]
    modules = import_nnx() if library == "nnx" else {"linen": (nn, linen), "equinox": (eqx.nn, equinox)}[library]
    assert issubclass(getattr(modules[1], name), getattr(modules[0], name))
    theirs, ours = (make(module, name, picker(), x) for module in modules)
    chex.assert_trees_all_equal(
        (ours.parameters, jax.tree.leaves(ours.state)), (theirs.parameters, jax.tree.leaves(theirs.state)), strict=True
    )

    # Each starts from the other's checkpoint.
    starts = (
        ours.load(theirs.save(theirs.parameters, theirs.state)),
        theirs.load(ours.save(ours.parameters, ours.state)),
    )
    run = jax.jit(
        lambda x, dy, starts: [
            train_then_infer(layer, *start, x, dy) for layer, start in zip((ours, theirs), starts, strict=True)
        ]
    )
    got, wanted = run(x, dy, starts)
    for (y, gradients, state), (their_y, their_gradients, their_state) in zip(got, wanted, strict=True):
        # NNX casts its arguments to a 16-bit dtype, so their gradients are rounded to it too.
        assert_same(gradients, their_gradients, rounded=library == "nnx" and y.dtype.itemsize == 2)
        assert_same((y, state), (their_y, their_state), rounded=False)
    for reader, writer, state in [(ours, theirs, wanted[-1][2]), (theirs, ours, got[-1][2])]:
        loaded = reader.load(writer.save(writer.parameters, state))[1]
        chex.assert_trees_all_equal(*(list(map(f64, jax.tree.leaves(tree))) for tree in (loaded, state)))
