"""Proposes schedules from an operator's structure. The search itself, which needs Optuna, is in `search`."""

from loopwright_tuner.schedules import default_schedule, write_schedule

__all__ = ["default_schedule", "write_schedule"]
