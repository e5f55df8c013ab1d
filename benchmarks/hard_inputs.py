"""Four million float32 values whose variance is easy to get wrong. The tests use them too."""

import numpy as np

SIZE = 2**22


def _noise():
    return np.random.default_rng(0).standard_normal(SIZE)


def _spikes(positions):
    values = _noise()
    values[positions] = 1e7
    return values


_RECIPES = {
    "standard normal": _noise,
    "mean 100, deviation 1": lambda: 100 + _noise(),
    "mean 5000, deviation 1": lambda: 5000 + _noise(),
    "sorted, mean 5000": lambda: 5000 + np.sort(_noise()),
    "period 2, mean 5000": lambda: 5000.3 + np.arange(SIZE) % 2,
    "period 256, mean 5000": lambda: 5000.3 + 10 * (np.arange(SIZE) % 256 == 0),
    "a step after 1/32 of the values": lambda: 1000.1 * (np.arange(SIZE) < SIZE // 32),
    "first value 1e7": lambda: _spikes([0]),
    "five values of 1e7": lambda: _spikes([3, 1000, SIZE // 3, SIZE // 2, SIZE - 1]),
}
HARD_INPUTS = {name: lambda recipe=recipe: recipe().astype(np.float32) for name, recipe in _RECIPES.items()}
