"""The contestants that run on JAX: jaxnorm, plain JAX, Flax, and a copy of x."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import jaxnorm
from benchmarks import hlo
from benchmarks.cases import EPSILON, BatchNorm, Lrn, Norm
from benchmarks.timing import Contestant


def plain_lrn(x, radius, bias, alpha, beta, axes):
    wide = x.astype(jnp.float32)
    window = [2 * radius + 1 if axis in axes else 1 for axis in range(x.ndim)]
    squares = lax.reduce_window(wide * wide, 0.0, lax.add, window, [1] * x.ndim, "SAME")
    return (wide * (bias + alpha * squares) ** -beta).astype(x.dtype)


def our_lrn(x, radius, bias, alpha, beta, axes):
    return jaxnorm.lrn(x, depth_radius=radius, bias=bias, alpha=alpha, beta=beta, axis=axes)


def our_batch_norm(case, x, scale, offset, mean, variance, mask):
    options = {"scale": scale, "offset": offset, "epsilon": EPSILON, "axis": case.axis, "mask": mask}
    if case.kind == "inference":
        return jaxnorm.batch_norm(x, mean, variance, **options)
    return jaxnorm.batch_norm_train(x, **options)[0]


def flax_batch_norm(case, x, scale, offset, mean, variance, mask, layer=nn.BatchNorm):
    variables = {"params": {"scale": scale, "bias": offset}, "batch_stats": {"mean": mean, "var": variance}}
    module = layer(case.kind == "inference", axis=case.axis, epsilon=EPSILON, dtype=x.dtype)
    y, _ = module.apply(variables, x, mask=mask, mutable="batch_stats")
    return y if mask is None else jnp.where(mask, y, 0)


def our_norm(case, x, scale, offset=None):
    functions = {"layer": jaxnorm.layer_norm, "RMS": jaxnorm.rms_norm, "instance": jaxnorm.instance_norm}
    function = functions.get(case.kind, partial(jaxnorm.group_norm, num_groups=32))
    return function(x, scale=scale, offset=offset, epsilon=EPSILON, axis=case.axis)


def flax_norm(case, x, scale, offset=None, layers=nn):
    variables, options = {"params": {"scale": scale, "bias": offset}}, {"epsilon": EPSILON, "dtype": x.dtype}
    if case.kind == "group":  # It takes only channels last.
        y = layers.GroupNorm(32, **options).apply(variables, jnp.moveaxis(x, case.axis, -1))
        return jnp.moveaxis(y, -1, case.axis)
    layer = {"layer": layers.LayerNorm, "RMS": layers.RMSNorm, "instance": layers.InstanceNorm}[case.kind]
    return layer(feature_axes=case.axis, **options).apply(variables, x)


FUNCTIONS = {
    Lrn: {"jaxnorm": our_lrn, "plain JAX": plain_lrn},
    BatchNorm: {"jaxnorm": our_batch_norm, "Flax": flax_batch_norm},
    Norm: {"jaxnorm": our_norm, "Flax": flax_norm},
}


def layer_of(case, function, fixed, x, *rest):
    """The case's whole layer, around a `function` with the signature of those above."""
    if isinstance(case, Lrn):
        return function(x, case.radius, case.bias, case.alpha, case.beta, case.window_axes)
    if isinstance(case, Norm):
        y = function(case, x, *rest)
        return jax.nn.silu(y) if case.silu else y
    y = function(case, x, *rest[:2], *fixed)
    y = y + rest[2] if case.kind == "residual" else y
    return jax.nn.relu(y) if case.kind in ("relu", "residual") else y


def compiled(function, *arguments):
    program = jax.jit(function).lower(*arguments).compile()
    return Contestant(
        lambda: jax.block_until_ready(program(*arguments)),
        temporary_bytes=program.memory_analysis().temp_size_in_bytes,
        kernels=hlo.kernels(program.as_text()),
    )


def both_ways(layer, *, apart=False):
    """`y` and every gradient. If `apart`, XLA may not merge the two passes, as it cannot in a model."""

    def function(dy, fixed, *inputs):
        y, pullback = jax.vjp(partial(layer, fixed), *inputs)
        y, dy = lax.optimization_barrier((y, dy)) if apart else (y, dy)
        return [y, *pullback(dy)]

    return function


def contestant(case, function, backward, apart=False):
    inputs = [jnp.asarray(a, case.dtype if a.ndim > 1 else None) for a in case.inputs()]
    fixed = jax.device_put(
        (*case.statistics(), case.mask() if case.kind == "masked" else None) if isinstance(case, BatchNorm) else ()
    )
    layer = partial(layer_of, case, function)
    if backward:
        return compiled(both_ways(layer, apart=apart), jnp.asarray(case.noise(1), case.dtype), fixed, *inputs)
    return compiled(lambda *arguments: [layer(*arguments)], fixed, *inputs)


def contestants(case, backward, apart):
    return {name: contestant(case, function, backward, apart) for name, function in FUNCTIONS[type(case)].items()}


def copy(case):
    """One read and one write of x. On flat integers, XLA neither skips it nor converts anything."""
    bits = jnp.asarray(case.noise(0), case.dtype).ravel().view(f"uint{8 * jnp.dtype(case.dtype).itemsize}")
    return compiled(lambda bits: [~bits], bits)
