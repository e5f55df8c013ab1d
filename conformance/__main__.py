"""Compare `jaxnorm.compat` with the real frameworks, and record their answers for the tests to replay."""

import importlib.metadata
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from conformance import frameworks, onnx_nodes
from conformance.calls import CALLS, RECORDING, TOLERANCE, error


def main():
    # One process for each framework, since their native libraries can clash.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        names = dict.fromkeys(call.framework for call in CALLS)
        answers = {key: answer for some in pool.map(frameworks.answers_of, names) for key, answer in some.items()}
        nodes = pool.submit(onnx_nodes.check).result()
    print(f"ONNX's {nodes} node tests pass.")
    errors = [error(call, answers[str(call)]) for call in CALLS]
    for call, size in zip(CALLS, errors, strict=True):
        print(f"{size:.1e}  {call}")
    if not np.max(errors) <= TOLERANCE:
        sys.exit(f"A difference exceeds {TOLERANCE}. Nothing was recorded.")

    versions = {
        name: importlib.metadata.version(name) for name in ("tensorflow", "torch", "paddlepaddle", "onnxruntime")
    }
    versions |= json.loads(Path(__file__).with_name("package.json").read_text())["dependencies"]
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in {"versions": versions, **answers}.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"All {len(CALLS)} calls agree, to {np.max(errors):.1e} at worst.")


if __name__ == "__main__":
    main()
