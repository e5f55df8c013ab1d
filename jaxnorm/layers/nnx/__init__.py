"""Layers for `flax.nnx`. Each norm is a subclass of Flax's, with its arguments, variables and output dtype.

`use_fast_variance` changes nothing, since the variance is both fast and accurate.
"""

from jaxnorm.layers._extras import require

require("flax")

from jaxnorm.layers.nnx._layers import (
    BatchNorm,
    BatchRenorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LocalResponseNorm,
    RMSNorm,
)
from jaxnorm.layers.nnx._models import convert, recompute_statistics

__all__ = [
    "BatchNorm",
    "BatchRenorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
    "convert",
    "recompute_statistics",
]
