"""What lies around the kernels: eager calls, compilation, the layers and `compat`, and growth with size."""

import contextlib
import dataclasses
import importlib
import itertools
import time
from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxnorm
from benchmarks import in_jax
from benchmarks.cases import ALEXNET, EPSILON, RESNET50, BatchNorm, Lrn, Norm
from benchmarks.report import table
from benchmarks.timing import check_agreement, race
from jaxnorm import compat
from jaxnorm.layers import equinox, linen


def eager():
    x, p = jnp.ones((4, 8)), jnp.ones(8)
    image = x[None]
    # Each bare function takes the same arguments and returns as many arrays.
    bare_lrn = jax.jit(lambda x, bias, alpha: x * bias + alpha)
    bare_given = jax.jit(lambda x, mean, variance, epsilon: x * mean + variance + epsilon)
    bare_train = jax.jit(lambda x, epsilon: (x + epsilon, x[0], x[1], x[2]))
    pairs = {
        "lrn": (lambda: jaxnorm.lrn(x), lambda: bare_lrn(x, 1.0, 1.0)),
        "batch_norm": (lambda: jaxnorm.batch_norm(x, p, p), lambda: bare_given(x, p, p, 1e-3)),
        "batch_norm_train": (lambda: jaxnorm.batch_norm_train(x)[0], lambda: bare_train(x, 1e-3)[0]),
        "layer_norm": (lambda: jaxnorm.layer_norm(x, scale=p, offset=p), lambda: bare_given(x, p, p, 1e-5)),
        "compat.torch.local_response_norm": (
            lambda: compat.torch.local_response_norm(image, 3),
            lambda: bare_lrn(image, 1.0, 1.0),
        ),
    }
    double = jax.jit(lambda x: 2 * x)
    rows = []
    for name, pair in pairs.items():
        calls = [*pair, lambda: double(x)]
        ours, bare, least = race(
            {i: lambda call=call: call().block_until_ready() for i, call in enumerate(calls)}
        ).values()
        rows.append([name, ours * 1e6, ours / bare, ours / least])
    header = ["Function", "Microseconds", "Against a bare `jit` with its arguments", "Against `jit(2 * x)`"]
    return "## An eager call on a tiny array\n\n" + table(header, rows)


def compilation():
    case = BatchNorm((8, 64, 14, 14), True)

    def seconds(layer, has_dense):
        def loss(x, parameters):
            for kernel, scale, offset in parameters:
                x = jnp.tanh(layer(x @ kernel if has_dense else x, scale, offset))
            return x.sum()

        jax.clear_caches()
        x, *parameters = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [case.stored_shape, (64, 64), (64,), (64,)])
        start = time.perf_counter()
        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(x, [parameters] * 50)
        traced = time.perf_counter()
        lowered.compile()
        return traced - start, time.perf_counter() - start

    def batch_norm(function):
        return lambda x, scale, offset: function(case, x, scale, offset, offset, scale, None)

    def lrn(function):
        return lambda x, scale, offset: function(x, 2, 1.0, 0.1, 0.75, (3,))

    def norm(kind):
        case = Norm((8, 64, 14, 14), True, kind=kind)
        return [partial(function, case) for function in (in_jax.our_norm, in_jax.flax_norm)]

    pairs = {
        "Batch norm, against Flax": (batch_norm(in_jax.our_batch_norm), batch_norm(in_jax.flax_batch_norm)),
        "Layer norm, against Flax": norm("layer"),
        "RMS norm, against Flax": [lambda x, scale, _, f=f: f(x, scale) for f in norm("RMS")],
        "Group norm, against Flax": norm("group"),
        "LRN, against plain JAX": (lrn(in_jax.our_lrn), lrn(in_jax.plain_lrn)),
    }
    rows = []
    for (name, pair), has_dense in itertools.product(pairs.items(), (True, False)):
        ours, theirs = np.median([[seconds(layer, has_dense) for layer in pair] for _ in range(3)], 0)
        rows.append([name, "dense and tanh" if has_dense else "tanh", *ours, *theirs, ours[1] / theirs[1]])
    header = ["Layer", "In between", "Tracing", "With compiling", "Peer's tracing", "With compiling", "Ratio"]
    return "## The gradient of 50 layers, in seconds\n\n" + table(header, rows)


def _through_nnx(layers, case, x, scale, offset, *_):
    import flax.nnx

    layer = layers.BatchNorm(len(scale), axis=case.axis, rngs=flax.nnx.Rngs(0))
    layer.scale[...], layer.bias[...] = scale, offset
    return layer(x)


def _with_affine(layer, affine):
    return eqx.tree_at(lambda layer: (layer.weight, layer.bias)[: len(affine)], layer, affine)


def _through_equinox(layers, case, x, scale, offset, *_):
    layer, state = eqx.nn.make_with_state(layers.BatchNorm)(len(scale), "batch", mode="batch")
    return jax.vmap(_with_affine(layer, (scale, offset)), (0, None), (0, None), "batch")(x, state)[0]


def _for_each_example(layer, _, x, *affine):
    return jax.vmap(_with_affine(layer, affine))(x)


def _for_each_token(layer, _, x, *affine):
    return jax.vmap(jax.vmap(_with_affine(layer, affine)))(x)


