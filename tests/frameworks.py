"""Import Flax's NNX, or skip the test where NNX itself does not import."""

import pytest


def import_nnx():
    # Flax 0.12.12's NNX fails to import on JAX 0.12, with no help from jaxnorm.
    theirs = pytest.importorskip("flax.nnx", exc_type=ImportError)
    from jaxnorm.layers import nnx

    return theirs, nnx
