"""Input as people hold it, and input that must be refused."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm as jn
from tests.frameworks import import_nnx
from tests.reference import assert_values

ROWS = [[1, 2, 7], [4, 9, 6]]
X = np.float32(ROWS)
RUNNING = (np.zeros(3), np.ones(3))
CALLS = {
    "lrn": jn.lrn,
    "lrn_grad": lambda x: jn.lrn_grad(x, x),
    "batch_norm": lambda x: jn.batch_norm(x, x[0], x[1], scale=x[0], offset=x[1]),
    "batch_norm_grad": lambda x: jn.batch_norm_grad(x, x, x[0], x[1], scale=x[0]),
    "batch_moments": jn.batch_moments,
    "batch_norm_train": jn.batch_norm_train,
    "batch_renorm": lambda x: jn.batch_renorm(x, x[:2] if isinstance(x, list) else tuple(x)),
    "batch_norm_step": lambda x: jn.batch_norm_step(x, (x[0], x[1]), training=False),
    "update_running": lambda x: jn.update_running((x[0], x[1]), (x[0], x[1], x[0])),
    "merge_moments": lambda x: jn.merge_moments((x[0], x[1], x[0]), (x[1], x[0], x[1])),
    "update_stream": lambda x: jn.update_stream(jn.init_stream(3), (x[0], x[1], x[0])),
    "layer_norm": lambda x: jn.layer_norm(x, scale=x[0], offset=x[1]),
    "rms_norm": lambda x: jn.rms_norm(x, scale=x),
    "l2_normalize": jn.l2_normalize,
    "group_norm": lambda x: jn.group_norm(x, np.int64(1), scale=x[0]),
    "instance_norm": lambda x: jn.instance_norm(x, batch_axis=[]),
    "fold_batch_norm": lambda x: jn.fold_batch_norm(x, x[0], x[0], x[1], out_axis=1),
}


@pytest.mark.parametrize("name", CALLS)
def test_any_array_like_gives_the_result_of_a_clean_array(name):
    expected = CALLS[name](jnp.asarray(X))
    for x in [
        ROWS,
        tuple(map(tuple, ROWS)),
        np.array(ROWS),
        np.uint8(ROWS),
        np.asfortranarray(X, float),
        jnp.array(ROWS),
        X,
        X.astype(X.dtype.newbyteorder()),
    ]:
        chex.assert_trees_all_close(CALLS[name](x), expected, rtol=1e-6)
        chex.assert_trees_all_equal_dtypes(CALLS[name](x), expected)


def test_integers_beyond_32_bits_do_not_wrap():
    for x in ([[2**40], [3 * 2**40]], np.array([[2**40], [3 * 2**40]])):
        assert jn.batch_moments(x).mean == 2.0**41


def test_numpy_scalars_and_lists_as_options():
    y = jn.lrn(
        X, depth_radius=np.array([1, 0]), axis=np.int64(1), bias=np.int8(2), alpha=np.array(3.0), beta=np.float16(1)
    )
    chex.assert_trees_all_equal(y, jn.lrn(X, depth_radius=(1, 0), axis=1, bias=2.0, alpha=3.0, beta=1.0))
    assert_values(jn.lrn(np.float32(3), axis=[], bias=7), 0.75)


def test_a_list_of_traced_values():
    assert_values(jax.grad(lambda a: jn.batch_moments([a, 3.0], axis=()).mean)(1.0), 0.5)


class Variable:
    """Like a `keras.Variable`, this holds an array and is no pytree."""

    def __init__(self, value):
        self.value = value

    def __jax_array__(self):
        return self.value

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value, dtype)


@pytest.mark.parametrize("kind", ["Keras", "NNX"])
def test_a_variable_as_a_parameter_under_jit(kind):
    wrap = Variable if kind == "Keras" else import_nnx()[0].Param
    function = lambda scale, epsilon: jn.layer_norm(X, scale=wrap(scale), epsilon=wrap(epsilon))  # noqa: E731
    arguments = jnp.asarray(X[0]), jnp.array(0.5)
    for result in (function(*arguments), jax.jit(function)(*arguments)):
        assert_values(result, jn.layer_norm(X, scale=X[0], epsilon=0.5))


def test_arrays_by_keyword_and_a_callers_own_jit():
    chex.assert_trees_all_equal(
        jax.jit(jn.lrn, static_argnames="depth_radius")(x=X, depth_radius=1), jn.lrn(X, depth_radius=1)
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jn.lrn(X, depth_radius=-1), ValueError, "depth_radius must be 0 or more, got -1"),
        (lambda: jn.lrn(X, depth_radius=(1, -2)), ValueError, "depth_radius must be 0 or more"),
        (lambda: jn.lrn(X, depth_radius=1.5), TypeError, "depth_radius must be an integer.*1.5"),
        (lambda: jn.lrn(X, depth_radius=True), TypeError, "depth_radius must be an integer"),
        (lambda: jn.lrn(X, depth_radius=(1, 2, 3)), ValueError, r"depth_radius must be an integer or a pair"),
        (lambda: jn.lrn(X, depth_radius=(1, 2), axis=(0, 1)), ValueError, "one pair .* for each axis"),
        (lambda: jax.jit(jn.lrn)(X, depth_radius=1), TypeError, "depth_radius.*static_argnames"),
        (lambda: jn.lrn(X, axis=2), ValueError, r"axis=2 is out of range.*\(2, 3\). Use -2 to 1"),
        (lambda: jn.lrn(X, axis=(1, -1)), ValueError, "repeats an axis"),
        (lambda: jn.lrn(X, axis=None), TypeError, "axis must be an integer"),
        (lambda: jn.lrn(X, axis=((0,),)), TypeError, "flat tuple"),
        (lambda: jn.lrn(3.0), ValueError, "A scalar has no axes"),
        (lambda: jn.lrn(X, alpha=[1, 2, 3]), ValueError, r"alpha must be a scalar, got shape \(3,\)"),
        (lambda: jn.lrn(X, beta=1j), TypeError, "beta must be real"),
        (lambda: jn.lrn(X * 1j), TypeError, "x must be real, got complex64"),
        (lambda: jn.lrn([[1, 2], [3]]), ValueError, "x must be rectangular"),
        (lambda: jn.lrn("abc"), TypeError, "x must be an array of numbers"),
        (lambda: jn.lrn(None), TypeError, "x must be an array of numbers, got None"),
        (lambda: jn.lrn(np.ma.array(X)), TypeError, "masked array"),
        (lambda: jn.lrn([np.ma.array(X[0]), X[1]]), TypeError, "masked array"),
        (lambda: jn.layer_norm(X, mask=[[np.ma.masked]]), TypeError, "mask holds a NumPy masked array"),
        (lambda: jn.layer_norm(X, axis=()), ValueError, "leaves no axis"),
        (lambda: jn.rms_norm(X, scale=[1, 2]), ValueError, "scale has shape"),
        (lambda: jn.group_norm(X, 2), ValueError, "num_groups must .* divides the 3 channels on axis 1.*got 2"),
        (lambda: jn.group_norm(X, 0), ValueError, "num_groups must be a positive integer"),
        (lambda: jn.group_norm(X, 1.5), TypeError, "num_groups must be an integer"),
        (lambda: jax.jit(jn.group_norm)(X, 1), TypeError, "num_groups.*static_argnames"),
        (lambda: jn.group_norm(X[None], 1, axis=(1, 2)), ValueError, "along one channel axis"),
        (lambda: jn.group_norm(X, 1, axis=0), ValueError, r"batch_axis=0 is also a channel axis.*batch_axis=\(\)"),
        (lambda: jn.instance_norm(X), ValueError, "each value would be normalized alone"),
        (lambda: jn.instance_norm(X, batch_axis=5), ValueError, "batch_axis=5 is out of range"),
        (lambda: jn.init_running(3, "bfloat16"), TypeError, "dtype must be float32 or float64"),
        (lambda: jn.update_stream(jn.batch_moments(X), jn.batch_moments(X)), TypeError, "stream must be a tuple"),
        (lambda: jn.update_stream(jn.init_stream(2), jn.batch_moments(X)), ValueError, "stream.mean must have"),
        (lambda: jn.lrn(X, 2), TypeError, "takes 1 positional"),
        (lambda: jn.lrn(X, size=2), TypeError, "unexpected keyword argument 'size'"),
        (lambda: jn.lrn_grad(X, X.T), ValueError, r"dy must have the shape of x, \(2, 3\), got \(3, 2\)"),
        (lambda: jn.batch_norm_grad(X, X[0], 0, 1), ValueError, "dy must have the shape of x"),
        (lambda: jn.batch_norm(X, [0, 0], 1), ValueError, r"mean has shape \(2,\).*shape \(3,\).*\(1, 3\)"),
        (lambda: jn.batch_norm(X, 0, [1]), ValueError, r"variance has shape \(1,\)"),
        (lambda: jn.batch_norm(X, 0, 1, scale=X[0], axis=0), ValueError, "scale has shape"),
        (lambda: jn.batch_norm(X, 0, 1, offset=np.ones((2, 2))), ValueError, "offset has shape"),
        (lambda: jn.batch_norm(X, 0, 1, scale=1j), TypeError, "scale must be real"),
        (lambda: jn.batch_norm(X, 0, 1, epsilon=-1e-5), ValueError, "epsilon must be at least 0, got -1e-05"),
        (lambda: jn.batch_norm_train(X, epsilon=jnp.array(-1)), ValueError, "epsilon must be at least 0"),
        (lambda: jn.batch_norm_train(X, epsilon=np.nan), ValueError, "epsilon must be at least 0"),
        (lambda: jn.batch_norm_train(X, mask=[True, False]), ValueError, r"mask\[:, None\]"),
        (lambda: jn.batch_moments(np.ones((2, 4, 5)), axis=1, mask=np.ones((2, 5), bool)), ValueError, ":, None, :"),
        (lambda: jn.batch_norm_train(X, mask=np.ones((3, 1), bool)), ValueError, "size 1 or the size"),
        (lambda: jn.batch_norm_train(X, mask=X), TypeError, "mask must be boolean.*mask != 0"),
        (lambda: jax.vmap(jn.batch_norm_train)(X), ValueError, "pass it as axis_name"),
        (lambda: jn.batch_moments(X, axis_index_groups=[[0]]), ValueError, "axis_name is None"),
        (
            lambda: jax.vmap(lambda x: jn.batch_moments(x, axis_name="i", axis_index_groups=[[0]]), axis_name="i")(X),
            ValueError,
            "each of 0 to 1 once",
        ),
        (lambda: jn.batch_norm_step(X, RUNNING, training=True, decay=1.5), ValueError, "decay must be between 0 and 1"),
        (lambda: jn.batch_norm_step(X, RUNNING, training="no"), TypeError, "training must be True or False"),
        (lambda: jax.jit(jn.batch_norm_step)(X, RUNNING, training=True), TypeError, "training.*static_argnames"),
        (lambda: jn.batch_norm_step(X, jn.init_running(2), training=False), ValueError, "running.mean has shape"),
        (lambda: jn.update_running(jn.init_running(1), jn.batch_moments(X)), ValueError, "running.mean must have"),
        (lambda: jn.update_running(jn.batch_moments(X), RUNNING), TypeError, r"running must be a tuple \(mean, var"),
        (lambda: jn.merge_moments(jn.batch_moments(X), jn.batch_moments(X.T)), ValueError, "b.mean must have"),
        (lambda: jn.batch_renorm(X, RUNNING, rmax=0.5), ValueError, "rmax must be at least 1"),
        (lambda: jn.init_running(-1), ValueError, "shape must hold sizes"),
        (lambda: jn.fold_batch_norm(X, None, 0, 1), TypeError, "out_axis"),
        (lambda: jn.fold_batch_norm(X, None, 0, 1, out_axis=2), ValueError, "out_axis=2 is out of range"),
        (lambda: jn.fold_batch_norm(X, None, X, 1, out_axis=1), ValueError, "only along out_axis"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
