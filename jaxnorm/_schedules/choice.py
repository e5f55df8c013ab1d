"""The one place that picks a schedule, when a program is lowered."""

import math
import os
from typing import Any

from jaxnorm._plumbing.descriptions import Pool, Window
from jaxnorm._plumbing.sharding import possible_shards
from jaxnorm._schedules.cpu.lrn import CpuLrnSchedule
from jaxnorm._schedules.cpu.sums import CpuSchedule
from jaxnorm._schedules.gpu.lrn import GpuLrnSchedule
from jaxnorm._schedules.gpu.rows import GpuRowSchedule, holds_rows
from jaxnorm._schedules.gpu.sums import GpuSchedule
from jaxnorm._schedules.plain import Schedule
from jaxnorm._schedules.plain_lrn import LrnSchedule
from jaxnorm._schedules.segments import SegmentSchedule

_SCHEDULES = {
    "plain": (Schedule, LrnSchedule),
    "cpu": (CpuSchedule, CpuLrnSchedule),
    "gpu": (GpuSchedule, GpuLrnSchedule),
}

# For contributors: lets any device run, and so test, any schedule.
_FORCED = os.environ.get("JAXNORM_SCHEDULE")
if _FORCED not in (None, *_SCHEDULES):
    raise ValueError(f"JAXNORM_SCHEDULE must be one of {list(_SCHEDULES)}, or be unset, got {_FORCED!r}.")


def schedule_for(call: Any, x_type: Any, platform: str | None, devices: int = 1) -> Schedule:
    """The platform's schedule for a forward or a backward. Other derivatives differentiate the plain one."""
    is_tuned = platform and [derivative.is_reverse for derivative in call.derivatives] in ([], [True])
    kind = _SCHEDULES[str(_FORCED or platform) if is_tuned else "plain"][isinstance(call.over, Window)]
    shards, gradients = possible_shards(x_type, devices), call.derivatives[0].moving if call.derivatives else ()
    facts = shards, min(devices, math.prod(shards)), call.dtype, gradients, call.is_differentiated
    if isinstance(call.over, Pool) and call.over.segments:
        return SegmentSchedule(*facts, dense=kind)
    if kind is GpuSchedule and not call.operation.statistics and holds_rows(call.over, x_type):
        return GpuRowSchedule(*facts)
    return kind(*facts)
