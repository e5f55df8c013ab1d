"""PyTorch under `torch.compile`. Compiling takes most of the benchmark's time."""

from functools import partial

import torch

from benchmarks import in_torch


def contestants(case, backward):
    torch.compiler.reset()
    return in_torch.contestants(case, backward, "torch.compile", partial(torch.compile, dynamic=False))
