"""TensorFlow's own kernels, where it has one for the case: float32 and channels last."""

import tensorflow as tf

from benchmarks.cases import EPSILON, Lrn, Norm
from benchmarks.timing import Contestant


def contestants(case, backward):
    is_lrn = isinstance(case, Lrn)
    has_kernel = not case.within_channel if is_lrn else case.kind != "masked" and len(case.shape) == 4
    if isinstance(case, Norm) or not has_kernel or not case.channels_last or case.dtype != "float32":
        return {}

    def layer(x, *rest):
        if is_lrn:
            return tf.nn.local_response_normalization(x, case.radius, case.bias, case.alpha, case.beta)
        training = case.kind != "inference"
        statistics = () if training else case.statistics()
        y, *_ = tf.compat.v1.nn.fused_batch_norm(x, *rest[:2], *statistics, epsilon=EPSILON, is_training=training)
        y = y + rest[2] if case.kind == "residual" else y
        return tf.nn.relu(y) if case.kind in ("relu", "residual") else y

    @tf.function(autograph=False)
    def step(dy, *inputs):
        y = layer(*inputs)
        return [y, *tf.gradients(y, list(inputs), dy)] if backward else [y]

    arguments = [tf.constant(array) for array in (case.noise(1), *case.inputs())]
    return {"TensorFlow": Contestant(lambda: step(*arguments))}
