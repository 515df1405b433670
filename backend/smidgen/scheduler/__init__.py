"""Which requests get which tokens and pages in each step. No torch here."""

from smidgen.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