def interfaces():
    def torch_batch_norm(case, x, scale, offset, mean, variance, _):
        return compat.torch.batch_norm(x, mean, variance, scale, offset, True, eps=EPSILON)[0]

    def torch_lrn(x, radius, bias, alpha, beta, _):
        return compat.torch.local_response_norm(x, 2 * radius + 1, alpha * (2 * radius + 1), beta, bias)

    batch_norms = {
        "`batch_norm_train`": in_jax.our_batch_norm,
        "`compat.torch.batch_norm`": torch_batch_norm,
        "`linen.BatchNorm`": partial(in_jax.flax_batch_norm, layer=linen.BatchNorm),
        "`equinox.BatchNorm`": partial(_through_equinox, equinox),
        "Equinox's own `BatchNorm`": partial(_through_equinox, eqx.nn),
        "Flax's own `BatchNorm`": partial(in_jax.flax_batch_norm, layer=nn.BatchNorm),
    }
    with contextlib.suppress(ImportError):  # Flax 0.12.12's NNX does not import on JAX 0.12.
        theirs, ours = map(importlib.import_module, ("flax.nnx", "jaxnorm.layers.nnx"))
        batch_norms |= {"`nnx.BatchNorm`": partial(_through_nnx, ours), "NNX's own": partial(_through_nnx, theirs)}
    lrns = {
        "`lrn`": in_jax.our_lrn,
        "`compat.torch.local_response_norm`": torch_lrn,
        "`linen.LocalResponseNorm`": lambda x, *options: linen.LocalResponseNorm(*options).apply({}, x),
        "`equinox.LocalResponseNorm`": lambda x, *options: jax.vmap(equinox.LocalResponseNorm(*options[:-1]))(x),
    }
    masked = {name: batch_norms[name] for name in ("`batch_norm_train`", "`linen.BatchNorm`", "Flax's own `BatchNorm`")}
    layer_norms = {
        "`layer_norm`": in_jax.our_norm,
        "`compat.torch.layer_norm`": lambda _, x, scale, offset: compat.torch.layer_norm(x, len(scale), scale, offset),
        "`linen.LayerNorm`": partial(in_jax.flax_norm, layers=linen),
        "Flax's own `LayerNorm`": in_jax.flax_norm,
        "`equinox.LayerNorm`": partial(_for_each_token, equinox.LayerNorm(768)),
        "Equinox's own `LayerNorm`": partial(_for_each_token, eqx.nn.LayerNorm(768)),
    }
    group_norms = {
        "`group_norm`": in_jax.our_norm,
        "`compat.torch.group_norm`": lambda _, x, scale, offset: compat.torch.group_norm(x, 32, scale, offset),
        "`linen.GroupNorm`": partial(in_jax.flax_norm, layers=linen),
        "Flax's own `GroupNorm`": in_jax.flax_norm,
        "`equinox.GroupNorm`": partial(_for_each_example, equinox.GroupNorm(32, 320)),
        "Equinox's own `GroupNorm`": partial(_for_each_example, eqx.nn.GroupNorm(32, 320)),
    }
    rms_norms = {
        "`rms_norm`": in_jax.our_norm,
        "`linen.RMSNorm`": partial(in_jax.flax_norm, layers=linen),
        "Flax's own `RMSNorm`": in_jax.flax_norm,
        "`equinox.RMSNorm`": partial(_for_each_token, equinox.RMSNorm(4096, use_bias=False)),
        "Equinox's own `RMSNorm`": partial(_for_each_token, eqx.nn.RMSNorm(4096, use_bias=False)),
    }
    rows = []
    for case, functions in [
        (BatchNorm(RESNET50[2], False), batch_norms),
        (BatchNorm((512, 1024), False), batch_norms),
        (BatchNorm(RESNET50[2], True, kind="masked"), masked),
        (Lrn((16, *ALEXNET[1]), False), lrns),
        (Norm((4, 768, 1024), True), layer_norms),
        (Norm((2, 4096, 512), True, kind="RMS"), rms_norms),
        (Norm((2, 320, 64, 64), False, kind="group"), group_norms),
    ]:
        contestants = {name: in_jax.contestant(case, function, True) for name, function in functions.items()}
        check_agreement(contestants, 1e-3)
        seconds = race({name: contestant.run for name, contestant in contestants.items()})
        rows += [[name, case, value / next(iter(seconds.values()))] for name, value in seconds.items()]
    return "## Each interface, forward and backward\n\n" + table(
        ["Interface", "Case", "Time, against the function's"], rows
    )


def growth():
    rows = []
    for case, function in [
        (Lrn((16, *ALEXNET[0]), True), in_jax.our_lrn),
        (Lrn((16, *ALEXNET[0]), False), in_jax.our_lrn),
        (BatchNorm(RESNET50[3], True), in_jax.our_batch_norm),
        (BatchNorm(RESNET50[3], False), in_jax.our_batch_norm),
    ]:
        larger = dataclasses.replace(case, shape=(10 * case.shape[0], *case.shape[1:]))
        small, large = (in_jax.contestant(c, function, True) for c in (case, larger))
        times = list(
            race(dict(enumerate(c.run for c in (small, large, in_jax.copy(case), in_jax.copy(larger))))).values()
        )
        name = f"{'LRN' if isinstance(case, Lrn) else 'Batch norm'} {case}"
        rows.append([name, times[1] / times[0], times[3] / times[2], large.temporary_bytes / small.temporary_bytes])
    return "## Ten times the batch\n\n" + table(
        ["Case", "Time grows by", "A copy's grows by", "Temporaries grow by"], rows
    )
