"""Which requests get which tokens and pages in each step. No torch here."""

from smidgen.scheduler.scheduler import Scheduler
from smidgen.scheduler.speculation import Speculation

__all__ = ["Scheduler", "Speculation"]
