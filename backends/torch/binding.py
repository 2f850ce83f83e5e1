"""An assignment at work on an optimizer's groups, as those are added, replaced and reloaded."""

from typing import Any

import torch

from lrsched.backends.torch.groups import Assignment
from lrsched.backends.torch.optimizers import Group, differs
from lrsched.backends.torch.writer import Writer


class Binding:
    """It holds no optimizer, so it can outlive its scheduler and inform the next one."""

    assignment: Assignment
    writer: Writer

    def __init__(self) -> None:
        self.tensors: dict[tuple[str, int], torch.Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"assignment": self.assignment, "tensors": self.tensors}

    def use(self, assignment: Assignment, live: list[Group], position: int, active: bool) -> None:
        """Drive these groups by this assignment from now on, and write their values."""
        if hasattr(self, "writer"):
            moved = {old: i for i, old in enumerate(self.origins(live))}
            self.tensors = {
                (name, moved[i]): t for (name, i), t in self.tensors.items() if i in moved
            }
        plan = assignment.plan
        names = plan.tracks if active else ()
        targets = [(name, i, *plan.of_group(name, i)) for name in names for i in range(len(live))]
        self.assignment, self.writer = assignment, Writer(live, targets, self.tensors)
        for group, base in zip(live if active else (), assignment.bases, strict=False):
            group["initial_lr"] = base
        self.writer.write(position)

    def origins(self, live: list[Group]) -> list[int | None]:
        """For each group its index so far, or None if it is new."""
        known = self.writer.members
        indices = {id(group): i for i, group in enumerate(known)}
        if live is not self.writer.groups and not any(id(group) in indices for group in live):
            # A load replaces the list and every group in it, and keeps their order.
            return [i if i < len(known) else None for i in range(len(live))]
        return [indices.get(id(group)) for group in live]

    def rates_were_set_by_hand(self, live: list[Group], position: int) -> bool:
        plan = self.assignment.plan
        if "lr" not in plan.tracks or self.assignment.doubt or not self.writer.serves(live):
            return False
        each = (plan.of_group("lr", i) for i in range(len(live)))
        return any(
            differs(group["lr"], scale * schedule(position))
            for group, (schedule, scale) in zip(live, each, strict=True)
        )
