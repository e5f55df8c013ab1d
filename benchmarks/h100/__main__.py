"""Count what jaxnorm and its peers would do on an H100, and fail if a case exceeds its bound. `make h100` runs this."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

from benchmarks.h100 import devices, layers, steps, sweep
from benchmarks.report import table

INTRODUCTION = """# Counts for an H100

`make h100` wrote this page, with the GPU compiler of JAX {version}. **These are counts from the compiled programs, not
times.** [Compiled programs](compiled.md#gpu) has the method, and what they show.

The counts are of forward plus backward, but for "Forward alone", which is the passes with no gradient. The peer is
plain JAX for LRN, and Flax for the rest.

- A **pass** is one read or write of the bytes of `x`. **Temporaries** are the peak scratch memory, in the same unit.
- **Instructions** are PTX instructions for each value of `x`, over all kernels.
- **Cost** is in passes too, but charges a kernel for its arithmetic where its memory traffic cannot hide that."""


def few(cases):
    # XLA only just fuses the gradient of a SiLU, and a small change to the rules can tip it.
    return [case for number, case in enumerate(cases) if number % 5 == 0 or getattr(case, "silu", False)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="every fifth case, those with SiLU, and no whole step")
    parser.add_argument("--match", default="", help="only the tables whose title holds this text")
    parser.add_argument("--seed", type=int, default=0, help="draws the shapes of the sweep")
    parser.add_argument("--output", type=Path, help="also write the page to this file")
    options = parser.parse_args()

    parts = [(title, layers, cases) for title, cases in layers.cases().items()]
    parts.append(("Batch norm on many devices, with 128x56x56x256 in bfloat16 on each", devices, devices.cases()))
    parts.append(("Drawn shapes on eight devices", sweep, sweep.cases(options.seed)))
    parts += [] if options.quick else [("A whole training step", steps, steps.cases())]
    sections, failures = [INTRODUCTION.format(version=jax.__version__)], []
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            (title, part, pool.map(part.measure, few(cases) if options.quick else cases))
            for title, part, cases in parts
            if options.match in title
        ]
        for title, part, results in jobs:
            rows, bounds = zip(*results, strict=True)
            sections.append(f"## {title}\n\n{table(part.HEADER, rows)}")
            print(sections[-1], end="\n\n", flush=True)
            failures += [
                f"{title}: {row[0]}: {bound}"
                for row, held in zip(rows, bounds, strict=True)
                for bound in held
                if not held[bound]
            ]
    if options.output:
        options.output.write_text("\n\n".join(sections) + "\n")
    if failures:
        sys.exit("\n".join(["These bounds do not hold:", *failures]))


if __name__ == "__main__":
    main()
