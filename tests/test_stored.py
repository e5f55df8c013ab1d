"""What each release stored opens whole, and gives the output that it gave then. `stored.py` wrote the files."""

import io
import pickle

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import pytest

import jaxnorm
from jaxnorm.layers import equinox
from tests import stored
from tests.frameworks import import_nnx
from tests.reference import assert_close, f64

pytestmark = pytest.mark.usefixtures("lenient")

FORMATS = {number: pickle.loads(stored.path(number).read_bytes()) for number in stored.COMMITS}


def checkpoints(library):
    found = [(number, name, *pair) for number, held in FORMATS.items() for name, pair in held[library].items()]
    ids = [f"format {number}, {name}" for number, name, _, _ in found]
    return pytest.mark.parametrize(("number", "name", "checkpoint", "expected"), found, ids=ids)


def layout(tree):
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)


@pytest.mark.parametrize("number", FORMATS)
def test_records(number):
    moments, running, *stream = FORMATS[number]["records"]
    mean, variance = f64(stored.X).mean((0, 1)), f64(stored.X).var((0, 1))
    assert (type(moments), type(running)) == (jaxnorm.Moments, jaxnorm.RunningStats)
    assert_close((moments.mean, moments.variance, moments.count), (mean, variance, np.full(4, 24)))
    assert_close((running.mean, running.variance), (mean / 2, (variance + 1) / 2))
    assert len(stream) == number - 1
    for old in stream:
        assert_close(jaxnorm.update_stream(old, moments).moments, (mean, variance, np.full(4, 48)))


@checkpoints("linen")
def test_linen(number, name, checkpoint, expected):
    variables = flax.serialization.msgpack_restore(checkpoint)
    assert layout(variables) == layout(
        stored.linen_layer(name).init(jax.random.key(0), stored.X, *[True] * ("Batch" in name))
    )
    assert_close(stored.infer_in_linen(name, variables), expected)


@checkpoints("nnx")
def test_nnx(number, name, checkpoint, expected):
    nnx = import_nnx()[0]
    layer, variables = stored.nnx_layer(name), flax.serialization.msgpack_restore(checkpoint)
    assert layout(variables) == layout(nnx.to_pure_dict(nnx.state(layer)))
    nnx.update(layer, variables)
    layer.eval()
    assert_close(layer(stored.X), expected)


@checkpoints("equinox")
def test_equinox(number, name, checkpoint, expected):
    file, load = io.BytesIO(checkpoint), equinox.deserialise_0_1 if number == 1 else eqx.tree_deserialise_leaves
    assert_close(stored.infer_in_equinox(*load(file, stored.equinox_layer(name))), expected)
    assert file.read() == b""
