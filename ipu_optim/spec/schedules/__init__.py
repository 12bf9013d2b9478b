"""Learning rates as pure functions of the step."""

from ipu_optim.spec.schedules import decay  # noqa: F401 (it fills SCHEDULES)
from ipu_optim.spec.schedules.arithmetic import DEVICE, HOST
from ipu_optim.spec.schedules.base import SCHEDULES, Schedule
from ipu_optim.spec.schedules.parsing import RunLength, parse_schedule, parse_warmup
from ipu_optim.spec.schedules.warmup import Warmup

__all__ = ["DEVICE", "HOST", "SCHEDULES", "RunLength", "Schedule", "Warmup", "parse_schedule", "parse_warmup"]
