"""The statistics of a whole from those of its parts: of devices, or of the batches of a stream.

With `share` each part's fraction of the count (Chan, Golub and LeVeque, 1979):

    mean     = sum(share * part.mean)
    variance = sum(share * (part.variance + (part.mean - mean)**2))
"""

import jax.numpy as jnp
from jax import Array

from jaxnorm._plumbing.arrays import masked


def merge(means: Array, variances: Array, counts: Array) -> tuple[Array, Array]:
    """The mean and variance of the parts along the first axis.

    Shift the means, or the variances, and the result shifts likewise. Callers keep their digits by passing differences.
    """
    count = counts.sum(0, keepdims=True)
    shares, means = counts / jnp.where(count > 0, count, 1), masked(means, counts > 0)
    mean = (shares * means).sum(0, keepdims=True)
    return mean[0], (shares * masked(variances, counts > 0) + (shares * (means - mean)) * (means - mean)).sum(0)
