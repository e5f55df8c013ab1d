"""JAX's debugging modes raise no false alarm, and point at the user's own NaN."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxnorm as jn
from tests.reference import normal

X = np.asarray(normal((2, 3, 4)))
SOME, NONE = np.arange(6).reshape(2, 3, 1) < 2, np.zeros((2, 3, 1), bool)


def everything(x, mask):
    moments = jn.batch_moments(x, mask=mask)
    named = partial(jn.batch_norm_train, axis_name="i")
    return [
        jn.lrn(x, depth_radius=1, beta=0.75),
        jn.batch_norm_step(x, jn.init_running(4), training=True, mask=mask, unbiased=True),
        jax.vmap(lambda x, mask: named(x, mask=mask), axis_name="i")(x, mask),
        jn.merge_moments(moments, moments),
        jn.update_stream(jn.init_stream(4), moments),
        jn.layer_norm(x, mask=mask),
        jn.rms_norm(x, mask=mask),
        jn.group_norm(x, 2, mask=mask),
    ]


def both_ways(x, mask):
    return everything(x, mask), jax.grad(lambda x: sum(leaf.sum() for leaf in jax.tree.leaves(everything(x, mask))))(x)


@pytest.mark.thorough
def test_no_false_alarm_step_by_step():
    with jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit():
        for mask in (SOME, NONE):
            assert np.isfinite(both_ways(X, mask)[1]).all()


@pytest.mark.thorough
def test_no_false_alarm_from_checkify():
    checked = jax.jit(checkify.checkify(both_ways, checkify.float_checks))
    for mask in (SOME, NONE):
        assert checked(X, mask)[0].get() is None


@pytest.mark.parametrize("function", [jn.lrn, jn.batch_norm_train, jn.layer_norm])
def test_the_alarm_names_the_users_own_operation(function):
    def model(x):
        return jnp.log(jax.tree.leaves(function(x))[0] - 100)

    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        jax.jit(model)(X)
