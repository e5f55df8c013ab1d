"""ONNX's own node tests, for the operators that `compat.onnx` has."""

import warnings

import jax
import numpy as np

from jaxnorm.compat import onnx

OPERATORS = {
    "LRN": onnx.lrn,
    "BatchNormalization": onnx.batch_normalization,
    "LayerNormalization": lambda *inputs, **attributes: onnx.layer_normalization(
        *inputs, **attributes, with_statistics=True
    ),
    "RMSNormalization": onnx.rms_normalization,
    "GroupNormalization": onnx.group_normalization,
    "InstanceNormalization": onnx.instance_normalization,
}


def check():
    """Raise unless every test passes at its own tolerance, and return how many there are."""
    from onnx.backend.test.case.node import collect_testcases
    from onnx.helper import get_attribute_value

    with warnings.catch_warnings(action="ignore"):  # Other operators' cases overflow on purpose.
        cases = [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]
    cases = [case for case in cases if case.model.graph.node[0].op_type in OPERATORS]
    for case in cases:
        (node,) = case.model.graph.node
        attributes = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
        for inputs, expected in case.data_sets:
            outputs = jax.tree.leaves(OPERATORS[node.op_type](*inputs, **attributes))
            for got, wanted in zip(outputs, expected, strict=True):
                np.testing.assert_allclose(got, wanted, case.rtol, case.atol, err_msg=case.name, strict=True)
    return len(cases)
