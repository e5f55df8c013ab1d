"""The one place that picks a schedule, when a program is lowered."""

import math
import os
from typing import Any

from jaxnorm._plumbing.descriptions import Window
from jaxnorm._plumbing.sharding import possible_shards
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


def schedule_for(call: Any, is_cpu: bool, x_type: Any, devices: int) -> Schedule:
    """The platform's schedule for a forward or a backward. Other derivatives differentiate the plain one."""
    is_tuned = [derivative.is_reverse for derivative in call.derivatives] in ([], [True])
    name = (_FORCED or ("cpu" if is_cpu else "gpu")) if is_tuned else "plain"
    kind = _SCHEDULES[name][isinstance(call.over, Window)]
    if kind is GpuSchedule and not call.operation.statistics and holds_rows(call.over, x_type):
        kind = GpuRowSchedule
    shards, gradients = possible_shards(x_type, devices), call.derivatives[0].moving if call.derivatives else ()
    return kind(shards, min(devices, math.prod(shards)), call.dtype, gradients, call.is_differentiated)
