"""Export each NNX layer and its original with jax2onnx, and time both in onnxruntime. `make bench-export` runs this."""

import argparse
import logging
import warnings
from pathlib import Path

import jax
import numpy as np
import onnxruntime
from flax import nnx as flax_nnx
from jax2onnx import to_onnx

from benchmarks.report import machine, table
from benchmarks.timing import race
from jaxnorm.layers import nnx

SHIFT = 0.25
TOKENS, IMAGES = (8, 197, 768), (4, 56, 56, 128)
LAYERS = {
    "LayerNorm": (TOKENS, {}),
    "RMSNorm": (TOKENS, {}),
    "GroupNorm": (IMAGES, {"num_groups": 32}),
    "InstanceNorm": (IMAGES, {}),
    "BatchNorm": (IMAGES, {"use_running_average": True}),
}
HEADER = ["Layer", "Input", "`normalization_mode`", "Nodes", "Flax's", "ms", "Against Flax's time", "Error", "Flax's"]
LEGEND = """onnxruntime runs on one thread. The error is the largest in `y`, against float64, for input with
mean 5000 and deviation 1."""


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]


def exact(name, x):
    x = x.astype(np.float64)
    if name == "BatchNorm":
        return x / np.sqrt(1 + 1e-5)
    values = x.reshape(len(x), -1, 32, x.shape[-1] // 32) if name == "GroupNorm" else x
    axes = {"GroupNorm": (1, 3), "InstanceNorm": (1, 2)}.get(name, -1)
    centred = values if name == "RMSNorm" else values - values.mean(axes, keepdims=True)
    return (centred / np.sqrt((centred**2).mean(axes, keepdims=True) + 1e-6)).reshape(x.shape)


def measure(name, mode):
    shape, options = LAYERS[name]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    layers = [getattr(module, name)(shape[-1], rngs=flax_nnx.Rngs(0), **options) for module in (nnx, flax_nnx)]
    for layer in layers:  # A scale of 1 and a bias of 0 would need no node.
        flax_nnx.update(layer, jax.tree.map(lambda value: value + SHIFT, flax_nnx.state(layer, flax_nnx.Param)))
    models = [
        to_onnx(lambda x, layer=layer: layer(x), [("batch", *shape[1:])], normalization_mode=mode) for layer in layers
    ]
    runs = [session_of(model) for model in models]
    ours, theirs = race({index: lambda run=run: run(x) for index, run in enumerate(runs)}).values()
    expected = exact(name, x + 5000) * (1 + SHIFT) + SHIFT * (name != "RMSNorm")
    errors = [f"{np.abs(run(x + 5000) - expected).max():.0e}" for run in runs]
    nodes = [len(model.graph.node) for model in models]
    return [f"`{name}`", "x".join(map(str, shape)), f"`{mode}`", *nodes, ours * 1e3, ours / theirs, *errors]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, help="also write the page to this file")
    output = parser.parse_args().output
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    rows = [measure(name, mode) for mode in ("auto", "prefer_native") for name in LAYERS]
    origin = f"`make bench-export` wrote this page, on {machine(['jax', 'flax', 'jax2onnx', 'onnxruntime'])}."
    text = "\n\n".join(["# Exported layers", origin, LEGEND, table(HEADER, rows)]) + "\n"
    print(text)
    if output:
        output.write_text(text)


if __name__ == "__main__":
    main()
