"""An assignment at work on one optimizer's groups, as those are added, removed and reloaded.

torch gives a group no name, and a load replaces each with a new dict. So a binding remembers the
groups that it writes to, and traces the present ones back to them.
"""

import weakref
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch

from lrsched.backends.torch.groups import Assignment
from lrsched.backends.torch.guesses import Seen
from lrsched.backends.torch.optimizers import Group, differs
from lrsched.backends.torch.writer import Target, Writer, settings


class Binding:
    assignment: Assignment

    def __init__(self, optimizer: Any, first: int, mirrors: Sequence[Group] = ()) -> None:
        """`first` is the number of the optimizer's first group in the assignment.

        `mirrors` are a container's own groups, which get the first scheduled rate too, because the
        container may copy its own rate to its members.
        """
        self._mirrors = mirrors
        self.optimizer = weakly(optimizer)
        self._tensors: dict[tuple[str, int], torch.Tensor] = {}
        self._hold(optimizer.param_groups, first)
        self._targets: list[Target] = []
        self.writer = Writer(self._members[0], [])

    def _hold(self, groups: list[Group], first: int) -> None:
        self._list, self._members = groups, list(groups)
        self._only_member = groups[0] if len(groups) == 1 else None
        self.numbers = range(first, first + len(groups))

    def start_anew(self) -> None:
        """Take the present groups for the ones that have always been there."""
        self._hold(self.optimizer().param_groups, self.numbers.start)

    def is_current(self) -> bool:
        """Whether the optimizer still has the very groups that are written to."""
        groups = self.optimizer().param_groups
        # The general test costs a tenth of a whole step, and most optimizers have one group.
        if self._only_member is not None:
            return len(groups) == 1 and groups[0] is self._only_member
        return len(groups) == len(self._members) and all(map(is_, groups, self._members))

    def is_a_share(self) -> bool:
        """Whether the optimizer shows only some of its groups for the moment.

        DeepSpeed's ZeRO steps one group at a time, by handing it a list of that group alone.
        """
        groups = self.optimizer().param_groups
        shorter = groups is not self._list and len(groups) < len(self._members)
        return shorter and any(groups[0] is group for group in self._members)

    def rates_have_moved(self) -> bool:
        """Whether groups that have replaced ours hold other rates."""
        pairs = zip(self.optimizer().param_groups, self._members, strict=False)
        return any(differs(new["lr"], old["lr"]) for new, old in pairs)

    def seen(self, optimizer: Any) -> list[Seen]:
        """The present groups of `optimizer`, each traced back to the one that it was."""
        groups = optimizer.param_groups
        numbered = list(zip(self.numbers, self._members, strict=True))
        by_group = {id(group): number for number, group in numbered}
        # torch's own load keeps each group's list of parameters. Others keep only the order.
        by_params = {id(group["params"]): number for number, group in numbered}
        origins = [by_group.get(id(g), by_params.get(id(g["params"]))) for g in groups]
        if groups is not self._list and all(origin is None for origin in origins):
            origins[: len(self.numbers)] = self.numbers[: len(groups)]
        traced = list(zip(groups, origins, strict=True))
        loaded = any(origin is not None and id(group) not in by_group for group, origin in traced)
        return [Seen(group, optimizer, origin, loaded) for group, origin in traced]

    def rejoin(self, stepping: Any) -> bool:
        """Take the groups of an optimizer that shared ours until a load. True if any were new."""
        groups, theirs = self.optimizer().param_groups, stepping.param_groups
        if len(theirs) != len(groups):
            by_params = {id(group["params"]): group for group in theirs}
            theirs = [by_params.get(id(group["params"]), group) for group in groups]
        if all(map(is_, groups, theirs)):
            return False
        groups[:], self._list = theirs, []  # As after any load, they are the old groups in order.
        return True

    @property
    def tensor_ids(self) -> set[int]:
        return set(map(id, self._tensors.values()))

    @property
    def is_all_cuda_tensors(self) -> bool:
        return all(one.tensor is not None and one.tensor.is_cuda for one in self._targets)

    def use(self, assignment: Assignment, first: int, taken: set[int], active: bool) -> None:
        """Drive the present groups by this assignment, or none of them if not `active`.

        `taken` has the tensors that some group is driven through, as no two can share one.
        """
        optimizer = self.optimizer()
        now = {one.origin: i for i, one in enumerate(self.seen(optimizer))}
        self._tensors = {
            (name, now[self.numbers[i]]): tensor
            for (name, i), tensor in self._tensors.items()
            if self.numbers[i] in now
        }
        self.assignment = assignment
        self._hold(optimizer.param_groups, first)
        self._targets = self._find_targets(taken) if active else []
        rates = [one for one in self._targets if one.name == "lr"][:1]
        mirrored = [one._replace(group=g, tensor=None) for one in rates for g in self._mirrors]
        self.writer = Writer(self._members[0], self._targets + mirrored)

    def _find_targets(self, taken: set[int]) -> list[Target]:
        plan, targets = self.assignment.plan, []
        for i, (number, group) in enumerate(zip(self.numbers, self._members, strict=True)):
            base, offered = self.assignment.bases[number], settings(group)
            if "lr" not in plan.tracks or plan.of_group("lr", number)[0]:
                group["initial_lr"] = base
            for name in filter(offered.__contains__, plan.tracks):
                schedule, scale = plan.of_group(name, number)
                if schedule is None:
                    continue
                if name == "lr":
                    scale *= self.assignment.multiplier
                if torch.is_tensor(value := offered[name]) and (name, i) not in self._tensors:
                    self._tensors[name, i] = value.clone() if id(value) in taken else value
                    taken.add(id(self._tensors[name, i]))
                    self._spare_the_default(value, base)
                targets.append(Target(group, name, schedule, scale, self._tensors.get((name, i))))
        return targets

    def _spare_the_default(self, tensor: torch.Tensor, base: float) -> None:
        """Give the optimizer's default rate a tensor of its own.

        We fill `tensor` in place, and a group that is added later must still get the base rate.
        """
        defaults = getattr(self.optimizer(), "defaults", {})
        if defaults.get("lr") is tensor:
            defaults["lr"] = torch.full_like(tensor, base)


def weakly(optimizer: Any) -> Callable[[], Any]:
    # One that cannot be held weakly has no hooks either, so it makes no cycle.
    return weakref.ref(optimizer) if hasattr(optimizer, "__weakref__") else lambda: optimizer
