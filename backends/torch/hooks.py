"""The hooks that see one optimizer's updates and loads, and keep track of its groups.

torch's hooks also fire for events that are neither: a step that a fused optimizer skips after an
overflow, the dummy step of a distributed checkpoint, or an optimizer that loads its own state back.
Those are filtered out. A load replaces each group with a new dict, so the present groups are traced
back to the ones that were written to.

The optimizer keeps its `Hooks` alive, and they hold it and the driver weakly. So no reference
cycle keeps its state in memory, and the next scheduler can ask what the groups were built with.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lrsched.backends.torch import optimizers
from lrsched.backends.torch.clock import UpdateCounter
from lrsched.backends.torch.groups import Assignment, GroupRecord, LiveGroup, base_rate
from lrsched.backends.torch.optimizers import Group, differs, first_weight, skips_this_step
from lrsched.backends.torch.writer import Target, Writer, settings
from lrsched.errors import ScheduleError, shown
from lrsched.ir.schedule import lowered

# Calls a function outside torch.compile. If our hooks were traced, the position would become a
# constant of the graph, and each update would compile anew. Each caller has to spell out
# `torch.compiler.is_dynamo_compiling()` itself: Dynamo skips a frame that does not mention torch,
# and would then trace the frames below it.
untraced: Callable[..., Any] = torch.compiler.disable(  # type: ignore[no-untyped-call]
    lambda function, *args: function(*args)
)
_latest: "weakref.WeakKeyDictionary[Any, Hooks]" = weakref.WeakKeyDictionary()
_searching: "weakref.WeakSet[Hooks]" = weakref.WeakSet()  # Those that have seen no update yet.
_on_all_optimizers: list[Any] = []  # The handle of the hook that they share.


class Hooks:
    assignment: Assignment

    def __init__(
        self, optimizer: Any, driver: Any, clock: UpdateCounter, outer_groups: list[Group]
    ) -> None:
        """`outer_groups` are a container's own, whose rate it may copy to its members."""
        self.optimizer, self.inner = _weakly(optimizer), _weakly(optimizers.innermost(optimizer))
        self.driver, self.clock, self._outer_groups = weakref.ref(driver), clock, outer_groups
        self.writer, self._list = Writer(optimizer.param_groups, []), optimizer.param_groups
        self.numbers, self.multiplier = range(len(self._list)), 1.0
        self.tensors: dict[tuple[str, int | None], torch.Tensor] = {}
        self.restored_rates: list[Any] = []  # What a load brought, until an update has checked it.
        self.is_attached = self.on_cuda = self._is_update = self._searches = False
        self._handles: list[Any] = []
        self._built_on = first_weight(self._list)
        self._when_saved: object = None
        self._saved_at = 0  # The position whose rates that save holds.
        self._kept: list[tuple[torch.Tensor, torch.Tensor]] = []

    @staticmethod
    def on(optimizer: Any) -> "Hooks | None":
        """The last ones that were attached to it, even if they are detached by now."""
        inner = optimizers.innermost(optimizer)
        return _latest.get(inner) if hasattr(inner, "__weakref__") else None

    def earlier(self) -> "Hooks | None":
        """An earlier scheduler's hooks, if the groups are still the ones that those wrote to."""
        optimizer, older = self.optimizer(), Hooks.on(self.optimizer())
        self.reshare_groups()
        if older is None or older.assignment.problem or older.was_loaded(optimizer):
            return None
        unlike = (differs(g["lr"], base_rate(g)) for g in optimizer.param_groups)
        is_taken_over = older.rates_have_moved(optimizer) and any(unlike)
        is_known = any(one.origin is not None for one in older.live(optimizer))
        return older if is_known and not is_taken_over else None

    def read(self, older: "Hooks | None") -> list[GroupRecord]:
        """What the groups were built with. Tell the clock if the optimizer has a past."""
        optimizer, rates = self.optimizer(), optimizers.rates_of(self.optimizer())
        records = [GroupRecord(base_rate(group)) for group in optimizer.param_groups]
        if older is None:
            if optimizers.has_a_past(optimizer):
                self.restored_rates = rates
                self.clock.note_a_past()
            return records
        is_edited = older.multiplier != 1 or older.rates_have_moved(optimizer)
        self.restored_rates = rates if is_edited else older.restored_rates
        if older.clock.has_seen_updates or older.clock.is_restored:
            self.clock.note_a_past()
        past = older.assignment
        known = {
            i: past.records[x.origin]
            for i, x in enumerate(older.live(optimizer))
            if x.origin is not None
        }
        keeps_scales = past.spec.shared and all(records[i].base == known[i].base for i in known)
        for i, old in known.items():
            scale = old.scale if keeps_scales else None
            records[i] = GroupRecord(records[i].base, scale, old.built)
        return records

    def attach(self) -> bool:
        """Set the hooks, and return whether the optimizer takes any."""
        self.is_attached, inner = True, self.inner()
        if hasattr(inner, "__weakref__"):
            _latest[inner] = self
        if optimizers.has_hooks(inner):
            self._hook(inner)
            self._searches = True
            _searching.add(self)
            if not _on_all_optimizers:
                _on_all_optimizers.append(register_optimizer_step_pre_hook(_before_any_step))
        return bool(self._handles)

    def detach(self) -> None:
        self.is_attached = False
        self._end_search()
        while self._handles:
            self._handles.pop().remove()

    def _hook(self, optimizer: Any) -> None:
        _latest[optimizer], self.inner = self, weakref.ref(optimizer)
        self._handles += [
            optimizer.register_state_dict_pre_hook(self._before_save),
            optimizer.register_load_state_dict_post_hook(self._follow),
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def hook_if_sharing(self, stepping: Any) -> None:
        """Until the first update, look for another optimizer that steps these groups.

        Accelerate swaps in DeepSpeed's, and a wrapper may keep its inner one under any name. One
        that wraps ours is left out, as it may be stepped more often than it updates the weights.
        """
        ours, theirs = self.optimizer(), _latest.get(stepping)
        if not ours or (theirs and theirs.is_attached) or optimizers.wraps(stepping, self.inner()):
            return
        # ZeRO 3 puts its partitions into the groups. After a load, only those show the connection.
        partitioned = first_weight(ours.param_groups) != self._built_on
        if optimizers.shares_groups(stepping, ours) or (
            partitioned and optimizers.shares_weights(stepping, ours)
        ):
            self._hook(stepping)

    def _end_search(self) -> None:
        self._searches = False
        _searching.discard(self)
        if _on_all_optimizers and not any(one.driver() for one in _searching):
            _on_all_optimizers.pop().remove()

    # Groups

    def live(self, optimizer: Any) -> list[LiveGroup]:
        """The present groups of `optimizer`, each traced back to the one that it was."""
        groups = optimizer.param_groups
        numbered = list(zip(self.numbers, self.writer.groups, strict=True))
        by_group = {id(group): number for number, group in numbered}
        # torch's own load keeps each group's list of parameters. Others keep only the order.
        by_params = {id(group["params"]): number for number, group in numbered}
        origins = [by_group.get(id(g), by_params.get(id(g["params"]))) for g in groups]
        if groups is not self._list and all(origin is None for origin in origins):
            origins[: len(self.numbers)] = self.numbers[: len(groups)]
        return [LiveGroup(g, optimizer, origin) for g, origin in zip(groups, origins, strict=True)]

    def was_loaded(self, optimizer: Any) -> bool:
        ours = set(map(id, self.writer.groups))
        return any(x.origin is not None and id(x.group) not in ours for x in self.live(optimizer))

    def reshare_groups(self) -> bool:
        """Take the groups of the optimizer that steps, if a load has replaced the shared ones."""
        ours, stepping = self.optimizer(), self.inner() or self.optimizer()
        if stepping is optimizers.innermost(ours) and not optimizers.shares_groups(stepping, ours):
            return False  # It has groups of its own, which its wrapper keeps in step.
        groups, theirs = ours.param_groups, stepping.param_groups
        if len(theirs) != len(groups):
            by_params = {id(group["params"]): group for group in theirs}
            theirs = [by_params.get(id(group["params"]), group) for group in groups]
        if all(map(is_, groups, theirs)):
            return False
        groups[:], self._list = theirs, []  # As after any load, they are the old groups in order.
        return True

    def bind(self, assignment: Assignment, multiplier: float, first: int, taken: set[int]) -> None:
        """Drive the present groups, which are numbered from `first`, and write their values.

        `taken` has the tensors that some group is driven through, as no two can share one.
        """
        optimizer, plan, targets = self.optimizer(), assignment.plan, []
        tensors: dict[tuple[str, int | None], torch.Tensor] = {}
        driven = self.live(optimizer) if self.is_attached and not assignment.problem else ()
        for number, (group, _, origin) in enumerate(driven, first):
            record, offered = assignment.records[number], settings(group)
            if "lr" not in plan.tracks or assignment.rate_schedules[number][0]:
                group["initial_lr"] = record.base
            for name in filter(offered.__contains__, plan.tracks):
                schedule, scale = plan.of_group(name, number)
                if schedule is None:
                    continue
                tensor = self.tensors.get((name, origin))
                if tensor is None and torch.is_tensor(offered[name]):
                    tensor = _tensor_to_fill(offered[name], optimizer, record, taken)
                if tensor is not None:
                    tensors[name, number] = tensor
                scale *= multiplier if name == "lr" else 1
                targets.append(Target(group, name, schedule, scale, tensor))
        rates = [one for one in targets if one.name == "lr"][:1]
        targets += [one._replace(group=g, tensor=None) for one in rates for g in self._outer_groups]
        self.assignment, self.multiplier, self.tensors = assignment, multiplier, tensors
        self._list, self.on_cuda = optimizer.param_groups, optimizers.uses_cuda(optimizer)
        self.numbers = range(first, first + len(self._list))
        self.writer = Writer(self._list, targets)
        self.writer.write(self.clock.position)

    def foreign_write(self) -> str | None:
        """The error for a scheduled value that something else has changed."""
        if not (found := self.writer.foreign_value()) or self.was_loaded(self.optimizer()):
            return None
        return (
            f"something else has set {found[0]} to {shown(found[1])}, where the schedule had put "
            f"{found[2]:g}. To change the rate, call scheduler.rescale(factor) in place of that "
            "write, or pass plateau=lrsched.Plateau(...) in place of ReduceLROnPlateau. To hand "
            "the optimizer over, call scheduler.detach() first"
        )

    # Saves and loads

    def _before_save(self, optimizer: Any) -> None:
        self._follow(optimizer)  # A new group gets its `initial_lr` before it is saved.
        self._when_saved = self.clock.updates, optimizers.fingerprint(optimizer)
        self._saved_at = self.clock.position

    def _follow(self, optimizer: Any) -> None:
        # An error must not cost the user a checkpoint, and the next update raises it again.
        with contextlib.suppress(ScheduleError):
            if driver := self.driver():
                self.reshare_groups()
                driver.follow_groups()

    def note_a_load(self) -> None:
        """Tell the clock if the optimizer has loaded a state from another update.

        It need not be one: Accelerate, for one, loads an optimizer's own state back into it.
        """
        optimizer, clock = self.optimizer(), self.clock
        if not (self.is_attached and self.was_loaded(optimizer)):
            return
        inner = self.inner() or optimizer
        is_own = self._when_saved == (clock.updates, optimizers.fingerprint(inner))
        if is_own and not self.rates_have_moved(optimizer, self._saved_at):
            return
        if self.rates_have_moved(optimizer) or clock.updates or optimizers.has_a_past(inner):
            self.restored_rates = optimizers.rates_of(optimizer)
            clock.note_a_past()

    def rates_have_moved(self, optimizer: Any, k: int | None = None) -> bool:
        """Whether its groups hold other rates than those of `k`, or else of the position."""
        ours = self._rates(self.clock.position if k is None else k)
        pairs = ((group["lr"], ours.get(origin)) for group, _, origin in self.live(optimizer))
        return any(own is not None and differs(rate, own) for rate, own in pairs)

    def _rates(self, k: int) -> dict[int | None, float | None]:
        plan = self.assignment.plan
        return {number: plan.rate(number, k, self.multiplier) for number in self.numbers}

    # Updates

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any, compiled: bool = False) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._before_step, optimizer, args, kwargs, True)
            return
        clock, writer, self._is_update = self.clock, self.writer, False
        if self.on_cuda and torch.cuda.is_current_stream_capturing():
            self._begin_capture(optimizer)
            return
        # Nearly every update passes these cheap tests, and so skips `_prepare`.
        usual = clock.has_counted and not clock.is_starting and not self._searches
        if (usual and writer.is_intact(optimizer.param_groups)) or self._prepare(
            optimizer, args, kwargs
        ):
            self._is_update, self._kept = True, []
            if self.writer.has_a_zero_rate:
                # An update at rate 0 changes no weight, so putting them back undoes only the NaN.
                at_zero = self._dividing(optimizer, compiled, self.clock.position)
                weights = (p.detach() for group in at_zero for p in group["params"])
                self._kept = [(weight, weight.clone()) for weight in weights]

    def _prepare(self, optimizer: Any, args: Any, kwargs: Any) -> bool:
        """Get ready for a step that is out of the ordinary. Returns whether it is an update."""
        clock, groups, ours = self.clock, optimizer.param_groups, self.writer.groups
        # DeepSpeed's ZeRO steps one group at a time, by handing the optimizer a list of that alone.
        is_shorter = groups is not self._list and len(groups) < len(ours)
        is_one_part = is_shorter and any(groups[0] is group for group in ours)
        rewritten = groups[0]["lr"] is not self.writer.first_rate and not is_one_part
        if skips_this_step(optimizer, args, kwargs) or (
            rewritten and optimizers.is_dummy_step(optimizer)
        ):
            return False
        self._end_search()
        if self.reshare_groups() and clock.uncounted:
            # Each reloaded group shows in a step of its own. The first has been checked for all.
            self.bind(self.assignment, self.multiplier, self.numbers.start, set())
        driver, is_missed = self.driver(), clock.repeats((id(self), first_weight(groups)))
        foreign, is_handed_over = self.foreign_write(), optimizers.has_stock_scheduler(optimizer)
        # After a missed call or beside a stock scheduler, the writer may have taken over for good.
        if foreign and driver and not (is_missed or is_handed_over):
            raise ScheduleError(foreign)
        # Lightning drops the scheduler when its own takes over, also on a resume.
        is_left = foreign or (not driver and (is_handed_over or self.rates_have_moved(optimizer)))
        if is_missed and not (clock.has_counted or clock.counts_calls or is_left):
            raise ScheduleError(
                "a second update has come with no scheduler.step() after the first. Keep the "
                'scheduler, and call its step() after each update (in Lightning, interval="step"). '
                'To step once per epoch, pass clock="calls" and give the lengths in epochs. If '
                "another scheduler has taken over, call scheduler.detach()"
            )
        if driver and not (foreign or is_one_part):
            driver.follow_groups()
        if driver:
            driver.start(is_update=True)
        if not foreign:
            self.writer.write(clock.position)
        self.on_cuda = optimizers.uses_cuda(optimizer)
        return True

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._after_step, optimizer, args, kwargs)
        elif self._is_update:
            self._is_update = False  # A subclass's step and its parent's both have the hooks.
            while self._kept:
                weight, before = self._kept.pop()
                weight.copy_(before)
            if self.clock.counts_calls or not skips_this_step(optimizer, args, kwargs):
                self.clock.mark((id(self), first_weight(optimizer.param_groups)))

    def _dividing(self, optimizer: Any, compiled: bool, k: int) -> Sequence[Group]:
        """The groups in which update `k` would divide by a rate of 0."""
        rates = self._rates(k).values()
        at_zero = (g for g, rate in zip(self.writer.groups, rates, strict=True) if rate == 0)
        return [g for g in at_zero if optimizers.divides_by_rate(optimizer, g, compiled)]

    def _begin_capture(self, optimizer: Any) -> None:
        """Replaying a CUDA graph fires no hook, so from here on each call counts."""
        if not all(tensor is not None and tensor.is_cuda for tensor in self.writer.tensors):
            raise ScheduleError(
                "a CUDA graph is capturing a scheduled value that is not a CUDA tensor, and would "
                "replay it for ever; build the optimizer with lr=torch.tensor(peak, device='cuda')"
            )
        for schedule in {one for one, _ in self.assignment.rate_schedules if one}:
            for k in (self.clock.updates, *lowered(schedule).pieces.starts):
                is_ahead = self.clock.updates <= k < (schedule.total or k + 1)
                if is_ahead and self._dividing(optimizer, False, k):
                    raise ScheduleError(
                        f"update {k} has the rate 0, at which a replay of single-tensor Adam would "
                        "put NaN into the weights; build it with fused=True or foreach=True"
                    )
        self.clock.counts_calls = True


def _tensor_to_fill(
    value: torch.Tensor, optimizer: Any, record: GroupRecord, taken: set[int]
) -> torch.Tensor:
    """The tensor to fill for a group. It is not the optimizer's default, which later groups get."""
    is_default = getattr(optimizer, "defaults", {}).get("lr") is value
    if is_default and not record.is_added:
        optimizer.defaults["lr"] = torch.full_like(value, record.base)
    tensor = value.clone() if id(value) in taken or (is_default and record.is_added) else value
    taken.add(id(tensor))
    return tensor


def _before_any_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_dynamo_compiling():
        untraced(_before_any_step, optimizer, args, kwargs)
        return
    for hooks in list(_searching):
        hooks.hook_if_sharing(optimizer)


def _weakly(optimizer: Any) -> Callable[[], Any]:
    # One that cannot be held weakly has no hooks either, so it makes no cycle.
    return weakref.ref(optimizer) if hasattr(optimizer, "__weakref__") else lambda: optimizer
