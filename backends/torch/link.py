"""A scheduler's tie to one optimizer: it writes to the groups, and sees the updates and loads.

The optimizer's hooks keep the link alive, and the link holds both the optimizer and the scheduler
weakly. So there is no cycle around the optimizer's state, and a link outlives a scheduler that was
thrown away: it can say so, and tell the next scheduler what the groups were built with.
"""

import contextlib
import weakref
from collections.abc import Callable
from operator import is_
from typing import Any, Protocol

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lrsched.backends.torch import guesses, optimizers
from lrsched.backends.torch.advice import Advice
from lrsched.backends.torch.clock import Clock
from lrsched.backends.torch.groups import Assignment
from lrsched.backends.torch.guesses import Heritage, Seen
from lrsched.backends.torch.optimizers import Group, differs, skips_this_step
from lrsched.backends.torch.writer import Target, Writer, settings
from lrsched.errors import ScheduleError

# Traced, the position would be a constant of the graph and each update would compile anew.
# Callers spell out `torch.compiler...`: Dynamo skips a frame that does not mention torch, and would
# then trace the frames below it.
untraced: Callable[..., Any] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    lambda function, *args: function(*args)
)


class Owner(Protocol):
    """The scheduler, as its links need it."""

    def _follow_groups(self) -> None: ...
    def _update_begins(self, weights: int) -> None: ...
    def detach(self) -> None: ...


_links: "weakref.WeakKeyDictionary[Any, Link]" = weakref.WeakKeyDictionary()


