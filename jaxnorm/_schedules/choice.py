"""The one place that picks a schedule, when a program is lowered."""

import os
from collections.abc import Sequence

import numpy as np

from jaxnorm._plumbing.derivatives import Derivative
from jaxnorm._plumbing.descriptions import Pool, Shape, Window
from jaxnorm._schedules.cpu.lrn import CpuLrnSchedule
from jaxnorm._schedules.cpu.sums import CpuSchedule
from jaxnorm._schedules.gpu.lrn import GpuLrnSchedule
from jaxnorm._schedules.gpu.rows import GpuRowSchedule, holds_rows
from jaxnorm._schedules.gpu.sums import GpuSchedule
from jaxnorm._schedules.plain import Schedule
from jaxnorm._schedules.plain_lrn import LrnSchedule

_SCHEDULES = {
    "plain": (Schedule, LrnSchedule),
    "cpu": (CpuSchedule, CpuLrnSchedule),
    "gpu": (GpuSchedule, GpuLrnSchedule),
}

# For contributors: lets any device run, and so test, any schedule.
_FORCED = os.environ.get("JAXNORM_SCHEDULE")
if _FORCED not in (None, *_SCHEDULES):
    raise ValueError(f"JAXNORM_SCHEDULE must be one of {list(_SCHEDULES)}, or be unset, got {_FORCED!r}.")


def schedule_for(
    over: Pool | Window | None,
    derivatives: Sequence[Derivative],
    is_cpu: bool,
    x_shape: Shape,
    shards: Shape,
    dtype: np.dtype,
) -> Schedule:
    """The platform's schedule for a forward or a backward. Other derivatives differentiate the plain one."""
    is_tuned = [derivative.is_reverse for derivative in derivatives] in ([], [True])
    name = (_FORCED or ("cpu" if is_cpu else "gpu")) if is_tuned else "plain"
    kind = _SCHEDULES[name][isinstance(over, Window)]
    if kind is GpuSchedule and holds_rows(over, x_shape):
        kind = GpuRowSchedule
    return kind(shards, dtype, derivatives[0].moving if derivatives else ())
