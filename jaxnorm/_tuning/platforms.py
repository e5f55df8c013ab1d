"""Pick a formulation for the platform that the program is lowered for."""

import os
from collections.abc import Callable
from typing import TypeVar

from jax import Array, lax

R = TypeVar("R")

# Lets a CPU run, and so test, the formulations of GPUs and TPUs.
_FORCED = os.environ.get("JAXNORM_FORMULATION")
if _FORCED not in (None, "cpu", "accelerator"):
    raise ValueError(f"JAXNORM_FORMULATION must be 'cpu' or 'accelerator', or be unset, got {_FORCED!r}.")


def by_platform(*arrays: Array, cpu: Callable[..., R], accelerator: Callable[..., R]) -> R:
    if _FORCED:
        return (cpu if _FORCED == "cpu" else accelerator)(*arrays)
    return lax.platform_dependent(*arrays, cpu=cpu, default=accelerator)
