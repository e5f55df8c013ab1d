"""Local response, batch, layer, RMS, group and instance normalization for JAX."""

from jaxnorm._batch_norm import BatchNormGrads, batch_norm, batch_norm_grad
from jaxnorm._fold import fold_batch_norm
from jaxnorm._group_norm import group_norm, instance_norm
from jaxnorm._layer_norm import l2_normalize, layer_norm, rms_norm
from jaxnorm._lrn import lrn, lrn_grad
from jaxnorm._merging import Stream, init_stream, merge_moments, update_stream
from jaxnorm._moments import Moments, batch_moments
from jaxnorm._running import RunningStats, init_running, update_running
from jaxnorm._training import batch_norm_step, batch_norm_train, batch_renorm

__version__ = "0.3.0"

__all__ = [
    "BatchNormGrads",
    "Moments",
    "RunningStats",
    "Stream",
    "batch_moments",
    "batch_norm",
    "batch_norm_grad",
    "batch_norm_step",
    "batch_norm_train",
    "batch_renorm",
    "fold_batch_norm",
    "group_norm",
    "init_running",
    "init_stream",
    "instance_norm",
    "l2_normalize",
    "layer_norm",
    "lrn",
    "lrn_grad",
    "merge_moments",
    "rms_norm",
    "update_running",
    "update_stream",
]
