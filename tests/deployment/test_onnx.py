"""Every inference function and layer converts with jax2onnx, and gives the same numbers in onnxruntime."""

import subprocess
import sys
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import onnx
import onnxruntime
import pytest
from flax import nnx as flax_nnx
from jax2onnx import to_onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

import jaxnorm as jn
from benchmarks.export import session_of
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
    "instance_norm, last": partial(jn.instance_norm, **AFFINE),
    "instance_norm, two batch axes": partial(jn.instance_norm, batch_axis=(0, 2), scale=P),
    "layer_norm, middle axis": partial(jn.layer_norm, axis=1, **AFFINE),
    "layer_norm, two axes": partial(jn.layer_norm, axis=(2, 3), scale=P.reshape(1, 1, 1, 40)),
    "layer_norm, adaptive": partial(jn.layer_norm, scale=X[:1, :, :1]),
    "rms_norm, offset": partial(jn.rms_norm, **AFFINE),
    "group_norm, one example": partial(jn.group_norm, num_groups=4, axis=1, batch_axis=(), **AFFINE),
    "group_norm, flat": partial(jn.group_norm, num_groups=4, batch_axis=(0, 1, 2), **AFFINE),
    "l2_normalize": jn.l2_normalize,
    "instance_norm, segments": partial(
        jn.instance_norm, segment_ids=np.arange(40).reshape(1, 40, 1, 1) % 3, num_segments=2
    ),
    "training": lambda x: jn.batch_norm_train(x, **AFFINE)[0],
    "training, masked": lambda x: jn.batch_norm_train(x, mask=x[..., :1] > 2.5, **AFFINE)[0],
    "training, running statistics": lambda x: jn.batch_norm_step(x, (P, P), training=True)[1].variance,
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

NEED_A_FIXED_BATCH = ["batch_norm", "fold_batch_norm", "layer_norm, masked", "group_norm, masked"]  # For their masks.
NATIVE = {
    **dict.fromkeys(["lrn", "lrn, channels first", "lrn, wide", "linen.LocalResponseNorm"], "LRN"),
    **dict.fromkeys(["batch_norm_step", "nnx.BatchNorm", "linen.BatchRenorm"], "BatchNormalization"),
    **dict.fromkeys(["layer_norm", "layer_norm, middle axis", "layer_norm, two axes"], "LayerNormalization"),
    **dict.fromkeys(["instance_norm", "instance_norm, last", "instance_norm, two batch axes"], "InstanceNormalization"),
    **dict.fromkeys(["group_norm", "group_norm, one example", "group_norm, flat"], "GroupNormalization"),
    **{
        f"{library}.{name}Norm": f"{name}Normalization"
        for library in ("linen", "nnx", "equinox")
        for name in ("Layer", "Group")
    },
    **dict.fromkeys(["rms_norm", "nnx.RMSNorm", "linen.RMSNorm", "equinox.RMSNorm"], "RMSNormalization"),
    "nnx.InstanceNorm": "InstanceNormalization",
    "layer_norm, adaptive": "LayerNormalization Mul",
    "rms_norm, offset": "RMSNormalization Add",
}


def export(function, shape=X.shape, dtype="float32", **options):
    model = to_onnx(
        lambda x: function(x), [jax.ShapeDtypeStruct(shape, dtype) if dtype != "float32" else shape], **options
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def run(model, x=X):
    return session_of(model)(x)


def operators(model):
    return [node.op_type for node in model.graph.node]


both_modes = pytest.mark.parametrize("mode", ["auto", "prefer_native"])


@both_modes
@pytest.mark.parametrize("name", MAKERS)
def test_converts_with_a_symbolic_batch_and_matches(name, mode):
    function = MAKERS[name]()
    expected = function(X)
    # The last float32 bit can tip a rounding to 16 bits.
    tolerance = float(np.finfo("float16").eps) if "16 bits" in name else 1e-5
    shape = X.shape if name in NEED_A_FIXED_BATCH else ("batch", *X.shape[1:])
    assert_close(run(export(function, shape, normalization_mode=mode)), expected, tolerance)


@both_modes
@pytest.mark.parametrize(
    "name",
    ["lrn", "lrn, channels first", "layer_norm", "rms_norm", "group_norm", "instance_norm, last", "training, masked"],
)
def test_a_symbolic_sequence(name, mode):
    model = export(FUNCTIONS[name], ("batch", "time", *X.shape[2:]), normalization_mode=mode)
    for x in X, X[:2, :7]:
        assert_close(run(model, x), FUNCTIONS[name](x))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", NATIVE)
def test_prefer_native_gives_one_of_onnx_own_operators(name, dtype):
    function, x = MAKERS[name](), X.astype(dtype)
    model = export(function, dtype=dtype, normalization_mode="prefer_native")
    assert [op for op in operators(model) if op not in ("Transpose", "Reshape", "Cast")] == NATIVE[name].split()
    # In float16 the parameters are rounded too, and so is each node's result.
    assert_close(run(model, x), function(x), 1e-5 if dtype == "float32" else 2 * float(np.finfo(dtype).eps))


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("name", ["rms_norm", "group_norm"])
def test_an_older_opset_gets_elementary_operators(name, opset):
    assert_close(run(export(FUNCTIONS[name], opset=opset, normalization_mode="prefer_native")), FUNCTIONS[name](X))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "GroupNorm", "InstanceNorm", "BatchNorm"])
