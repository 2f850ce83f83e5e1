"""Schedules for torch optimizers."""

from lrsched.errors import require

require("torch", "torch")

from lrsched.backends.torch.scheduler import TorchScheduler, to_torch  # noqa: E402

__all__ = ["TorchScheduler", "to_torch"]
