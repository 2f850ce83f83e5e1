"""The scheduler that `attach` builds, and what both trainers do when a run begins."""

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
    """A trainer loads a scheduler's state before it is sure to know the update that it has reached.

    So another scheduler's state is kept here until `begin`.
    """

    stock_state: Mapping[str, Any] | None = None
    has_own_state = has_begun = False

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, allow_change: bool | None = None
    ) -> None:
        if self.has_begun or is_state(state_dict):
            super().load_state_dict(state_dict, allow_change=allow_change)
            self.has_own_state = True
        else:
            self.stock_state = state_dict or {}

    def begin(self, updates: int, optimizer_rates: Sequence[Any] | None = None) -> None:
        """Go on after the trainer's `updates`, unless a state of our own has said where to.

        `optimizer_rates` are those of the checkpoint's optimizers, if the trainer shows them.
        """
        state, self.stock_state, self.has_begun = self.stock_state, None, True
        if self.has_own_state:
            return
        self.seek(updates)
        if state is not None or (updates and optimizer_rates):
            self._take_over(state or {}, optimizer_rates or stock.rates_in(state or {}), None)
        elif updates and not self._allow_change:
            warn(
                f"the trainer has made {updates} updates, and has restored no scheduler, so the "
                f"schedule goes on from update {updates} at rate {self.next_rate():g}. To start it "
                "anew, use a new trainer and load only the weights. To accept this without a "
                "warning, pass allow_change=True"
            )

    @property
    def owes_a_step(self) -> bool:
        return self._clock.debt == "due"
