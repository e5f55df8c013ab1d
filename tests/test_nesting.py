"""Drawn norms, shapes, meshes and nestings of transformations. What works for the plain formula works for ours."""

import dataclasses
import random
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxnorm
from tests.reference import assert_close, make_mesh, normal, thorough

# x has the axes (..., examples, positions, channels). These are the ones that the statistics run over.
POOLED = {"batch": (-3, -2), "layer": (-1,), "rms": (-1,), "group": (-2,), "instance": (-2,), "given": (), "lrn": ()}
MESHES = {
    "automatic": (AxisType.Auto, AxisType.Auto),
    "explicit": (AxisType.Explicit, AxisType.Explicit),
    "mixed": (AxisType.Explicit, AxisType.Auto),
    "mixed the other way": (AxisType.Auto, AxisType.Explicit),
}


def ours(norm, names, x, scale, mask):
    if norm == "lrn":
        return jaxnorm.lrn(x, depth_radius=1) * scale
    if norm == "given":
        return jaxnorm.batch_norm(x, scale, 2, scale=scale, epsilon=0.1, mask=mask)
    functions = {"batch": jaxnorm.batch_norm_train, "group": partial(jaxnorm.group_norm, num_groups=2)}
    function = functions.get(norm) or getattr(jaxnorm, f"{norm}_norm")
    return jax.tree.leaves(function(x, scale=scale, epsilon=0.1, mask=mask, axis_name=names or None))[0]


def plain(norm, names, x, scale, mask):
    if norm == "lrn":
        squares = jnp.pad(x * x, [(0, 0), (0, 0), (1, 1)])
        return x / jnp.sqrt(1 + squares[..., :-2] + squares[..., 1:-1] + squares[..., 2:]) * scale
    if norm == "given":
        return jnp.where(mask, (x - scale) / 2.1**0.5 * scale, 0)

    def total(values):
        values = jnp.where(mask, values, 0).sum(POOLED[norm], keepdims=True)
        if norm == "group":
            first = (np.arange(x.shape[-1]) < x.shape[-1] // 2)[None, None]
            values = jnp.where(first, *(jnp.where(h, values, 0).sum(-1, keepdims=True) for h in (first, ~first)))
        return lax.psum(values, names) if names else values

    count = jnp.maximum(total(0 * x + 1), 1)
    centred = x if norm == "rms" else x - total(x) / count
    return jnp.where(mask, centred * lax.rsqrt(total(centred**2) / count + 0.1) * scale, 0)


@dataclasses.dataclass
class Problem:
    norm: str
    shape: tuple
    mesh: str
    sharded: int  # The axis of x that lies on the mesh's axis "b". Its first axis lies on "a".
    steps: list  # The transformations, from the inside out.
    shares: tuple  # Whether the members of a vmap share the scale, and the mask.
    check_vma: bool

    @classmethod
    def drawn(cls, seed):
        pick = random.Random(seed)
        norm = pick.choice(list(POOLED))
        steps = pick.sample(["vmap", "named vmap", "spmd vmap", "shard_map", "shard_map", "grad", "jvp"], 3)
        steps = list(dict.fromkeys(steps))[: pick.randint(1, 3)]
        sharded = pick.choice([-2] if norm in ("group", "lrn") else [-2, -1])
        shape = (pick.choice([4, 8]), pick.choice([4, 6, 64]), pick.choice([4, 12]))
        shares = pick.random() < 0.7, pick.random() < 0.5
        return cls(norm, shape, pick.choice(list(MESHES)), sharded, steps, shares, pick.random() < 0.7)

    def arrays(self):
        members = (4,) * sum("vmap" in step for step in self.steps)
        x, dy = (normal(members + self.shape, seed, mean=1) for seed in (0, 1))
        scale = normal((*members * (not self.shares[0]), 1, 1, self.shape[-1]), 2)
        mask = normal((*members * (not self.shares[1]), *self.shape[:-1], 1), 3) > -1
        return [np.asarray(array) for array in (x, scale, mask, dy)]

    def spec(self, array):
        return P(*("b" if a == self.sharded and array.shape[a] > 1 else None for a in range(-array.ndim, 0)))

    def nested(self, formula, mesh):
        """`y` and its gradients. With no mesh, the same on one device."""
        names = ("member",) * ("named vmap" in self.steps)
        names += ("b",) * bool(mesh and "shard_map" in self.steps and self.sharded in POOLED[self.norm])
        function = partial(formula, self.norm, names)
        for step in self.steps:
            function = self.transformed(function, step, mesh)

        def with_gradients(x, scale, mask, dy):
            y = function(x, scale, mask)
            return y, jax.grad(lambda *arrays: (function(*arrays, mask) * dy).sum(), (0, 1))(x, scale)

        return jax.jit(with_gradients)

    def transformed(self, f, step, mesh):
        def in_shards(*arrays):
            specs = tuple(map(self.spec, arrays))
            options = {"axis_names": {"b"}} if self.mesh.startswith("mixed") else {}
            return jax.shard_map(f, in_specs=specs, out_specs=specs[0], check_vma=self.check_vma, **options)(*arrays)

        mapped = partial(jax.vmap, f, (0, *(None if is_shared else 0 for is_shared in self.shares)))
        return {
            "vmap": mapped(),
            "named vmap": mapped(axis_name="member"),
            "spmd vmap": mapped(spmd_axis_name="a" if mesh and self.steps[-1] == step else None),
            "shard_map": in_shards if mesh else f,
            "grad": lambda x, *rest: jax.grad(lambda x: jnp.sin(f(x, *rest)).sum())(x),
            "jvp": lambda x, *rest: jax.jvp(lambda x: f(x, *rest), (x,), (jnp.cos(x),))[1],
        }[step]

    def on_a_mesh(self, formula):
        mesh = make_mesh((4, 2), ("a", "b"), MESHES[self.mesh])
        x, scale, mask, dy = self.arrays()

        def placed(array, is_split):
            return jax.device_put(array, NamedSharding(mesh, P("a" if is_split else None, *self.spec(array)[1:])))

        is_mapped = x.ndim > 3
        splits = True, is_mapped and not self.shares[0], not (is_mapped and self.shares[1]), True
        with jax.set_mesh(mesh):
            return self.nested(formula, mesh)(*map(placed, (x, scale, mask, dy), splits))


@pytest.mark.parametrize("seed", [*range(6), *thorough(*range(6, 40))])
def test_a_nesting_on_a_mesh_equals_one_device(seed):
    problem = Problem.drawn(seed)
    expected = problem.nested(plain, None)(*problem.arrays())
    try:
        results = problem.on_a_mesh(ours)
    except Exception:
        with pytest.raises(Exception):  # noqa: B017, PT011  # Whichever error JAX has for a nesting that it refuses.
            problem.on_a_mesh(plain)
        results = problem.nested(ours, None)(*problem.arrays())
    assert_close(results, expected, 1e-4)
