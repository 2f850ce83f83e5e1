"""Schedules for torch optimizers.

`TorchScheduler` is the public class, and its `Driver` holds the state of a run. The driver has an
`UpdateCounter`, an `Assignment` of schedules to the groups, and `Hooks` on each optimizer. Those
put the values into the groups through a `Writer`.

Two simpler designs fail. Keys of our own in `param_groups` stop existing distributed checkpoints
from loading. Advancing inside the step hook counts an update several times under DeepSpeed's ZeRO.
"""

from lrsched.errors import require

require("torch", "torch")

from lrsched.backends.torch.from_recipe import get_scheduler  # noqa: E402
from lrsched.backends.torch.scheduler import TorchScheduler, to_torch  # noqa: E402

__all__ = ["TorchScheduler", "get_scheduler", "to_torch"]
