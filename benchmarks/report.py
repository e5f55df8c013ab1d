"""Tables, the chart, and the description of the machine."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path

import jax


def table(header, rows):
    def cell(value):
        return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)

    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(cell, line))} |" for line in lines)


def machine(packages):
    device = jax.devices()[0]
    hardware = device.device_kind
    if device.platform == "cpu":
        info = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        hardware = f"{os.cpu_count()} cores of {named[1] if named else platform.processor()}"
        flags = info.read_text().split() if info.exists() else []
        widths = {
            "avx512f": "512-bit vectors (AVX-512)",
            "avx2": "256-bit vectors (AVX2)",
            "asimd": "128-bit vectors (NEON)",
        }
        hardware += next((f" with {width}" for flag, width in widths.items() if flag in flags), "")
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{hardware}, Python {platform.python_version()}, {versions}"


def chart(groups, path):
    """One dot for each case: jaxnorm's lead over the peer that runs on JAX, and over the fastest of all."""
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(9, 4), layout="constrained")
    for shift, label, peers in [
        (-0.15, "Flax, or plain JAX for LRN", ("plain JAX", "Flax")),
        (0.15, "the fastest peer", ()),
    ]:
        dots = [(result.lead(*peers), row + shift) for row, results in enumerate(groups.values()) for result in results]
        axis.scatter(*zip(*dots, strict=True), s=18, alpha=0.6, label=f"against {label}")
    axis.axvline(1, color="black", linewidth=0.8)
    axis.set(xscale="log", xlabel="Times as fast, forward and backward. Each dot is one case.")
    axis.set_xticks([0.5, 1, 2, 4, 8, 16], labels=["0.5", "1", "2", "4", "8", "16"])
    axis.set_yticks(range(len(groups)), labels=[group.split(",")[0] for group in groups])
    axis.minorticks_off()
    axis.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
