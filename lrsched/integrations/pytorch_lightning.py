"""The callback for the package `pytorch_lightning`, which has a `Callback` class of its own."""

from pytorch_lightning import Callback

from lrsched.integrations.lightning_hooks import Hooks

__all__ = ["ScheduleCallback"]


class ScheduleCallback(Hooks, Callback):
    __doc__ = Hooks.__doc__


attach = ScheduleCallback._attach
