"""The callback for the package `lightning`."""

from lightning.pytorch import Callback

from lrsched.integrations.lightning_hooks import CallbackMixin

__all__ = ["ScheduleCallback"]


class ScheduleCallback(CallbackMixin, Callback):
    __doc__ = CallbackMixin.__doc__


attach = ScheduleCallback._attach
