"""Every operation under every JAX transformation, beside its plain formula under the same one."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnorm
from tests.reference import (
    assert_close,
    batch_norm_plain,
    group_plain,
    large_residuals,
    lrn_plain,
    normal,
    own_statistics_plain,
    thorough,
    train_plain,
)

# Each takes x of shape (5, 4) and a positive parameter of shape (4,).
OPERATIONS = {
    "lrn": (
        lambda x, p: jaxnorm.lrn(x, depth_radius=(1, 2), bias=p[0], alpha=p[1], beta=p[2]),
        lambda x, p: lrn_plain(x, {1: (1, 2)}, p[0], p[1], p[2]),
    ),
    "batch_norm": (
        lambda x, p: jaxnorm.batch_norm(x, p, p * p, scale=-p, offset=2 * p, epsilon=p[0]),
        lambda x, p: batch_norm_plain(x, p[None], (p * p)[None], -p[None], 2 * p[None], p[0]),
    ),
    "batch_norm_train": (
        lambda x, p: jaxnorm.batch_norm_train(x, scale=p, offset=-p, mask=np.ones((5, 1), bool))[0],
        lambda x, p: train_plain(x, p, -p),
    ),
    "layer_norm": (
        lambda x, p: jaxnorm.layer_norm(x, scale=p, offset=-p, epsilon=p[0]),
        lambda x, p: own_statistics_plain(x, 1, p[0]) * p[None] - p[None],
    ),
    "rms_norm": (
        lambda x, p: jaxnorm.rms_norm(x, scale=p),
        lambda x, p: own_statistics_plain(x, 1, centred=False) * p[None],
    ),
    # Instance norm is this without the merge.
    "group_norm": (
        lambda x, p: jaxnorm.group_norm(x, 2, scale=p, offset=-p, batch_axis=()),
        lambda x, p: group_plain(x[None], 2)[0] * p[None] - p[None],
    ),
}


def loss(f):
    return lambda x, p: jnp.sin(f(x, p) + x).sum()


def gradient(f):
    return jax.grad(loss(f), (0, 1))


def stack(array):
    return jnp.stack([array, 1.5 * array])


def scanned(f):
    return lambda x, p: jax.lax.scan(lambda x, p: (f(x, p) + x * x / 9, None), x, stack(p))[0]


TRANSFORMS = {
    "grad": gradient,
    "vmap over data": lambda f: lambda x, p: jax.vmap(gradient(f), (0, None))(stack(x), p),
    "vmap over parameters": lambda f: lambda x, p: jax.vmap(gradient(f), (None, 0))(x, stack(p)),
    "grad of vmap": lambda f: lambda x, p: gradient(jax.vmap(f, (1, None), 1))(jnp.stack([x, x * x], 1), p),
    "jvp": lambda f: lambda x, p: jax.jvp(f, (x, p), (jnp.cos(x), p)),
    "linearize": lambda f: lambda x, p: jax.linearize(f, x, p)[1](jnp.cos(x), p),
    "jacfwd": lambda f: jax.jacfwd(f, 1),
    "hessian": lambda f: jax.hessian(loss(f)),
    "third order": lambda f: gradient(lambda x, p: gradient(lambda x, p: gradient(f)(x, p)[0] / 9)(x, p)[0] / 9),
    "scan": lambda f: gradient(scanned(f)),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
}


# The operations share their plumbing.
BASIC = ("vmap over parameters", "jvp", "hessian", "checkpoint")
GRID = [
    pytest.param(operation, transform, marks=[] if is_distinct else pytest.mark.thorough)
    for operation in OPERATIONS
    for transform in TRANSFORMS
    for is_distinct in [transform == "grad of vmap" or (operation == "batch_norm_train" and transform in BASIC)]
]


@pytest.mark.parametrize(("operation", "transform"), GRID)
def test_transform(operation, transform):
    x, p = normal((5, 4)), jnp.array([1.5, 0.7, 0.6, 1.1])
    ours, plain = (jax.jit(TRANSFORMS[transform](f))(x, p) for f in OPERATIONS[operation])
    assert_close(ours, plain)


@pytest.mark.parametrize("mapped", [(2, None, None), *thorough((None, 1, None), (None, None, 2))], ids=str)
@pytest.mark.parametrize("name", ["lrn", "layer_norm", "instance_norm", *thorough("rms_norm", "group_norm")])
def test_grad_of_a_vmap_over_a_later_axis_of_one_argument(name, mapped):
    """All sizes are equal, so a misplaced axis would give wrong values and no error."""

    def function(x, scale, mask):
        if name == "lrn":
            return jaxnorm.lrn(x * mask.astype(x.dtype), depth_radius=1, bias=scale[0] ** 2 + 1, axis=0)
        return getattr(jaxnorm, name)(x, *[2] * (name == "group_norm"), scale=scale, mask=mask)

    members = normal((4, 4, 4, 4)), normal((4, 4), 1), normal((4, 4, 4, 4), 2) > -1
    arguments = [array if axis else array[0] for array, axis in zip(members, mapped, strict=True)]

    def looped(*arguments):
        by_member = (jnp.unstack(a, axis=axis) if axis else [a] * 4 for a, axis in zip(arguments, mapped, strict=True))
        return jax.lax.map(lambda member: function(*member), [jnp.stack(arrays) for arrays in by_member])

    def with_gradients(f):
        return jax.value_and_grad(lambda *a: (f(*a) * members[0]).sum(), (0, 1))(*arguments)

    assert_close(*jax.jit(lambda: [with_gradients(f) for f in (jax.vmap(function, mapped), looped)])(), 1e-4)


@pytest.mark.parametrize("transform", ["jvp", "hessian", *thorough("scan", "checkpoint", "vmap over parameters")])
def test_half_precision_training_under_a_transform(transform):
    x, p = normal((5, 4), dtype="bfloat16"), jnp.array([1.5, 0.7, 0.6, 1.1])
    ours, plain = OPERATIONS["batch_norm_train"]

    def rounded(x, p):
        return plain(x.astype("float32"), p).astype("bfloat16")

    run = TRANSFORMS[transform]
    assert_close(jax.jit(run(ours))(x, p), jax.jit(run(rounded))(x, p), 2 * float(jnp.finfo("bfloat16").eps))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_grad_runs_the_hand_derived_backward(operation):
    """Each operation is still whole, and its gradient is one more call of it."""
    x, p = normal((5, 4)), jnp.array([1.5, 0.7, 0.6, 1.1])
    for transform in ("grad", "grad of vmap", "vmap over data"):
        text = str(jax.make_jaxpr(TRANSFORMS[transform](OPERATIONS[operation][0]))(x, p))
        assert text.count("is_reverse=True") == 1
        assert "rsqrt" not in text


@pytest.mark.parametrize("transform", ["grad", "jvp", "hessian"])
def test_a_derivative_of_the_moments_inside_a_named_vmap(transform):
    def ours(x, _):
        return jnp.concatenate(jaxnorm.batch_moments(x, axis_name="i")[:2])[None, 2:6]

    def plain(x, _):
        mean = jax.lax.pmean(x.mean(0, keepdims=True), "i")
        return jnp.concatenate([mean, jax.lax.pmean(((x - mean) ** 2).mean(0, keepdims=True), "i")], 1)[:, 2:6]

    run = partial(jax.vmap, in_axes=(0, None), out_axes=None if transform == "jvp" else 0, axis_name="i")
    assert_close(*(jax.jit(run(TRANSFORMS[transform](f)))(normal((3, 5, 4)), jnp.ones(4)) for f in (ours, plain)))


def test_members_that_differ_only_in_their_scale_share_their_moments():
    x, scales = normal((5, 4)), normal((3, 4), 1)
    ys, moments = jax.vmap(lambda scale: jaxnorm.batch_norm_train(x, scale=scale), out_axes=(0, None))(scales)
    assert_close((ys[1], moments), jaxnorm.batch_norm_train(x, scale=scales[1]))


@pytest.mark.parametrize("operation", ["lrn", "batch_norm_train"])
def test_the_transpose_of_a_pullback_is_the_tangent(operation):
    x, p, tangent = normal((5, 4)), jnp.array([1.5, 0.7, 0.6, 1.1]), normal((5, 4), 1)
    ours, plain = (partial(f, p=p) for f in OPERATIONS[operation])
    assert_close(jax.linear_transpose(jax.vjp(ours, x)[1], x)((tangent,)), jax.jvp(plain, (x,), (tangent,))[1])


def test_a_package_named_jax2onnx_changes_no_program(tmp_path):
    program = """
