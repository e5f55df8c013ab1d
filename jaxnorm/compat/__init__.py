"""Each framework's own signature: type in the original model's numbers, and get its results."""

from jaxnorm.compat import caffe, libnd4j, onnx, paddle, tensorflow, tfjs, torch

__all__ = ["caffe", "libnd4j", "onnx", "paddle", "tensorflow", "tfjs", "torch"]
