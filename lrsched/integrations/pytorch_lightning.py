"""The callback for the package `pytorch_lightning`, which has a `Callback` class of its own."""

from pytorch_lightning import Callback

from lrsched.integrations.lightning_hooks import Hooks

__all__ = ["ScheduleCallback"]


class ScheduleCallback(Hooks, Callback):
    """What `attach` adds to a trainer. It takes the same arguments, and a YAML file can name it."""


attach = ScheduleCallback._attach
