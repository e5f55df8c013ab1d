"""How sums and powers are spelled so that XLA compiles them well. No formula lives here."""

from jaxnorm._tuning.fusion import barrier, once_per_channel
from jaxnorm._tuning.powers import inverse_power
from jaxnorm._tuning.reductions import sum_one, sum_pair
from jaxnorm._tuning.rows import merge_rows
from jaxnorm._tuning.windows import afresh, mirrored, window_sum, window_sum_of_squares

__all__ = [
    "afresh",
    "barrier",
    "inverse_power",
    "merge_rows",
    "mirrored",
    "once_per_channel",
    "sum_one",
    "sum_pair",
    "window_sum",
    "window_sum_of_squares",
]
