"""Time jaxnorm beside its peers. `make bench` sets up the environment and runs this."""

import argparse
import shlex
import sys
from pathlib import Path

import jax

from benchmarks import cases, layers, models, report

FRAMEWORKS = ["torch", "torch_compile", "tensorflow", "onnxruntime"]
PARTS = ["lrn", "batch_norm", "norms", "small", "segments", "models", "eager", "compilation", "interfaces", "growth"]
LEGEND = """A peer's column is its time divided by jaxnorm's, so above 1 jaxnorm is faster. An empty cell means that
the peer has no kernel for the case. "Copies" is jaxnorm's time in copies of `x`. "Passes" is what its compiled kernels
read and write, in arrays like `x`, and "Temporaries" its scratch memory, in float32 arrays of that shape. LRN has
radius 2 and beta 0.75 unless the case says otherwise."""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=FRAMEWORKS, default=FRAMEWORKS, help="besides JAX and Flax")
    parser.add_argument("--match", default="", help="time only the cases whose name holds this text")
    parser.add_argument("--seed", type=int, default=0, help="draws the odd shapes")
    parser.add_argument("--gpu", action="store_true", help="time the GPU cases instead")
    parser.add_argument("--tiny", action="store_true", help="rehearse the GPU cases on tiny inputs, on any device")
    parser.add_argument("--output", type=Path, help="also write the tables to this file, and a chart beside it")
    options = parser.parse_args()

    sections = on_gpu(options) if options.gpu else on_cpu(options)
    packages = dict.fromkeys(["jax", "flax", *(peer.removesuffix("_compile") for peer in options.peers)])
    origin = f"One run of `{shlex.join(['python', '-m', 'benchmarks', *sys.argv[1:]])}` on {report.machine(packages)}."
    text = "\n\n".join(["# Benchmark results", origin, *sections]) + "\n"
    print(text)
    if options.output:
        options.output.write_text(text)


def chosen(options, parts):
    return [case for part in options.parts for case in parts.get(part, ()) if options.match in str(case)]


def on_cpu(options):
    parts = {
        "lrn": cases.lrn_cases(options.seed),
        "batch_norm": cases.batch_norm_cases(options.seed),
        "norms": cases.norm_cases(),
    }
    results = layers.run(chosen(options, parts), options.peers)
    sections = [layers.summary(results), LEGEND, *layers.case_tables(results)] if results else []
    if options.output and results:
        chart = options.output.with_suffix(".png")
        report.chart(layers.by_group([result for result in results if result.backward]), chart)
        sections.insert(1, f"![jaxnorm's lead in each case]({chart.name})")
    return sections + [other_part(part) for part in options.parts if part not in parts]


def on_gpu(options):
    if not options.tiny:
        jax.devices("gpu")  # Raises if there is none.

    def measure(case):
        return layers.measure(cases.shrunk(case) if options.tiny else case, True, options.peers, apart=True)

    large, small = (list(map(measure, chosen(options, parts))) for parts in cases.gpu_cases())
    sections = [layers.gpu_summary(large), LEGEND, *layers.case_tables(large + small)] if large + small else []
    return sections + ([models.on_gpu(options.match, options.tiny)] if "models" in options.parts else [])


def other_part(name):
    from benchmarks import overheads, segments, small

    modules = {"models": models, "segments": segments, "small": small}
    return modules[name].run() if name in modules else getattr(overheads, name)()


if __name__ == "__main__":
    main()
