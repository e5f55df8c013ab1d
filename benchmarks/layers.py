"""Time single layers against the peers, and hold the results against the targets."""

import dataclasses
import importlib
import sys
from statistics import geometric_mean

import jax
import numpy as np

from benchmarks import in_jax
from benchmarks.cases import Case, Lrn
from benchmarks.report import table
from benchmarks.timing import check_agreement, race

PEERS = ["plain JAX", "Flax", "PyTorch", "torch.compile", "TensorFlow", "onnxruntime"]


@dataclasses.dataclass
class Result:
    case: Case
    backward: bool
    seconds: dict[str, float]
    temporaries: float  # jaxnorm's, in float32 arrays the size of x.
    kernels: int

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
        else:
            name = "Inference batch norm" if self.case.kind == "inference" else "Training batch norm"
        return f"{name}, {'forward and backward' if self.backward else 'forward'}"


def measure(case, backward, frameworks):
    contestants = in_jax.contestants(case, backward)
    for framework in frameworks:
        contestants |= importlib.import_module(f"benchmarks.in_{framework}").contestants(case, backward)
    # A value that rounds to the other side of a ReLU changes its whole gradient, hence the margins.
    check_agreement(contestants, 5e-3 if case.dtype == "float32" else 1e-1)
    ours = contestants["jaxnorm"]
    seconds = race({name: c.run for name, c in (contestants | {"copy": in_jax.copy(case)}).items()})
    jax.clear_caches()
    result = Result(case, backward, seconds, ours.temporary_bytes / (4 * np.prod(case.shape)), ours.kernels)
    print(f"{result.group}: {case}: {result.lead():.1f} times the fastest peer", file=sys.stderr)
    return result


def run(cases, frameworks, directions=(True, False)):
    return [
        measure(case, backward, frameworks)
        for case in cases
        for backward in directions
        if not (backward and getattr(case, "kind", None) == "inference")
    ]


def by_group(results):
    return {group: [r for r in results if r.group == group] for group in dict.fromkeys(r.group for r in results)}


def case_tables(results):
    for group, members in by_group(results).items():
        peers = [peer for peer in PEERS if any(peer in r.seconds for r in members)]
        rows = [
            [r.case, f"{r.seconds['jaxnorm'] * 1e3:.2f}", r.copies, *map(r.lead, peers), r.temporaries, r.kernels]
            for r in members
        ]
        yield f"## {group}\n\n" + table(["Case", "ms", "Copies", *peers, "Temporaries", "Kernels"], rows)


def summary(results):
    groups = by_group(results)
    lrn, lrn_forward = (groups.get(f"LRN, {way}", []) for way in ("forward and backward", "forward"))
    training = groups.get("Training batch norm, forward and backward", [])
    alone = [r for r in training if r.case.kind == "alone"]
    torch = ("PyTorch", "torch.compile")
    rows = [
        ("LRN, forward and backward: times the fastest peer", [r.lead() for r in lrn], "5, and no case under 2"),
        ("LRN, forward: times the fastest peer", [r.lead() for r in lrn_forward], "3"),
        ("Training batch norm, both ways: times Flax", [r.lead("Flax") for r in training], "1.6, and no case under 1"),
        ("The same, bfloat16 cases", [r.lead("Flax") for r in training if r.case.dtype == "bfloat16"], "2"),
        ("The same, masked cases", [r.lead("Flax") for r in training if r.case.kind == "masked"], "2"),
        ("The same, all cases: times the faster PyTorch", [r.lead(*torch) for r in training], "1"),
        ("Inference batch norm: copies", [r.copies for r in groups.get("Inference batch norm, forward", [])], "1.2"),
        ("Temporaries of LRN, both ways", [max(r.temporaries, 0.01) for r in lrn], "at most 1"),
        ("Temporaries of batch norm alone, both ways", [max(r.temporaries, 0.01) for r in alone], "under 1"),
    ]
    return _summary_table(rows)


def gpu_summary(results):
    large = [r for r in results if r.backward and np.prod(r.case.shape) > 5e7]
    lrn = [r for r in large if isinstance(r.case, Lrn)]
    alone, residual = ([r for r in large if getattr(r.case, "kind", None) == kind] for kind in ("alone", "residual"))
    rows = [
        ("LRN: share of a copy's bandwidth, at 5 passes", [2.5 / r.copies for r in lrn], "0.8"),
        ("LRN: times plain JAX and eager PyTorch", [r.lead("plain JAX", "PyTorch") for r in lrn], "2"),
        ("LRN: times torch.compile", [r.lead("torch.compile") for r in lrn], "1"),
        ("Batch norm: share of a copy's bandwidth, at 8 passes", [4 / r.copies for r in alone], "0.85"),
        ("Batch norm: times the fastest peer", [r.lead() for r in alone], "1"),
        ("With a residual add and ReLU: times eager PyTorch", [r.lead("PyTorch") for r in residual], "1.5"),
    ]
    return _summary_table(rows)


def _summary_table(rows):
    rows = [(name, [value for value in values if value is not None], target) for name, values, target in rows]
    cells = [[name, geometric_mean(v), min(v), max(v), target] for name, v, target in rows if v]
    return "## Summary\n\n" + table(["Measure", "Geometric mean", "Least", "Most", "Target"], cells)
