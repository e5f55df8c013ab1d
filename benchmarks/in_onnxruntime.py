"""onnxruntime, where it has a kernel for the case: forward, float32 and channels first."""

from benchmarks.cases import EPSILON, Lrn
from benchmarks.timing import Contestant
from conformance.onnx_operator import operator


def contestants(case, backward):
    if backward or case.channels_last or case.dtype != "float32":
        return {}
    if isinstance(case, Lrn) and not case.within_channel:
        size, inputs = 2 * case.radius + 1, case.inputs()
        run = operator("LRN", inputs, size=size, alpha=case.alpha * size, beta=case.beta, bias=case.bias)
    elif getattr(case, "kind", None) == "inference":
        run = operator("BatchNormalization", [*case.inputs(), *case.statistics()], epsilon=EPSILON)
    else:
        return {}
    return {"onnxruntime": Contestant(run)}
