"""Layers for `flax.linen`. Each norm is a subclass of Flax's, with its arguments, variables and output dtype.

`use_fast_variance` changes nothing, since the variance is both fast and accurate. Reductions are always in float32
or wider; `force_float32_reductions` sets only the dtype that the running statistics start in.
"""

from jaxnorm.layers._extras import require

require("flax")

from jaxnorm.layers.linen._layers import (
    BatchNorm,
    BatchRenorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    LocalResponseNorm,
    RMSNorm,
)
from jaxnorm.layers.linen._models import convert, recompute_statistics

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
