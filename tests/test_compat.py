import jax
import numpy as np
import pytest

from conformance.calls import CALLS, TOLERANCE, error, recorded
from jaxnorm.compat import caffe, libnd4j, onnx, paddle, tfjs, torch
from tests.reference import assert_close, assert_values, f64, lrn_loop, normal

X = normal((2, 7, 4, 5), deviation=2)
C = np.ones(7)


@pytest.mark.parametrize("call", CALLS, ids=str)
def test_matches_what_the_real_framework_answered(call):
    assert error(call, recorded()[str(call)]) <= TOLERANCE


@pytest.mark.parametrize(
    ("function", "window", "bias", "alpha", "beta"),
    [
        (lambda x: libnd4j.lrn(x, 2, 0.3, 0.6, 1), {3: (1, 1)}, 2, 0.3, 0.6),
        (lambda x: libnd4j.local_response_normalization(x, 2, 0.3, 0.6, 2), {3: (2, 2)}, 2, 0.3, 0.6),
        (lambda x: paddle.mobile_lrn(x), {1: (2, 2)}, 2, 1e-4, 0.75),
        (lambda x: paddle.mobile_lrn(x, 4, 1.5, 0.3, 0.6), {1: (1, 2)}, 1.5, 0.3, 0.6),
        (lambda x: onnx.lrn(x, 4, 0.8, 0.6, 1.5), {1: (1, 2)}, 1.5, 0.2, 0.6),
        (lambda x: caffe.lrn(x), {1: (2, 2)}, 1, 0.2, 0.75),
        (lambda x: caffe.lrn(x, 3, 0.9, 0.6, 2), {1: (1, 1)}, 2, 0.3, 0.6),
        (lambda x: caffe.lrn(x, 3, 0.9, 0.6, 2, "WITHIN_CHANNEL"), {2: (1, 1), 3: (1, 1)}, 1, 0.1, 0.6),
    ],
)
def test_matches_a_loop(function, window, bias, alpha, beta):
    direction = normal(X.shape, 1)
    y, tangent = jax.jvp(function, (X,), (direction,))
    ahead, here, behind = (lrn_loop(f64(X) + h * f64(direction), window, bias, alpha, beta) for h in (1e-5, 0, -1e-5))
    assert_close((y, tangent), (here, (ahead - behind) / 2e-5))


def test_libnd4j_gradient_is_right_for_a_dy_that_varies():
    dx = libnd4j.lrn_bp([[[[1, 2, 3, 4, 5]]]], [[[[2, 3, 4, 5, 6]]]], 1, 2, 0.5, 2)
    assert_values(dx, [0.300068, 0.171165, -0.117088, -0.080969, 0.023107])


def test_caffe_known_values():
    y = caffe.lrn(np.arange(100, 700, 100).reshape(1, 6, 1, 1), 5, 1e-4)
    assert_values(y, [36.74196, 46.47362, 46.53024, 43.95363, 56.74354, 73.62382])


@pytest.mark.parametrize("factor", [999.98, [2], 0])
def test_caffe_blobs(factor):
    mean, variance = f64(normal(7, 1)), np.exp(f64(normal(7, 2)))
    weight = 1 / np.sum(factor) if factor else 0
    expected = np.stack([(f64(X)[:, c] - mean[c] * weight) / np.sqrt(variance[c] * weight + 1e-5) for c in range(7)], 1)
    assert_close(caffe.batch_norm(X, mean, variance, factor), expected)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (4, 1), (7, 1, 1), (1, 7, 1, 1)])
def test_tfjs_parameters_broadcast_from_the_last_axis(shape):
    mean = normal(shape, 1)
    assert_close(tfjs.batch_norm(X, mean, np.ones(shape)), (f64(X) - f64(mean)) / np.sqrt(1.001))


@pytest.mark.parametrize(("suffix", "rank"), [("", 1), ("2d", 2), ("3d", 3), ("4d", 4)])
def test_the_old_tfjs_order_warns_at_the_callers_line(suffix, rank):
    with pytest.warns(DeprecationWarning, match="variance_epsilon, scale, offset") as caught:
        y = getattr(tfjs, f"batch_normalization{suffix}")(np.full((1,) * rank, 5), [1], [1], 3, [10], [100])
    assert caught[0].filename == __file__
    assert_values(y, 120)


def test_onnx_takes_a_vector_as_one_channel():
    assert_values(onnx.batch_normalization([1, 3], [2], [1], [1], [4], 0), [1, 3])


def test_onnx_takes_a_stash_type():
    row = np.ones(5)
    calls = (onnx.layer_normalization, X, row), (onnx.rms_normalization, X, row), (onnx.group_normalization, X, C, C, 7)
    for function, *arguments in calls:
        np.testing.assert_array_equal(function(*arguments, stash_type=1), function(*arguments))
        with pytest.raises(ValueError, match="stash_type must be"):
            function(*arguments, stash_type=7)


def test_traced_alpha_and_momentum():
    assert_close(
        jax.jit(lambda alpha: torch.local_response_norm(X, 4, alpha))(0.8), torch.local_response_norm(X, 4, 0.8)
    )
    traced = jax.jit(lambda momentum: torch.batch_norm(X, C, C, training=True, momentum=momentum))
    assert_close(traced(0.1), torch.batch_norm(X, C, C, training=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tfjs.local_response_normalization(X[0, 0]), "x must have rank 3 or 4"),
        (lambda: tfjs.lrn_grad(X, X[0], X), "y must have the shape of x"),
        (lambda: tfjs.batch_norm(X, np.ones(5), 1), "variance must have the rank of mean"),
        (lambda: tfjs.batch_norm(X, 0, 1, scale=np.ones(5)), "scale must have the rank of mean"),
        (lambda: tfjs.batch_norm(X, C, C), "mean has shape"),
        (lambda: tfjs.batch_norm2d(X, C, C), "x must have rank 2"),
        (lambda: tfjs.batch_norm3d(X, C, C), "x must have rank 3"),
        (lambda: tfjs.batch_norm4d(X, X[0], X[0]), "mean must have rank 1 or 4"),
        (lambda: libnd4j.lrn(X[0], 1, 1, 1, 1), "x must have rank 4"),
        (lambda: paddle.local_response_norm(X, 3, data_format="CHWN"), "data_format must be one of"),
        (lambda: torch.local_response_norm(X[0, 0], 3), "input must have rank 3 or more"),
        (lambda: torch.local_response_norm(X, 0), "size must be the window's whole size"),
        (lambda: torch.batch_norm(X, C, C, weight=np.ones(5)), r"weight must have one value for each channel.*\(7,\)"),
        (lambda: torch.batch_norm(X, None, None), "must both be given"),
        (lambda: torch.batch_norm(np.ones((1, 7)), C, C, training=True), "more than 1 value"),
        (lambda: torch.batch_norm(X, C, C, training=True, momentum=2), "momentum must be between 0 and 1"),
        (lambda: onnx.batch_normalization(X, C, 0, C, C), "b must have one value"),
        (lambda: caffe.lrn(X, 4), "local_size must be odd"),
        (lambda: caffe.lrn(X, norm_region="within"), "norm_region must be"),
        (lambda: caffe.batch_norm(X, C, C, C), "scale_factor must hold one value"),
    ],
)
def test_shape_checks(call, message):
    with pytest.raises(ValueError, match=message):
        call()
