"""The callback for the package `lightning`."""

from lightning.pytorch import Callback

from lrsched.integrations.lightning_hooks import Hooks

__all__ = ["ScheduleCallback"]


class ScheduleCallback(Hooks, Callback):
    __doc__ = Hooks.__doc__


attach = ScheduleCallback._attach