class Link:
    assignment: Assignment

    def __init__(
        self, optimizer: Any, first: int, owner: Owner, clock: Clock, advice: Advice
    ) -> None:
        self._optimizer, self._inner = _weakly(optimizer), _weakly(optimizers.innermost(optimizer))
        self.owner, self.clock, self._advice = weakref.ref(owner), clock, advice
        self.on_cuda = optimizers.uses_cuda(optimizer)
        self._hooks: list[Any] = []
        # The groups as they were when last bound, and the first one's number in the assignment.
        self._list: list[Group] = optimizer.param_groups
        self._members, self._first = list(self._list), first
        self._only_member: Group | None = None
        self.writer = Writer(self._members[0], [])
        self._tensors: dict[tuple[str, int], torch.Tensor] = {}
        self._driven: list[Target] = []
        self.attached = False
        self._searching = False
        self._first_weight = optimizers.first_weight(self._members)
        self._updating: int | None = None  # The weights of the update that is under way.
        self._unowned_updates = 0
        self._when_saved: object = None
        self._restored_rates: dict[int, Any] = {}

    @staticmethod
    def on(optimizer: Any) -> "Link | None":
        """The last link that was attached to it, even if that is detached by now."""
        try:
            return _links.get(optimizers.innermost(optimizer))
        except TypeError:
            return None

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def inner(self) -> Any:
        """The optimizer that really steps, as far as that is known."""
        return self._inner() or self.optimizer

    @property
    def numbers(self) -> range:
        """The numbers of its groups in the assignment."""
        return range(self._first, self._first + len(self._members))

    @property
    def tensor_ids(self) -> set[int]:
        return set(map(id, self._tensors.values()))

    # The groups

    def is_bound(self) -> bool:
        """Whether the optimizer still has the very groups that are written to."""
        groups = self._optimizer().param_groups
        # The general test costs a tenth of a whole step, and most optimizers have one group.
        if self._only_member is not None:
            return len(groups) == 1 and groups[0] is self._only_member
        return len(groups) == len(self._members) and all(map(is_, groups, self._members))

    def seen(self, optimizer: Any) -> list[Seen]:
        """The present groups of `optimizer`, each traced back to the one that it was."""
        groups, members = optimizer.param_groups, self._members
        # A load replaces every group, and keeps its list of parameters.
        by_params = {id(group["params"]): i for i, group in enumerate(members)}
        by_group = {id(group): i for i, group in enumerate(members)}
        origins = [by_group.get(id(g), by_params.get(id(g["params"]))) for g in groups]
        if groups is not self._list and all(origin is None for origin in origins):
            origins = [i if i < len(members) else None for i in range(len(groups))]
        traced = zip(groups, origins, strict=True)
        loaded = any(i is not None and id(group) not in by_group for group, i in traced)
        return [
            Seen(group, optimizer, None if i is None else self._first + i, loaded)
            for group, i in zip(groups, origins, strict=True)
        ]

    def heritage(self) -> Heritage:
        """What the groups were built with, which an earlier scheduler's link may know."""
        optimizer, older = self.optimizer, Link.on(self.optimizer)
        if older and not older.assignment.doubt:
            seen, clock = older.seen(optimizer), older.clock
            if not seen[0].loaded and any(one.origin is not None for one in seen):
                self._restored_rates = older._restored_rates
                built, readings = guesses.inherit(
                    older.assignment, seen, clock.position, clock.nearby
                )
                restored = clock.start == "restored"
                return Heritage(built, restored, older.assignment, len(older.numbers), readings)
        if restored := optimizers.looks_restored(optimizer):
            self.note_restored_rates(None)
        return Heritage([Seen(group, optimizer) for group in self._members], restored)

    def bind(
        self, assignment: Assignment, first: int, taken: set[int], judged: bool = False
    ) -> None:
        """Drive the present groups as those from number `first` on, and write their values.

        `taken` has the tensors that some group is driven through, as no two can share one.
        """
        optimizer = self.optimizer
        seen = self.seen(optimizer)
        if seen[0].loaded and not judged:  # A wrapper's load fires no hook on the one inside it.
            self._judge_load()
        moved = {
            one.origin - self._first: i for i, one in enumerate(seen) if one.origin is not None
        }
        self._tensors = {
            (name, moved[i]): t for (name, i), t in self._tensors.items() if i in moved
        }
        self.assignment, self._first = assignment, first
        self._list, self._members = optimizer.param_groups, [one.group for one in seen]
        self._only_member = self._members[0] if len(seen) == 1 else None
        self.on_cuda = optimizers.uses_cuda(optimizer)
        self._driven = self._targets(taken) if self.attached and not assignment.doubt else []
        self.writer = Writer(self._members[0], self._driven)
        self.writer.write(self.clock.position)

    def _targets(self, taken: set[int]) -> list[Target]:
        plan, targets = self.assignment.plan, []
        for i, (number, group) in enumerate(zip(self.numbers, self._members, strict=True)):
            if "lr" not in plan.tracks or plan.of_group("lr", number)[0]:
                group["initial_lr"] = self.assignment.bases[number]
            offered = settings(group)
            for name in filter(offered.__contains__, plan.tracks):
                schedule, scale = plan.of_group(name, number)
                if schedule is None:
                    continue
                if torch.is_tensor(value := offered[name]) and (name, i) not in self._tensors:
                    self._tensors[name, i] = value.clone() if id(value) in taken else value
                    taken.add(id(self._tensors[name, i]))
                    self._spare_the_default(value, self.assignment.bases[number])
                targets.append(Target(group, name, schedule, scale, self._tensors.get((name, i))))
        return targets

    def _spare_the_default(self, tensor: torch.Tensor, base: float) -> None:
        """Filling the optimizer's default rate would change what a group that is added gets."""
        defaults = getattr(self.optimizer, "defaults", {})
        if defaults.get("lr") is tensor:
            defaults["lr"] = torch.full_like(tensor, base)

    # Loads

    def _judge_load(self) -> None:
        """Tell the clock if the state that the optimizer has loaded is from another update.

        It need not be: Accelerate, for one, loads an optimizer's own state back into it.
        """
        pairs = zip(self.optimizer.param_groups, self._members, strict=False)
        moved = any(differs(new["lr"], old["lr"]) for new, old in pairs)
        if not moved and self._when_saved == self._moment():
            return
        self.note_restored_rates(self.assignment)
        if moved or self.clock.reached or optimizers.has_history(self.inner):
            self.clock.optimizer_restored()

    def note_restored_rates(self, ours: Assignment | None) -> None:
        """Keep the rates that came with the optimizer's state and are not ours, to check later."""
        rates = (group["lr"] for group in self.optimizer.param_groups)
        self._restored_rates = {
            i: rate.clone() if torch.is_tensor(rate) else rate
            for i, (number, rate) in enumerate(zip(self.numbers, rates, strict=False))
            if not ours or differs(rate, ours.rate(number, self.clock.position))
        }

    def take_restored_rates(self) -> list[Any]:
        rates, self._restored_rates = self._restored_rates, {}
        return [rates.get(i) for i in range(len(self._members))]

    def _moment(self) -> object:
        return self.clock.updates, optimizers.glimpse(self.inner)

    def _before_save(self, optimizer: Any) -> None:
        self._when_saved = self._moment()
        if owner := self.owner():
            # An added group is saved with its base rate. If that fails, the next update says why.
            with contextlib.suppress(ScheduleError):
                owner._follow_groups()

    def _after_load(self, optimizer: Any) -> None:
        if owner := self.owner():
            self._rejoin(optimizer)
            self._judge_load()
            owner._follow_groups()

    def _rejoin(self, stepping: Any) -> bool:
        """A load parts two optimizers that shared their groups. Take the stepping one's."""
        if stepping is optimizers.innermost(self.optimizer):
            return False
        groups, theirs = self.optimizer.param_groups, stepping.param_groups
        if len(theirs) != len(groups):
            by_params = {id(group["params"]): group for group in theirs}
            theirs = [by_params.get(id(group["params"]), group) for group in groups]
        if all(map(is_, groups, theirs)):
            return False
        groups[:], self._list = theirs, []  # As after any load, they are the old groups in order.
        return True

    # Updates

    def attach(self, watch_updates: bool) -> bool:
        """Set the hooks. Returns whether they will see updates."""
        if (older := Link.on(self.optimizer)) and older.attached:
            (older.owner() or older).detach()
        self.attached, hookable = True, optimizers.has_hooks(inner := self.inner)
        if hookable:
            self._hook(inner, watch_updates)
        elif hasattr(inner, "__weakref__"):
            _links[inner] = self
        if hookable and watch_updates:
            self._searching = True
            _search.begin(self)
        return hookable and watch_updates

    def detach(self) -> None:
        self.attached = False
        self._end_search()
        while self._hooks:
            self._hooks.pop().remove()

    def _hook(self, optimizer: Any, watch_updates: bool) -> None:
        _links[optimizer] = self
        self._hooks.append(optimizer.register_state_dict_pre_hook(self._before_save))
        self._hooks.append(optimizer.register_load_state_dict_post_hook(self._after_load))
        if watch_updates:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def consider(self, stepping: Any) -> None:
        """Watch another optimizer too, if it steps these groups in place of ours."""
        inner, ours = self.inner, self.optimizer
        # ZeRO 3 puts its own partitions into the groups. After a load, they are all that is shared.
        partitioned = optimizers.first_weight(ours.param_groups) != self._first_weight
        if (
            (
                optimizers.shares_groups(stepping, ours)
                or (partitioned and optimizers.shares_weights(stepping, ours))
            )
            and not (stepping in _links and _links[stepping].attached)
            # A wrapper around ours may step more often than it updates.
            and not any(held is inner for held in optimizers.attributes(stepping))
        ):
            self._hook(stepping, watch_updates=True)
            self._inner = weakref.ref(stepping)

    def _end_search(self) -> None:
        if self._searching:
            self._searching = False
            _search.end(self)

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._before_step, optimizer, args, kwargs)
            return
        self._updating = None
        if not (owner := self.owner()):
            self._end_search()
            self._unowned_updates += 1
            if self._unowned_updates == 2:
                self._advice.updates_without_a_scheduler(self.clock, optimizer)
            return
        if self.on_cuda and torch.cuda.is_current_stream_capturing():
            self.clock.count_calls()  # Replaying a CUDA graph fires no hook.
            if not all(one.tensor is not None and one.tensor.is_cuda for one in self._driven):
                self._advice.captured_a_number()
        groups = optimizer.param_groups
        weights = optimizers.first_weight(groups)
        usual = (
            groups[0]["lr"] is self.writer.first_rate and not self._searching and self.is_bound()
        )
        if (usual and self.clock.expects(weights)) or self._prepare(owner, optimizer, args, kwargs):
            self._updating = weights

    def _prepare(self, owner: Owner, optimizer: Any, args: Any, kwargs: Any) -> bool:
        """Get ready for a step that is out of the ordinary. Returns whether it is an update."""
        if self.clock.mode == "calls" or skips_this_step(optimizer, args, kwargs):
            return False
        if optimizer.param_groups[0]["lr"] is not self.writer.first_rate and (
            not self._is_a_share() and optimizers.is_dummy_step(optimizer)
        ):
            return False  # Writing a rate now would change the weights.
        self._end_search()
        if self._rejoin(optimizer) and self.clock.debt == "due":
            # ZeRO shows a load one group at a time, and it was judged at the first of them.
            self.bind(self.assignment, self._first, self.tensor_ids, judged=True)
        if not self._is_a_share():
            owner._follow_groups()
        self.on_cuda = optimizers.uses_cuda(optimizer)
        owner._update_begins(optimizers.first_weight(optimizer.param_groups))
        return True

    def _is_a_share(self) -> bool:
        """ZeRO steps one group at a time, by giving the optimizer a list of that one alone."""
        groups = self.optimizer.param_groups
        known = set(map(id, self._members))
        return len(groups) < len(known) and groups is not self._list and id(groups[0]) in known

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._after_step, optimizer, args, kwargs)
        elif self._updating is not None and not skips_this_step(optimizer, args, kwargs):
            self.clock.update_ends(self._updating)

    def look_at_the_update(self) -> None:
        """Look for what can go wrong in an update that has just been applied."""
        if self.writer.reached_zero:
            self.writer.forget_zero()
            self._advice.after_a_rate_of_zero(self.inner)
        if self._advice.watches_a_cap(self.inner):
            rates = (self.assignment.rate(i, self.clock.position) for i in self.numbers)
            self._advice.after_a_capped_update(self.inner, rates)

    def refuse_capture(self, method: str) -> None:
        if self.on_cuda and torch.cuda.is_current_stream_capturing():
            raise ScheduleError(
                f"scheduler.{method}() was called while a CUDA graph is being captured, so every "
                "replay would write this same rate. Capture optimizer.step() without it, and call "
                "scheduler.step() after each replay"
            )


