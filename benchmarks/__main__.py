"""Time jaxnorm beside its peers. `make bench` sets up the environment and runs this."""

import argparse
from pathlib import Path

import jax

from benchmarks import cases, layers, report

FRAMEWORKS = ["torch", "torch_compile", "tensorflow", "onnxruntime"]
PARTS = ["lrn", "batch_norm", "norms", "models", "eager", "compilation", "interfaces", "growth"]
LEGEND = """A peer's column is its time divided by jaxnorm's, so above 1 jaxnorm is faster. An empty cell means that
the peer has no kernel for the case. "Copies" is jaxnorm's time in copies of `x`. "Temporaries" is its scratch memory
in float32 arrays the size of `x`. LRN has radius 2 and beta 0.75 unless the case says otherwise."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=FRAMEWORKS, default=FRAMEWORKS, help="besides JAX and Flax")
    parser.add_argument("--match", default="", help="time only the cases whose name holds this text")
    parser.add_argument("--seed", type=int, default=0, help="draws the odd shapes")
    parser.add_argument("--gpu", action="store_true", help="time the GPU cases instead")
    parser.add_argument("--output", type=Path, help="also write the tables to this file, and a chart beside it")
    options = parser.parse_args()

    if options.gpu:
        jax.devices("gpu")  # Raises if there is none.
        results = layers.run(cases.gpu_cases(), options.peers, directions=[True])
        sections = [layers.gpu_summary(results), *layers.case_tables(results)]
    else:
        groups = {
            "lrn": cases.lrn_cases(options.seed),
            "batch_norm": cases.batch_norm_cases(options.seed),
            "norms": cases.norm_cases(),
        }
        chosen = [case for part in options.parts for case in groups.get(part, ()) if options.match in str(case)]
        results = layers.run(chosen, options.peers)
        sections = [layers.summary(results), *layers.case_tables(results)] if results else []
        sections += [other_part(part) for part in options.parts if part not in groups]

    if options.output and results:
        both_ways = layers.by_group([result for result in results if result.backward])
        report.chart(both_ways, options.output.with_suffix(".png"))
        sections.insert(1, f"![jaxnorm's lead in each case]({options.output.with_suffix('.png').name})\n\n{LEGEND}")
    command = f"make {'gpu' if options.gpu else 'bench'}"
    if not options.gpu and (options.peers, options.parts) != (FRAMEWORKS, PARTS):
        command += f' ARGS="--peers {" ".join(options.peers)} --parts {" ".join(options.parts)}"'
    packages = dict.fromkeys(["jax", "flax", *(peer.removesuffix("_compile") for peer in options.peers)])
    origin = f"One run of `{command}` on {report.machine(packages)}."
    text = "\n\n".join(["# Benchmark results", origin, *sections]) + "\n"
    print(text)
    if options.output:
        options.output.write_text(text)


def other_part(name):
    from benchmarks import models, overheads

    return models.run() if name == "models" else getattr(overheads, name)()


if __name__ == "__main__":
    main()
