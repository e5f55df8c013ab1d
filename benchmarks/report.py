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
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{hardware}, with Python {platform.python_version()}, {versions}"


def chart(groups, path):
    """One bar for each case: jaxnorm's lead over the fastest peer."""
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, len(groups), figsize=(6.5 * len(groups), 9), squeeze=False, layout="constrained")
    for axis, (title, results) in zip(axes[0], groups.items(), strict=True):
        leads = [result.lead() for result in results]
        bars = axis.barh([str(r.case) for r in results], leads, color=["C0" if lead >= 1 else "C3" for lead in leads])
        axis.bar_label(bars, fmt="%.1f", padding=2, fontsize=8)
        axis.axvline(1, color="black", linewidth=0.8)
        axis.set(title=title, xlabel="Times as fast as the fastest peer", ymargin=0.01)
        axis.tick_params(axis="y", labelsize=8)
        axis.invert_yaxis()
    figure.savefig(path, dpi=90)
