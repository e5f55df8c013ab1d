"""Every inference function and layer converts with jax2onnx, and gives the same numbers in onnxruntime."""

import subprocess
import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import onnxruntime
import pytest
from flax import nnx as flax_nnx
from jax2onnx import to_onnx

import jaxnorm as jn
from jaxnorm import compat
from jaxnorm.layers import equinox, linen, nnx
from tests.reference import assert_close, normal

pytestmark = [pytest.mark.usefixtures("lenient"), pytest.mark.filterwarnings("ignore")]

X = np.asarray(normal((3, 40, 5, 40), mean=3))
P = np.exp(np.asarray(normal(40, 1)))
MASK = np.asarray(normal((3, 40, 5, 1), 2)) > -0.5
AFFINE = {"scale": P, "offset": -P}
RANDOM = {"scale_init": nn.initializers.normal(1)}
NORMS = {"BatchNorm": {"use_running_average": True}, "BatchRenorm": {"use_running_average": True}}
NORMS |= {"LayerNorm": {}, "RMSNorm": {}, "GroupNorm": {"num_groups": 4}, "InstanceNorm": {}}


def in_linen(name, **options):
    layer = getattr(linen, name)(**options)
    return partial(layer.apply, layer.init(jax.random.key(0), X))


def in_equinox(layer, *arguments, **options):
    layer, state = eqx.nn.make_with_state(layer)(*arguments, **options)
    if not jax.tree.leaves(state):
        return jax.vmap(layer)
    _, state = jax.vmap(layer, (0, None), (0, None), "batch")(X, state)
    return jax.vmap(lambda x: eqx.nn.inference_mode(layer)(x, state)[0])


FUNCTIONS = {
    "lrn": jn.lrn,
    "lrn, channels first": partial(jn.lrn, depth_radius=2, beta=0.75, axis=1),
    "lrn, uneven": partial(jn.lrn, depth_radius=(1, 2), beta=0.6, axis=1),
    "lrn, wide": partial(jn.lrn, depth_radius=16, beta=1),
    "lrn, whole axis": partial(jn.lrn, axis=2, beta=0),
    "lrn, box": partial(jn.lrn, depth_radius=1, axis=(2, 3)),
    "batch_norm": lambda x: jn.batch_norm(x, P, P, mask=MASK, **AFFINE),
    "batch_norm, 16 bits": lambda x: jn.batch_norm(x[..., :4].astype("float16"), P, P, axis=1).astype("float32"),
    "batch_norm_step": lambda x: jn.batch_norm_step(x, (P, P), training=False, axis=1, **AFFINE)[0],
    "fold_batch_norm": lambda x: jn.fold_batch_norm(x, None, P, P, out_axis=1)[0],
    "layer_norm": partial(jn.layer_norm, **AFFINE),
    "layer_norm, masked": partial(jn.layer_norm, axis=(1, 2), mask=MASK),
    "rms_norm": partial(jn.rms_norm, scale=P),
    "group_norm": partial(jn.group_norm, num_groups=4, **AFFINE),
    "group_norm, masked": partial(jn.group_norm, num_groups=4, mask=MASK),
    "instance_norm": partial(jn.instance_norm, axis=1, **AFFINE),
    "compat": lambda x: compat.torch.group_norm(compat.caffe.batch_norm(compat.onnx.lrn(x, 3), P, P, 2), 8),
}
MAKERS = {
    **{name: lambda function=function: function for name, function in FUNCTIONS.items()},
    **{f"linen.{name}": partial(in_linen, name, **options, **RANDOM) for name, options in NORMS.items()},
    **{
        f"nnx.{name}": partial(getattr(nnx, name), 40, rngs=flax_nnx.Rngs(0), **options, **RANDOM)
        for name, options in NORMS.items()
    },
    "linen.LocalResponseNorm": partial(in_linen, "LocalResponseNorm"),
    "nnx.LocalResponseNorm": nnx.LocalResponseNorm,
    "equinox.BatchNorm": partial(in_equinox, equinox.BatchNorm, 40, "batch"),
    "equinox.BatchNorm, ema": partial(in_equinox, equinox.BatchNorm, 40, "batch", mode="ema"),
    "equinox.BatchRenorm": partial(in_equinox, equinox.BatchRenorm, 40, "batch"),
    "equinox.LayerNorm": partial(in_equinox, equinox.LayerNorm, X.shape[1:]),
    "equinox.RMSNorm": partial(in_equinox, equinox.RMSNorm, X.shape[1:]),
    "equinox.GroupNorm": partial(in_equinox, equinox.GroupNorm, 4, 40),
    "equinox.LocalResponseNorm": partial(in_equinox, equinox.LocalResponseNorm),
}


def in_onnxruntime(function, shape):
    model = to_onnx(lambda x: function(x), [shape])
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: X})[0]


@pytest.mark.parametrize("name", MAKERS)
def test_converts_and_matches(name):
    function = MAKERS[name]()
    jax.clear_caches()  # jax2onnx patches jax.numpy while it traces, which an earlier trace would hide.
    converted = in_onnxruntime(function, X.shape)
    # The last float32 bit can tip a rounding to 16 bits.
    assert_close(converted, function(X), float(np.finfo("float16").eps) if "16 bits" in name else 1e-5)


@pytest.mark.parametrize("name", ["batch_norm_step", "layer_norm", "rms_norm", "group_norm", "instance_norm"])
def test_a_symbolic_batch_after_the_function_has_run(name):
    expected = FUNCTIONS[name](X)
    assert_close(in_onnxruntime(FUNCTIONS[name], ("batch", *X.shape[1:])), expected)


def test_a_jitted_model_that_ran_before_jax2onnx_was_imported():
    program = """
import jax, jaxnorm, numpy
model = jax.jit(lambda x: jaxnorm.layer_norm(jaxnorm.lrn(x)))
model(numpy.ones((2, 64), "float32"))
from jax2onnx import to_onnx
assert to_onnx(model, [(2, 64)]).graph.node
"""
    subprocess.run([sys.executable, "-c", program], check=True)
