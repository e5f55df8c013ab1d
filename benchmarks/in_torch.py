"""Eager PyTorch. Channels-last cases use its channels-last memory format."""

import jax
import torch
import torch.nn.functional as F

from benchmarks.cases import EPSILON, Lrn, Norm
from benchmarks.timing import Contestant

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def layer_of(case):
    def lrn(x):
        size = 2 * case.radius + 1
        if not case.within_channel:
            wide = x.float() if DEVICE == "cpu" else x  # It has no bfloat16 kernel on CPU.
            return F.local_response_norm(wide, size, case.alpha * size, case.beta, case.bias).to(x.dtype)
        squares = F.avg_pool2d(x * x, size, 1, case.radius, divisor_override=1)
        return x * (case.bias + case.alpha * squares) ** -case.beta

    def norm(x, scale, offset=None):
        # These kernels want their parameters in the dtype of x.
        scale, offset = (None if p is None else p.to(x.dtype) for p in (scale, offset))
        if case.kind == "group":
            y = F.group_norm(x, 32, scale, offset, EPSILON)
        elif case.kind == "instance":
            y = F.instance_norm(x, weight=scale, bias=offset, eps=EPSILON)
        elif case.kind == "layer":
            y = F.layer_norm(x.movedim(1, -1), scale.shape, scale, offset, EPSILON).movedim(-1, 1)
        else:
            y = F.rms_norm(x.movedim(1, -1), scale.shape, scale, EPSILON).movedim(-1, 1)
        return F.silu(y) if case.silu else y

    if isinstance(case, Lrn | Norm):
        return lrn if isinstance(case, Lrn) else norm
    training = case.kind != "inference"
    statistics = [None if training else torch.tensor(array, device=DEVICE) for array in case.statistics()]

    def batch_norm(x, scale, offset, residual=None):
        y = F.batch_norm(x, *statistics, scale, offset, training, eps=EPSILON)
        y = y if residual is None else y + residual
        return F.relu(y) if case.kind in ("relu", "residual") else y

    return batch_norm


def contestants(case, backward, name="PyTorch", wrap=lambda layer: layer):
    if getattr(case, "kind", None) == "masked":
        return {}

    def tensor(array):
        value = torch.tensor(array, device=DEVICE)
        return value.to(getattr(torch, case.dtype)).movedim(case.axis, 1) if array.ndim > 1 else value

    def to_numpy(value):
        return (value.movedim(1, case.axis) if value.ndim > 1 else value).detach().float().cpu().numpy()

    inputs, dy = [tensor(array).requires_grad_(backward) for array in case.inputs()], tensor(case.noise(1))

    def contestant(layer):
        def run():
            y = layer(*inputs)
            results = [y, *torch.autograd.grad(y, inputs, dy)] if backward else [y]
            if DEVICE == "cuda":
                torch.cuda.synchronize()
            return results

        return Contestant(run, to_numpy)

    return {name: contestant(wrap(layer_of(case)))}
