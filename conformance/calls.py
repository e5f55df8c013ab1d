"""The calls that are put to the real frameworks, and the comparison of their answers with `compat`'s."""

import dataclasses
import json
import warnings
from pathlib import Path

import jax
import numpy as np

from jaxnorm import compat

RECORDING = Path(__file__).with_name("recorded.json")
TOLERANCE = 1e-5  # Of an array's largest value.


@dataclasses.dataclass(frozen=True)
class Noise:
    shape: tuple[int, ...]
    positive: bool = False
    has_gradient: bool = True
    size: float = 1


@dataclasses.dataclass(frozen=True)
class Call:
    framework: str
    function: str  # Its name in `compat`.
    arguments: tuple

    def __str__(self):
        shown = ("x".join(map(str, a.shape)) if isinstance(a, Noise) else repr(a) for a in self.arguments)
        return f"{self.framework}: {self.function}({', '.join(shown)})"

    def values(self):
        return [_draw(a, seed) if isinstance(a, Noise) else a for seed, a in enumerate(self.arguments, 1)]

    def dy(self):
        return _draw(Noise(self.arguments[0].shape), 0)

    def moving(self):
        """The positions of the arguments whose gradients are compared."""
        if self.framework == "onnxruntime" or self.function == "tfjs.lrn_grad":
            return []
        return [i for i, a in enumerate(self.arguments) if isinstance(a, Noise) and a.has_gradient]


def _draw(noise, seed):
    # RandomState's stream is frozen, so the recording stays valid in every NumPy.
    values = np.random.RandomState(seed).normal(0.5 * noise.size, 2 * noise.size, noise.shape).astype(np.float32)
    return np.abs(values) + np.float32(0.01) if noise.positive else values


def _calls():
    first, last, channel = Noise((2, 7, 2, 3)), Noise((2, 2, 3, 7)), Noise((7,))
    variance = Noise((7,), positive=True)
    statistics = Noise((7,), has_gradient=False), Noise((7,), positive=True, has_gradient=False)

    for framework in ("tfjs", "tensorflow"):
        for options in [(), (2, 2.0, 0.3, 0.75), (1, 1.5, 0.2, 0.6)]:
            yield Call(framework, "tfjs.local_response_normalization", (last, *options))
        yield Call(framework, "tfjs.batch_norm", (last, channel, variance, channel, channel, 0.1))
    plane = Noise((1, 2, 3, 1))
    yield Call("tensorflow", "tfjs.batch_norm", (last, plane, Noise(plane.shape, True), plane, plane, 0.1))
    yield Call("tensorflow", "tensorflow.batch_normalization", (last, plane, variance, None, Noise(()), 0.1))
    yield Call("tfjs", "tfjs.local_response_normalization", (Noise((2, 3, 7)), 2))
    yield Call("tfjs", "tfjs.lrn_grad", (last, last, last, 2, 2.0, 0.3, 0.75))
    yield Call("tfjs", "tfjs.batch_norm", (last, channel, variance, channel, channel, None))
    for suffix, x in {"": last, "2d": Noise((3, 7)), "3d": Noise((2, 3, 7)), "4d": last}.items():
        yield Call("tfjs", f"tfjs.batch_norm{suffix}", (x, channel, variance, channel, channel))
        yield Call("tfjs", f"tfjs.batch_normalization{suffix}", (x, channel, variance, 0.1, channel, channel))

    for options in [(5,), (4, 0.9, 0.6, 2.0), (3, 0.9, 0.75, 1.5)]:
        yield Call("torch", "torch.local_response_norm", (first, *options))
        yield Call("paddle", "paddle.local_response_norm", (first, *options))
    for x in (Noise((2, 7, 3)), Noise((1, 7, 2, 3, 2))):
        yield Call("torch", "torch.local_response_norm", (x, 2, 0.9))
    yield Call("paddle", "paddle.local_response_norm", (last, 4, 0.9, 0.6, 2.0, "NHWC"))
    yield Call("paddle", "paddle.local_response_norm", (Noise((2, 3, 7)), 2, 0.9, 0.6, 2.0, "NLC"))
    yield Call("paddle", "paddle.local_response_norm", (Noise((2, 7, 3)), 2, 0.9, 0.6, 2.0, "NCL"))

    yield Call("torch", "torch.batch_norm", (first, *statistics))
    yield Call("torch", "torch.batch_norm", (first, *statistics, channel, channel, True))
    yield Call("torch", "torch.batch_norm", (Noise((5, 7)), *statistics, channel, channel, True, 0.3, 0.1))
    yield Call("torch", "torch.batch_norm", (first, None, None, channel, None, True))

    rows, wide, six = Noise((2, 3)), Noise((2, 6, 2, 3)), Noise((6,))
    yield Call("torch", "torch.layer_norm", (last, (7,)))
    yield Call("torch", "torch.layer_norm", (first, (2, 3), rows, rows, 0.1))
    yield Call("torch", "torch.rms_norm", (Noise((3, 7), size=1e-4), (7,)))
    yield Call("torch", "torch.rms_norm", (first, (2, 3), rows, 0.1))
    yield Call("torch", "torch.group_norm", (wide, 3))
    yield Call("torch", "torch.group_norm", (Noise((3, 6)), 2, six, six, 0.1))
    yield Call("torch", "torch.instance_norm", (first,))
    yield Call("torch", "torch.instance_norm", (first, *statistics, channel, channel, True, 0.3, 0.1))
    yield Call("torch", "torch.instance_norm", (first, *statistics, channel, None, False))

    yield Call("onnxruntime", "onnx.layer_normalization", (last, channel, channel))
    yield Call("onnxruntime", "onnx.layer_normalization", (first, rows, rows, 2, 0.1))
    yield Call("onnxruntime", "onnx.rms_normalization", (last, channel))
    yield Call("onnxruntime", "onnx.rms_normalization", (first, rows, -2, 0.1))
    yield Call("onnxruntime", "onnx.group_normalization", (wide, six, six, 3))
    yield Call("onnxruntime", "onnx.instance_normalization", (first, channel, channel, 0.1))

    # onnxruntime refuses even sizes.
    for options in [(5,), (3, 0.9, 0.6, 2.0)]:
        yield Call("onnxruntime", "onnx.lrn", (first, *options))
    for options in [(), (0.1,), (1e-5, 0.9, 1), (0.1, 0.7, 1)]:
        yield Call("onnxruntime", "onnx.batch_normalization", (first, channel, channel, *statistics, *options))


CALLS = list(_calls())


def in_jaxnorm(call):
    module, name = call.function.split(".")
    function, values = getattr(getattr(compat, module), name), call.values()

    def outputs(moving):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "batch_normalization", DeprecationWarning)
            y, *rest = jax.tree.leaves(function(*(moving.get(i, value) for i, value in enumerate(values))))
        return y, rest

    y, pullback, rest = jax.vjp(outputs, {i: values[i] for i in call.moving()}, has_aux=True)
    return {"outputs": [y, *rest], "gradients": list(pullback(call.dy())[0].values())}


def error(call, answer):
    """The largest difference between `compat` and a framework's answer, relative to each array's largest value."""
    ours = in_jaxnorm(call)
    errors = []
    for key in ("outputs", "gradients"):
        for got, wanted in zip(ours[key], map(np.array, answer[key]), strict=True):
            errors.append(np.abs(np.asarray(got) - wanted.reshape(got.shape)).max() / np.abs(wanted).max())
    return np.max(errors)


def recorded():
    return json.loads(RECORDING.read_text())
