"""Put a call to the real framework. Each returns the outputs, and the gradients for `call.moving()`."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np

from conformance.calls import CALLS


def answers_of(framework):
    def digits(array):
        return [float(f"{value:.8g}") for value in np.asarray(array).ravel()]

    ask = {f.__name__: f for f in (tfjs, tensorflow, torch, paddle, onnxruntime)}[framework]
    return {
        str(call): {key: list(map(digits, arrays)) for key, arrays in ask(call).items()}
        for call in CALLS
        if call.framework == framework
    }


def _converted(call, convert):
    return [convert(v, i in call.moving()) if isinstance(v, np.ndarray) else v for i, v in enumerate(call.values())]


def tfjs(call):
    name = re.sub(r"_(\w)", lambda match: match[1].upper(), call.function.removeprefix("tfjs."))
    values = call.values()
    if name == "lrnGrad":
        x, _, _, *options = values
        forward = {"name": "localResponseNormalization", "args": [x, *options]}
        name, values[1] = "LRNGrad", _node(forward)["outputs"][0]
    return _node({"name": name, "args": values, "dy": call.dy(), "differentiate": bool(call.moving())})


def _node(request):
    script = Path(__file__).with_name("tfjs.js")
    text = json.dumps(request, default=np.ndarray.tolist)
    return json.loads(subprocess.check_output(["node", script], input=text, text=True).splitlines()[-1])


def tensorflow(call):
    import tensorflow as tf

    function = tf.nn.batch_normalization if "batch" in call.function else tf.nn.local_response_normalization
    values = _converted(call, lambda array, _: tf.Variable(array))
    with tf.GradientTape() as tape:
        y = function(*values)
    return {"outputs": [y], "gradients": tape.gradient(y, [values[i] for i in call.moving()], tf.constant(call.dy()))}


def torch(call):
    import torch

    values = _converted(call, lambda array, moving: torch.tensor(array, requires_grad=moving))
    y = getattr(torch.nn.functional, call.function.removeprefix("torch."))(*values)
    has_running = call.function in ("torch.batch_norm", "torch.instance_norm")  # They are updated in place.
    running = [value for value in values[1:3] if has_running and isinstance(value, torch.Tensor)]
    gradients = torch.autograd.grad(y, [values[i] for i in call.moving()], torch.tensor(call.dy()))
    return {"outputs": [y.detach(), *running], "gradients": gradients}


def paddle(call):
    import paddle

    values = _converted(call, lambda array, moving: paddle.to_tensor(array, stop_gradient=not moving))
    y = paddle.nn.functional.local_response_norm(*values)
    return {"outputs": [y], "gradients": paddle.grad([y], values[:1], [paddle.to_tensor(call.dy())])}


def onnxruntime(call):
    from conformance.onnx_operator import operator

    name, attribute_names = {
        "onnx.lrn": ("LRN", ["size", "alpha", "beta", "bias"]),
        "onnx.batch_normalization": ("BatchNormalization", ["epsilon", "momentum", "training_mode"]),
        "onnx.layer_normalization": ("LayerNormalization", ["axis", "epsilon"]),
        "onnx.rms_normalization": ("RMSNormalization", ["axis", "epsilon"]),
        "onnx.group_normalization": ("GroupNormalization", ["num_groups", "epsilon"]),
        "onnx.instance_normalization": ("InstanceNormalization", ["epsilon"]),
    }[call.function]
    arrays = [value for value in call.values() if isinstance(value, np.ndarray)]
    attributes = dict(zip(attribute_names, call.arguments[len(arrays) :], strict=False))
    run = operator(name, arrays, 3 if attributes.get("training_mode") else 1, **attributes)
    return {"outputs": run(), "gradients": []}
