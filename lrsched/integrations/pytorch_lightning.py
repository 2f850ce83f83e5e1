"""The callback for the package `pytorch_lightning`, which has a `Callback` class of its own."""

from pytorch_lightning import Callback

from lrsched.integrations.lightning_hooks import CallbackMixin

__all__ = ["ScheduleCallback"]


class ScheduleCallback(CallbackMixin, Callback):
    __doc__ = CallbackMixin.__doc__


attach = ScheduleCallback._attach
