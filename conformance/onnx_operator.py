"""Run one ONNX operator on onnxruntime."""

import onnxruntime
from onnx import TensorProto, helper


def operator(name, inputs, output_count=1, **attributes):
    """A function that runs the operator on these float32 inputs and returns its outputs."""
    feed = {f"input{i}": array for i, array in enumerate(inputs)}
    outputs = [f"output{i}" for i in range(output_count)]
    graph = helper.make_graph(
        [helper.make_node(name, list(feed), outputs, **attributes)],
        name,
        [helper.make_tensor_value_info(key, TensorProto.FLOAT, array.shape) for key, array in feed.items()],
        [helper.make_tensor_value_info(key, TensorProto.FLOAT, None) for key in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or it slows whatever is timed next.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, feed)
