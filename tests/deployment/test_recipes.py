"""The recipes of docs/deployment.md run, and agree with the layers that they replace."""

import os
from pathlib import Path

import jax
import numpy as np
import pytest

from tests.reference import assert_close, code_blocks, normal

pytestmark = [pytest.mark.usefixtures("lenient"), pytest.mark.filterwarnings("ignore")]

X = np.asarray(normal((6, 5, 4), mean=3, deviation=2))


@pytest.fixture(scope="module")
def page():
    os.environ["KERAS_BACKEND"] = "jax"
    names = {}
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        exec("\n".join(code_blocks(Path(__file__).parents[2] / "docs/deployment.md")), names)
    return names


@pytest.mark.parametrize("mask", [None, np.asarray(normal((6, 5), 1)) > -0.5], ids=["no mask", "mask"])
@pytest.mark.parametrize("options", [{}, {"center": False, "momentum": 0.5}, {"trainable": False}], ids=str)
def test_keras(page, options, mask):
    layers = [kind(**options) for kind in (page["BatchNormalization"], page["keras"].layers.BatchNormalization)]
    for training in (True, None, True, False):
        assert_close(*(layer(X, training=training, mask=mask) for layer in layers))
        assert_close(*(layer.get_weights() for layer in layers))


def test_keras_trains_under_jit(page):
    keras, losses = page["keras"], []
    for kind in (page["BatchNormalization"], keras.layers.BatchNormalization):
        model = keras.Sequential([keras.Input(X.shape[1:]), kind()])
        model.compile(keras.optimizers.SGD(0.1), "mse")
        losses.append((model.fit(X, 2 * X, epochs=3, verbose=0).history["loss"], model.get_weights()))
    assert_close(*losses)


def test_haiku(page):
    hk, results = page["hk"], []
    for kind in (page["BatchNorm"], hk.BatchNorm):
        model = hk.transform_with_state(lambda x, training, kind=kind: kind(True, True, 0.9)(x, training))
        parameters, state = model.init(None, X, True)
        results.append([parameters])
        for x, training in [(X, True), (2 * X, True), (X, False)]:
            y, state = model.apply(parameters, state, None, x, training)
            results[-1] += [y, state]
    assert jax.tree.structure(results[0]) == jax.tree.structure(results[1])
    assert_close(*results)