import jax, jaxnorm
x = jax.ShapeDtypeStruct((64, 256), "float32")
text = jax.jit(lambda x: jaxnorm.layer_norm(jaxnorm.lrn(x))).lower(x).as_text()
"""
    here = {}
    exec(program, here)
    (tmp_path / "jax2onnx.py").touch()
    imported = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import jax2onnx{program}print(end=text)"
    assert subprocess.check_output([sys.executable, "-c", imported], text=True) == here["text"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    "function",
    [
        jaxnorm.lrn,
        partial(jaxnorm.lrn, depth_radius=2, axis=1),
        lambda x: jaxnorm.batch_norm(x, x[0, 0], 2, scale=x[0, 1]),
        jaxnorm.batch_moments,
        jaxnorm.batch_norm_train,
        partial(jaxnorm.batch_norm_train, mask=np.ones((16, 16, 1), bool)),
        partial(jaxnorm.batch_renorm, running=(0, 1)),
        partial(jaxnorm.batch_norm_step, running=(np.zeros(16), np.ones(16)), training=True),
        partial(jaxnorm.layer_norm, scale=np.ones(16)),
        partial(jaxnorm.rms_norm, mask=np.ones((16, 16, 1), bool)),
        partial(jaxnorm.group_norm, num_groups=2),
        partial(jaxnorm.instance_norm, offset=np.ones(16)),
        lambda x: jaxnorm.group_norm(x.reshape(-1, 16), 2),
    ],
)
def test_only_x_is_kept_for_the_backward_pass(function, dtype):
    x = jax.ShapeDtypeStruct((16, 16, 16), dtype)
    assert large_residuals(function, x) == [x.dtype]


@pytest.mark.parametrize("position", [0, 2, *thorough(1, 3, 4)])
def test_two_derivatives_in_one_argument_alone(position):
    arguments, dy = (
        [normal((5, 20, 3)), *(jnp.exp(normal((1, 1, 3), seed)) for seed in range(4))],
        normal((5, 20, 3), 9),
    )

    def ours(x, mean, variance, scale, offset, epsilon):
        return jaxnorm.batch_norm(x, mean, variance, scale=scale, offset=offset, epsilon=epsilon)

    def derivatives(function):
        def first(*arguments):
            gradients = jax.grad(lambda a: (function(*a, 1e-3) * dy).sum())(arguments)
            return sum((gradient**2).sum() for gradient in gradients)

        alone = jax.grad(lambda *a: (function(*a, 1e-3) * dy).sum(), position)(*arguments)
        return alone, jax.grad(first, position)(*arguments)

    assert_close(*(jax.jit(partial(derivatives, function))() for function in (ours, batch_norm_plain)))


def test_an_argument_that_is_not_differentiated_adds_no_nan():
    _, tangent = jax.jvp(lambda offset: jaxnorm.batch_norm([np.inf] + [1] * 30, 0, 1, offset=offset), (0.0,), (1.0,))
    np.testing.assert_array_equal(tangent, np.ones(31))


def test_new_scalars_do_not_recompile(caplog):
    x, running = normal((6, 7)), jaxnorm.init_running(7)
    jaxnorm.lrn(x)
    jaxnorm.batch_norm_step(x, running, training=True)
    with jax.log_compiles():
        jaxnorm.lrn(x, bias=2, alpha=np.float32(0.3))
        jaxnorm.batch_norm_step(x, running, training=True, epsilon=1e-5, decay=np.float64(0.9))
        assert not caplog.records
        jaxnorm.lrn(x, beta=0.123)
        assert caplog.records


def test_importing_and_tracing_start_no_backend_change_no_setting_and_load_no_extra():
    program = """
import sys, jax
before = dict(jax.config.values)
import jaxnorm
assert before == dict(jax.config.values)
assert not {"flax", "equinox"} & set(sys.modules)
for function in jaxnorm.lrn, jaxnorm.layer_norm, jaxnorm.instance_norm, lambda x: jaxnorm.batch_norm_train(x)[0]:
    jax.eval_shape(jax.grad(lambda x: function(x).sum()), jax.ShapeDtypeStruct((64, 64, 4), "float32"))
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
print(len(jax.devices("cpu")))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "3"