class _Search:
    """Finds the optimizer that really steps, for links that have seen no update yet.

    Accelerate swaps the user's optimizer for DeepSpeed's, and a wrapper may keep its inner one
    under any name. Both hold the same groups, and torch's hook on all optimizers shows them.
    That hook is set only while some link is looking.
    """

    def __init__(self) -> None:
        self._links: list[weakref.ref[Link]] = []
        self._hook: Any = None

    def begin(self, link: Link) -> None:
        self._links = [*map(weakref.ref, self._looking()), weakref.ref(link)]
        self._hook = self._hook or register_optimizer_step_pre_hook(self._before_any_step)

    def end(self, link: Link) -> None:
        self._links = [weakref.ref(other) for other in self._looking() if other is not link]
        if self._hook and not self._links:
            self._hook.remove()
            self._hook = None

    def _looking(self) -> list[Link]:
        return [link for ref in self._links if (link := ref()) and link.owner()]

    def _before_any_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._before_any_step, optimizer, args, kwargs)
            return
        for link in self._looking():
            link.consider(optimizer)


_search = _Search()


def _weakly(optimizer: Any) -> Callable[[], Any]:
    # One that cannot be held weakly has no hooks either, so it makes no cycle.
    return weakref.ref(optimizer) if hasattr(optimizer, "__weakref__") else lambda: optimizer
