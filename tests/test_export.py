"""Every public function and its gradient lowers for every platform, and survives a round trip."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import jaxnorm as jn
from tests.reference import assert_close, normal, thorough

P = np.float32([0.5, 1, 2])
FUNCTIONS = {
    "lrn": lambda x: jn.lrn(x, depth_radius=1, beta=0.75),
    "lrn, wide": lambda x: jn.lrn(x, depth_radius=16, axis=1, beta=x[0, 0, 0] ** 2 / 9),
    "lrn, along the batch": lambda x: jn.lrn(x, depth_radius=1, axis=0),
    "lrn_grad": lambda x: jn.lrn_grad(x, x * x, depth_radius=2, axis=1),
    "batch_norm": lambda x: jn.batch_norm(x, x[0, 0], P, scale=P),
    "batch_norm_grad": lambda x: jn.batch_norm_grad(x, x, P, P, scale=P, offset=P),
    "batch_moments": jn.batch_moments,
    "batch_norm_train": lambda x: jn.batch_norm_train(x, scale=P),
    "batch_norm_train, masked": lambda x: jn.batch_norm_train(x, mask=x[:, :1, :1] > -0.5),
    "batch_norm_train, bfloat16": lambda x: jn.batch_norm_train(x.astype("bfloat16"))[1],
    "batch_renorm": lambda x: jn.batch_renorm(x, (P, P)),
    "batch_norm_step": lambda x: jn.batch_norm_step(x, jn.init_running(3), training=True, unbiased=True),
    "update_running": lambda x: jn.update_running((P, P), jn.batch_moments(x)),
    "merge_moments": lambda x: jn.merge_moments(jn.batch_moments(x), jn.batch_moments(x + 1)),
    "update_stream": lambda x: jn.update_stream(jn.init_stream(3), jn.batch_moments(x)),
    "layer_norm": lambda x: jn.layer_norm(x, scale=P, offset=P),
    "rms_norm": lambda x: jn.rms_norm(x, axis=(0, 1)),
    "l2_normalize": lambda x: jn.l2_normalize(x, axis=(0, 2)),
    "group_norm, segments": lambda x: jn.group_norm(
        x, 1, segment_ids=np.arange(40).reshape(1, 40, 1) % 3, num_segments=2
    ),
    "group_norm": lambda x: jn.group_norm(x, 8, axis=1, mask=x[:, :1] > -0.5),
    "instance_norm": lambda x: jn.instance_norm(x, batch_axis=1, scale=P),
    "fold_batch_norm": lambda x: jn.fold_batch_norm(x, P, P, P, out_axis=-1),
}
# One for each operation and way to sum.
OPERATIONS = ["lrn", "batch_norm", "batch_norm_train, masked", "rms_norm", "group_norm, segments"]


def test_no_public_function_is_left_out():
    assert {name for name in jn.__all__ if name.islower()} - set(FUNCTIONS) == {"init_running", "init_stream"}


@pytest.mark.parametrize("shape", ["batch, 40, 3", *thorough("5, 40, 3")])
@pytest.mark.parametrize("name", [*OPERATIONS, *thorough(*(name for name in FUNCTIONS if name not in OPERATIONS))])
def test_export(name, shape):
    def with_gradient(x):
        def leaves(x):
            return jax.tree.leaves(FUNCTIONS[name](x))

        outputs, pullback = jax.vjp(leaves, x)
        return outputs, pullback([jnp.cos(output) for output in outputs])

    function = jax.jit(with_gradient)
    x = normal((5, 40, 3))
    exported = export.export(function, platforms=["cpu", "cuda", "rocm", "tpu"])(
        jax.ShapeDtypeStruct(export.symbolic_shape(shape), x.dtype)
    )
    tolerance = float(jnp.finfo("bfloat16").eps) if "bfloat16" in name else 1e-4
    assert_close(exported.call(x), function(x), tolerance)
    # Matrix units would round float32 to TF32 or bfloat16.
    assert "dot_general" not in exported.mlir_module()
    assert "convolution" not in exported.mlir_module()


@pytest.mark.parametrize("name", ["layer_norm", "instance_norm"])
def test_a_symbolic_sequence_without_a_gradient(name):
    function, x = jax.jit(getattr(jn, name)), normal((5, 40, 3))
    exported = export.export(function)(jax.ShapeDtypeStruct(export.symbolic_shape("batch, time, channels"), x.dtype))
    assert_close(exported.call(x), function(x))


def test_records_survive_serialization():
    def function(x, running, stream):
        moments = jn.batch_moments(x)
        return (
            moments,
            jn.update_running(running, moments),
            jn.update_stream(stream, moments),
            jn.batch_norm_grad(x, x, 0, 1),
        )

    arguments = normal((4, 3)), jn.init_running(3), jn.init_stream(3)
    results = export.deserialize(export.export(jax.jit(function))(*arguments).serialize()).call(*arguments)
    assert list(map(type, results)) == [jn.Moments, jn.RunningStats, jn.Stream, jn.BatchNormGrads]
    assert_close(results, function(*arguments))


def test_a_huge_radius_on_a_symbolic_axis_is_refused():
    with pytest.raises(ValueError, match="at most 1024 along an axis of symbolic length c"):
        export.export(jax.jit(lambda x: jn.lrn(x, depth_radius=10**6)))(
            jax.ShapeDtypeStruct(export.symbolic_shape("2, c"), np.float32)
        )
