"""What `attach` does alike in every trainer."""

from collections.abc import Mapping, Sequence
from typing import Any

from lrsched.backends.torch import stock
from lrsched.backends.torch.from_recipe import Order
from lrsched.backends.torch.scheduler import TorchScheduler
from lrsched.errors import ScheduleError, warn
from lrsched.state import is_state

LENGTH_REPAIR = "If the trainer's length is wrong, or this is meant, pass attach num_training_steps"


def order_of(schedule: object, arguments: Mapping[str, Any]) -> Order:
    rest = dict(arguments)
    if key := next((key for key in ("position", "last_epoch") if key in rest), None):
        raise ScheduleError(
            f"attach takes no {key}, as the trainer knows where the run is; to begin further on "
            "in a schedule, use lrsched.shift"
        )
    return Order.of(schedule, rest.pop("num_training_steps", None), rest)


class AttachedScheduler(TorchScheduler):
    def begin(
        self, updates: int, state: Mapping[str, Any] | None, rates: Sequence[Any] | None = None
    ) -> None:
        """Go on from a saved state of our own, or else after the trainer's count of `updates`.

        `rates` are the restored optimizers' own, where the trainer lets them be seen.
        """
        if state is not None and is_state(state):
            super().load_state_dict(state)
            return
        self.seek(updates)
        if state is not None or (updates and rates):
            self._take_over(state or {}, rates or stock.rates_in(state or {}), None)
        elif updates and not self._allow_change:
            warn(
                f"the trainer has made {updates} updates, and has restored no scheduler, so the "
                f"schedule goes on from update {updates} at rate {self.next_rate():g}. To start it "
                "anew, use a new trainer and load only the weights. To accept this without a "
                "warning, pass allow_change=True"
            )
