"""Contestants are checked against each other, then timed in turns."""

import dataclasses
import statistics
import time
from collections.abc import Callable

import numpy as np

ROUNDS = 7


@dataclasses.dataclass
class Contestant:
    run: Callable[[], list]  # Does the work, waits for it, and returns y and then any gradients.
    to_numpy: Callable = np.asarray
    temporary_bytes: int | None = None
    kernels: list | None = None


def check_agreement(contestants, tolerance):
    """Raise unless each contestant's results equal the first one's."""
    (first, expected), *others = ((name, list(map(c.to_numpy, c.run()))) for name, c in contestants.items())
    for name, results in others:
        for got, wanted in zip(results, expected, strict=True):
            got, wanted = got.astype(np.float32), wanted.astype(np.float32)
            error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
            if not error <= tolerance:
                raise AssertionError(f"{name} differs from {first} by {error:.2g} on an output of shape {got.shape}.")


def race(runs, rounds=ROUNDS):
    """The median seconds for each call. Taking turns spreads the machine's noise over all alike."""
    samples = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.005)  # Let the last contestant's threads stop spinning.
            run()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 0.02:
                run()
                calls += 1
            samples[name].append(elapsed / calls)
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
