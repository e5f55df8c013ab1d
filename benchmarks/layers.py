"""Time single layers against the peers, and sum the results up."""

import dataclasses
import importlib
import sys
from statistics import geometric_mean

import jax
import numpy as np

from benchmarks import in_jax
from benchmarks.cases import Case, Lrn, Norm
from benchmarks.report import table
from benchmarks.timing import check_agreement, race

PEERS = ["plain JAX", "Flax", "PyTorch", "torch.compile", "TensorFlow", "onnxruntime"]
ON_JAX = ("plain JAX", "Flax")


@dataclasses.dataclass
class Result:
    case: Case
    backward: bool
    seconds: dict[str, float]
    temporaries: float  # jaxnorm's, in float32 arrays the size of x.
    kernels: int
    passes: float  # The bytes that its kernels read and write, in arrays like x.

    def lead(self, *peers):
        """How many times as fast jaxnorm is as the fastest of these peers, or of all. None if none ran."""
        times = [self.seconds[peer] for peer in peers or PEERS if peer in self.seconds]
        return min(times) / self.seconds["jaxnorm"] if times else None

    @property
    def copies(self):
        return self.seconds["jaxnorm"] / self.seconds["copy"]

    @property
    def group(self):
        if isinstance(self.case, Lrn):
            name = "LRN"
        elif isinstance(self.case, Norm):
            name = f"{self.case.kind[0].upper()}{self.case.kind[1:]} norm"
        else:
            name = "Inference batch norm" if self.case.kind == "inference" else "Training batch norm"
        return f"{name}, {'forward and backward' if self.backward else 'forward'}"


def measure(case, backward, frameworks, apart=False):
    contestants = in_jax.contestants(case, backward, apart)
    for framework in frameworks:
        contestants |= importlib.import_module(f"benchmarks.in_{framework}").contestants(case, backward)
    # A value that rounds to the other side of a ReLU changes its whole gradient, hence the margins.
    check_agreement(contestants, 5e-3 if case.dtype == "float32" else 1e-1)
    ours = contestants["jaxnorm"]
    seconds = race({name: c.run for name, c in (contestants | {"copy": in_jax.copy(case)}).items()})
    jax.clear_caches()
    values = np.prod(case.shape)
    passes = sum(kernel.bytes for kernel in ours.kernels) / (values * np.dtype(case.dtype).itemsize)
    result = Result(case, backward, seconds, ours.temporary_bytes / (4 * values), len(ours.kernels), passes)
    print(f"{result.group}: {case}: {result.lead():.1f} times the fastest peer", file=sys.stderr)
    return result


def run(cases, frameworks):
    return [
        measure(case, backward, frameworks)
        for case in cases
        for backward in (True, False)
        if not (backward and getattr(case, "kind", None) == "inference")
    ]


def by_group(results):
    return {group: [r for r in results if r.group == group] for group in dict.fromkeys(r.group for r in results)}


def case_tables(results):
    for group, members in by_group(results).items():
        peers = [peer for peer in PEERS if any(peer in r.seconds for r in members)]
        rows = [
            [
                r.case,
                f"{r.seconds['jaxnorm'] * 1e3:.{2 if r.seconds['jaxnorm'] > 1e-4 else 3}f}",
                r.copies,
                *map(r.lead, peers),
                r.passes,
                r.temporaries,
                r.kernels,
            ]
            for r in members
        ]
        yield f"## {group}\n\n" + table(["Case", "ms", "Copies", *peers, "Passes", "Temporaries", "Kernels"], rows)


COLUMNS = {
    "Flax, or plain JAX": ON_JAX,
    "Eager PyTorch": ("PyTorch",),
    "`torch.compile`": ("torch.compile",),
    "The fastest peer": (),
}


def summary(results):
    rows = []
    for group, members in by_group(results).items():
        # Decoding a token measures the call, not the kernel.
        rows.append([group, *_leads([r for r in members if not getattr(r.case, "is_decoding", False)])])
    header = ["Times as fast: geometric mean (least)", *COLUMNS]
    return "## Summary\n\n" + table(header, sorted(rows, key=lambda row: "backward" not in row[0]))


def gpu_summary(large):
    rows = []
    for group, members in by_group(large).items():
        # The fewest that the mathematics allows, where a row fits on the chip.
        passes = 5 if group.startswith(("LRN", "Layer", "RMS")) else 8
        rows.append([group, passes, _spread([passes / 2 / r.copies for r in members]), *_leads(members)])
    header = ["Large inputs: geometric mean (least)", "Passes", "Share of a copy's bandwidth", *COLUMNS]
    return "## Summary\n\n" + table(header, rows)


def _leads(results):
    return [_spread([result.lead(*peers) for result in results]) for peers in COLUMNS.values()]


def _spread(values):
    values = [value for value in values if value is not None]
    return f"{geometric_mean(values):.2f} ({min(values):.2f})" if values else None
