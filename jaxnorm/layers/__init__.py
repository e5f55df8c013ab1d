"""Drop-in layers for Flax (`linen`, `nnx`) and Equinox (`equinox`).

Import the one that you need, as in `from jaxnorm.layers import linen`. Each needs its library.
"""
