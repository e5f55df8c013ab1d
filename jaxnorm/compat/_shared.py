"""The checks and the window arithmetic that several frameworks have in common."""

from typing import Any

from jax import Array

from jaxnorm._plumbing.arguments import Input, Scalar, as_integers, as_numbers, as_scalar


def of_rank(value: Input, name: str, *ranks: int) -> Array:
    array = as_numbers(value, name)
    if array.ndim not in ranks:
        raise ValueError(f"{name} must have rank {' or '.join(map(str, ranks))}, got shape {array.shape}.")
    return array


def of_rank_at_least(value: Input, name: str, rank: int) -> Array:
    array = as_numbers(value, name)
    if array.ndim < rank:
        raise ValueError(f"{name} must have rank {rank} or more, with the batch first, got shape {array.shape}.")
    return array


def check_per_channel(channels: int, **parameters: Input | None) -> None:
    for name, value in parameters.items():
        if value is not None and (shape := as_numbers(value, name).shape) != (channels,):
            raise ValueError(f"{name} must have one value for each channel, shape ({channels},), got {shape}.")


def from_the_right(value: Input | None, name: str, x: Any) -> Any:
    """A parameter that broadcasts as in NumPy, with the rank of `x`."""
    if value is None:
        return None
    array = as_numbers(value, name)
    return array.reshape((1,) * (x.ndim - array.ndim) + array.shape)


def window_size(size: int, name: str) -> int:
    size = as_integers(size, name)
    if not isinstance(size, int) or size < 1:
        raise ValueError(f"{name} must be the window's whole size, an integer of 1 or more, got {size}.")
    return size


def leaning_back(size: int) -> tuple[int, int]:
    """(before, after) for a window whose extra position, if its size is even, comes before."""
    return size // 2, (size - 1) // 2


def leaning_forward(size: int) -> tuple[int, int]:
    return (size - 1) // 2, size // 2


def divided(alpha: Scalar, count: int) -> Any:
    return as_scalar(alpha, "alpha") / count
