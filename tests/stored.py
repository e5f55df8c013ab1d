"""The state that each stored format holds. `python tests/stored.py N` writes format N, in a checkout of its commit."""

import io
import pickle
import sys
from pathlib import Path

import equinox as eqx
import flax.serialization
import jax
import numpy as np

import jaxnorm
from jaxnorm.layers import equinox, linen

COMMITS = {1: "2e8f6c4", 2: "8740c6e"}
X = np.random.default_rng(0).normal(3, 2, (6, 4, 4)).astype(np.float32)
OPTIONS = {
    "BatchNorm": {"momentum": 0.5},
    "BatchRenorm": {"momentum": 0.5, "warmup_steps": 1},
    "LayerNorm": {},
    "RMSNorm": {},
    "GroupNorm": {"num_groups": 2},
    "InstanceNorm": {},
}


def path(number):
    return Path(__file__).parent / f"data/format_{number}.pickle"


def linen_layer(name):
    return getattr(linen, name)(**OPTIONS[name])


def nnx_layer(name):
    import flax.nnx

    from jaxnorm.layers import nnx

    return getattr(nnx, name)(4, rngs=flax.nnx.Rngs(0), **OPTIONS[name])


def equinox_layer(name):
    if name == "BatchNorm, ema":
        return eqx.nn.make_with_state(equinox.BatchNorm)(4, "batch", momentum=0.5, mode="ema")
    arguments = {"GroupNorm": (2, 4), "LayerNorm": ((4, 4),), "RMSNorm": ((4, 4),)}.get(name, (4, "batch"))
    return eqx.nn.make_with_state(getattr(equinox, name))(*arguments, **(OPTIONS[name] if "Batch" in name else {}))


def infer_in_linen(name, variables):
    return linen_layer(name).apply(variables, X, *[True] * ("Batch" in name))


def infer_in_equinox(layer, state):
    return jax.vmap(lambda x: eqx.nn.inference_mode(layer)(x, state)[0])(X)


def distinct(parameters):
    """No two values are equal, so a swap or a transpose shows."""
    leaves, structure = jax.tree.flatten(parameters)
    return structure.unflatten(
        leaf + (i + np.arange(leaf.size, dtype=leaf.dtype).reshape(leaf.shape)) / 7 for i, leaf in enumerate(leaves, 1)
    )


def from_linen(name):
    variables = linen_layer(name).init(jax.random.key(0), X, *[True] * ("Batch" in name))
    variables["params"] = distinct(variables["params"])
    for x in [X, 2 * X] * ("Batch" in name):
        variables |= linen_layer(name).apply(variables, x, False, mutable="batch_stats")[1]
    return flax.serialization.to_bytes(variables), np.asarray(infer_in_linen(name, variables))


def from_nnx(name):
    layer = nnx_layer(name)
    flax.nnx.update(layer, distinct(flax.nnx.state(layer, flax.nnx.Param)))
    layer(X), layer(2 * X), layer.eval()
    return flax.serialization.msgpack_serialize(flax.nnx.to_pure_dict(flax.nnx.state(layer))), np.asarray(layer(X))


def from_equinox(name):
    layer, state = equinox_layer(name)
    layer = eqx.tree_at(lambda layer: (layer.weight, layer.bias), layer, distinct((layer.weight, layer.bias)))
    for x in X, 2 * X:
        _, state = jax.vmap(layer, (0, None), (0, None), "batch")(x, state)
    eqx.tree_serialise_leaves(file := io.BytesIO(), (layer, state))
    return file.getvalue(), np.asarray(infer_in_equinox(layer, state))


if __name__ == "__main__":
    number, moments = int(sys.argv[1]), jaxnorm.batch_moments(X)
    records = [moments, jaxnorm.update_running(jaxnorm.init_running(4), moments, decay=0.5)]
    records += [jaxnorm.update_stream(jaxnorm.init_stream(4), moments)] if number > 1 else []
    names = list(OPTIONS) if number > 1 else ["BatchNorm"]
    stored = {
        "records": [type(record)(*map(np.asarray, record)) for record in records],
        "linen": {name: from_linen(name) for name in names},
        "nnx": {name: from_nnx(name) for name in names},
        "equinox": {name: from_equinox(name) for name in names[:5] + ["BatchNorm, ema"] * (number > 1)},
    }
    path(number).write_bytes(pickle.dumps(stored))