def test_a_graph_has_at_most_three_times_the_nodes_of_flax(name):
    layers = (getattr(module, name)(40, rngs=flax_nnx.Rngs(0), **NORMS[name], **RANDOM) for module in (nnx, flax_nnx))
    ours, theirs = (len(export(layer, ("batch", *X.shape[1:])).graph.node) for layer in layers)
    assert ours <= 3 * theirs


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "instance_norm", "layer_norm, masked", "training"])
def test_the_default_graph_is_accurate(name):
    model = export(FUNCTIONS[name])
    assert_close(run(model, X + 5000), FUNCTIONS[name](X + 5000))
    constant = np.full(X.shape, 1234.567, np.float32)
    np.testing.assert_array_equal(run(model, constant), FUNCTIONS[name](constant))


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "instance_norm"])
def test_an_overflow_gives_nan_and_not_zeros(name):
    assert np.isnan(run(export(FUNCTIONS[name]), X * 1e30)).all()


@pytest.mark.parametrize("mask", [None, np.ones((1, 4), bool)], ids=["no mask", "mask"])
@pytest.mark.parametrize("function", [jn.layer_norm, jn.rms_norm, partial(jn.group_norm, num_groups=1)])
def test_a_graph_stays_right_after_conversion_to_float16(function, mask):
    model = convert_float_to_float16(export(partial(function, mask=mask), (1, 4)))
    np.testing.assert_allclose(run(model, np.float16([[257, -257, 257, -257]])), [[1, -1, 1, -1]], rtol=1e-3)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW", "Equinox"])
def test_onnxruntime_folds_batch_norm_into_the_convolution(layout, tmp_path):
    kernel = np.asarray(normal((40, 40, 3, 3), 3))

    def function(x):
        order = layout.replace("Equinox", "NCHW")
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=(order, "OIHW", order))
        return in_layer(y) if layout == "Equinox" else jn.batch_norm(y, P, P, axis=layout.index("C"), **AFFINE)

    in_layer = MAKERS["equinox.BatchNorm"]()
    model, options = export(function), onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    assert set(operators(onnx.load(options.optimized_model_filepath))) <= {"Conv", "Transpose"}
    assert_close(run(model), function(X))


def test_parameters_that_are_inputs_of_the_graph():
    def function(x):
        vector = x[0, 0, 0] ** 2 + 1
        return jn.batch_norm(jn.layer_norm(jn.group_norm(x, 4, scale=vector), offset=vector), vector, vector[0])

    assert_close(run(export(function, normalization_mode="prefer_native")), function(X))


def test_a_named_axis_is_refused_in_words():
    with pytest.raises(NameError, match="ONNX, which has no named axes"):
        export(partial(jn.layer_norm, axis_name="model"))
    grouped = partial(jn.instance_norm, axis_name="i", batch_axis=())
    assert_close(run(export(jax.vmap(grouped, axis_name="i"))), jax.vmap(grouped, axis_name="i")(X))
    with pytest.raises(ValueError, match="ONNX has no named axes"):
        export(jax.vmap(lambda x: jn.batch_moments(x, axis_name="i", axis_index_groups=[[0], [1, 2]]), axis_name="i"))


def test_a_jitted_model_that_ran_before_jax2onnx_was_imported():
    program = """
import jax, jaxnorm, numpy
model = jax.jit(lambda x: jaxnorm.layer_norm(jaxnorm.lrn(x)))
model(numpy.ones((2, 64), "float32"))
from jax2onnx import to_onnx
from onnxruntime.transformers.float16 import convert_float_to_float16
assert to_onnx(model, [(2, 64)]).graph.node
"""
    subprocess.run([sys.executable, "-c", program], check=True)
