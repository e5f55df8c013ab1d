"""Layers for Equinox. Each norm is a subclass of Equinox's, and takes one example, with its channels first."""

from jaxnorm.layers._extras import require

require("equinox")

from jaxnorm.layers.equinox._layers import BatchNorm, BatchRenorm, GroupNorm, LayerNorm, LocalResponseNorm, RMSNorm
from jaxnorm.layers.equinox._models import convert, deserialise_0_1, recompute_statistics

__all__ = [
    "BatchNorm",
    "BatchRenorm",
    "GroupNorm",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
    "convert",
    "deserialise_0_1",
    "recompute_statistics",
]
