"""The small end, where reinforcement learning and tabular models live."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp

from benchmarks import in_jax
from benchmarks.cases import BatchNorm, Lrn, Norm
from benchmarks.report import table
from benchmarks.timing import check_agreement, race

SHAPE, STEPS, MEMBERS = (256, 512), 20, 8
CASES = {
    "LRN": Lrn(SHAPE, True),
    "Training batch norm": BatchNorm(SHAPE, True),
    "Layer norm": Norm(SHAPE, True),
    "RMS norm": Norm(SHAPE, True, kind="RMS"),
    "Group norm": Norm(SHAPE, True, kind="group"),
}


def scanned(case, function, backward, is_ensemble):
    fixed = (*case.statistics(), None) if isinstance(case, BatchNorm) else ()
    layer = partial(in_jax.layer_of, case, function, fixed)

    def loop(x, dy, *parameters):
        # Each step normalizes the last one's y, so that XLA can neither skip nor hoist any.
        def step(results, _):
            if not backward:
                return [layer(results[0], *parameters)], None
            y, pullback = jax.vjp(layer, results[0], *parameters)
            return [y, *map(jnp.add, results[1:], pullback(dy))], None

        sums = map(jnp.zeros_like, (x, *parameters)) if backward else ()
        return jax.lax.scan(step, [x, *sums], length=STEPS)[0]

    x, *parameters = case.inputs()
    arrays = [jnp.stack([a] * MEMBERS) if is_ensemble else jnp.asarray(a) for a in (x, case.noise(1), *parameters)]
    return in_jax.compiled(jax.vmap(loop) if is_ensemble else loop, *arrays)


def run():
    rows = []
    for (name, case), is_ensemble in itertools.product(CASES.items(), (False, True)):
        rows.append([name, MEMBERS if is_ensemble else 1])
        for backward in (True, False):
            functions = in_jax.FUNCTIONS[type(case)].items()
            contestants = {peer: scanned(case, function, backward, is_ensemble) for peer, function in functions}
            check_agreement(contestants, 5e-3)
            ours, theirs = race({peer: contestant.run for peer, contestant in contestants.items()}).values()
            rows[-1] += [round(ours / STEPS * 1e6), theirs / ours]
    header = [
        "Layer",
        "Models under `vmap`",
        "Forward and backward, µs a step",
        "Flax, or plain JAX",
        "Forward, µs",
        "The same",
    ]
    return "## A 256x512 batch inside a scan\n\n" + table(header, rows)
