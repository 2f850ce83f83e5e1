"""A scheduler's tie to one optimizer, through whose hooks it sees the updates and the loads.

The clock needs to know when the weights were really updated, and when the optimizer was restored.
torch's hooks report both, but they also fire for events that are neither: a step that a fused
optimizer skips after an overflow, the dummy step of a distributed checkpoint, or an optimizer that
loads its own state back. A link filters those out, and passes the rest on to the clock.

The hooks keep the link alive, and the link holds both the optimizer and the scheduler weakly. So
no reference cycle keeps the optimizer's state in memory, and a link outlives a scheduler that was
thrown away. It can then warn of that, and tell the next scheduler what the groups were built with.
"""

import contextlib
import weakref
from typing import Any, Protocol

import torch

from lrsched.backends.torch import guesses, optimizers
from lrsched.backends.torch.advice import Advice
from lrsched.backends.torch.binding import Binding, weakly
from lrsched.backends.torch.clock import Clock
from lrsched.backends.torch.groups import Assignment
from lrsched.backends.torch.guesses import Heritage, Seen
from lrsched.backends.torch.hooks import search, untraced
from lrsched.backends.torch.optimizers import differs, first_weight, skips_this_step
from lrsched.errors import ScheduleError


class Owner(Protocol):
    """The scheduler, as its links need it."""

    def _follow_groups(self) -> None: ...
    def _update_begins(self, weights: int) -> None: ...
    def detach(self) -> None: ...


_links: "weakref.WeakKeyDictionary[Any, Link]" = weakref.WeakKeyDictionary()


class Link:
    def __init__(self, binding: Binding, owner: Owner, clock: Clock, advice: Advice) -> None:
        self.binding, optimizer = binding, binding.optimizer()
        self.attached = False
        self.on_cuda = optimizers.uses_cuda(optimizer)
        self._owner, self._clock, self._advice = weakref.ref(owner), clock, advice
        self._inner = weakly(optimizers.innermost(optimizer))
        self._hooks: list[Any] = []
        self._searching = False  # No update has been seen, so another optimizer may make them.
        self._built_on = first_weight(optimizer.param_groups)
        self._updating: int | None = None  # The weights of the update that is under way.
        self._unowned_updates = 0
        self._as_built = False  # The base rates were read before the optimizer loaded any state.
        self._when_saved: object = None  # `_moment()` when the optimizer's state was last saved.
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
        return self.binding.optimizer()

    @property
    def inner(self) -> Any:
        """The optimizer that really steps, as far as that is known."""
        return self._inner() or self.optimizer

    def is_owned(self) -> bool:
        return self._owner() is not None

    # Taking hold of the optimizer

    def heritage(self) -> Heritage:
        """What the groups were built with, which an earlier scheduler's link may know."""
        optimizer, older = self.optimizer, Link.on(self.optimizer)
        if self._rejoin(self.inner):
            self.binding.start_anew()
        if older and not older.binding.assignment.doubt:
            past, clock = older.binding.assignment, older._clock
            seen = older.binding.seen(optimizer)
            if not seen[0].loaded and any(one.origin is not None for one in seen):
                self._restored_rates = older._restored_rates
                built, readings = guesses.inherit(past, seen, clock)
                share = len(older.binding.numbers)
                self._as_built, restored = older._as_built, clock.start == "restored"
                return Heritage(built, restored, past, share, readings, self._as_built)
        if restored := optimizers.looks_restored(optimizer):
            self.note_restored_rates(None)
        self._as_built = not restored
        return Heritage([Seen(group, optimizer) for group in optimizer.param_groups], restored)

    def attach(self, watch_updates: bool) -> bool:
        """Set the hooks, in place of an earlier scheduler's. Returns whether they see updates."""
        if (older := Link.on(self.optimizer)) and older.attached:
            (older._owner() or older).detach()
        self.attached, hookable = True, optimizers.has_hooks(inner := self.inner)
        if hookable:
            self._hook(inner, watch_updates)
        elif hasattr(inner, "__weakref__"):
            _links[inner] = self
        self._searching = hookable and watch_updates
        if self._searching:
            search.begin(self)
        return self._searching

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
        ours, inner = self.optimizer, self.inner
        if stepping in _links and _links[stepping].attached:
            return
        if any(held is inner for held in optimizers.attributes(stepping)):
            return  # It wraps ours, and may be stepped more often than it updates the weights.
        # DeepSpeed's ZeRO 3 replaces the weights in the groups by its own partitions. After a load,
        # the two optimizers share no group, and only those partitions show the connection.
        partitioned = first_weight(ours.param_groups) != self._built_on
        if optimizers.shares_groups(stepping, ours) or (
            partitioned and optimizers.shares_weights(stepping, ours)
        ):
            self._hook(stepping, watch_updates=True)
            self._inner = weakref.ref(stepping)

    def _end_search(self) -> None:
        if self._searching:
            self._searching = False
            search.end(self)

    def bind(self, assignment: Assignment, first: int, taken: set[int]) -> None:
        """Drive the present groups by this assignment from now on, and write their values."""
        if self.binding.seen(self.optimizer)[0].loaded:  # A wrapper's load fires no hook of ours.
            self._judge_load()
        self.binding.use(assignment, first, taken, self.attached and not assignment.doubt)
        self.binding.writer.write(self._clock.position)
        self.on_cuda = optimizers.uses_cuda(self.optimizer)

    # Loads

    def _before_save(self, optimizer: Any) -> None:
        self._when_saved = self._moment()
        if owner := self._owner():
            # Give a newly added group its `initial_lr` before it is saved. An error must not cost
            # the user the checkpoint, and the next update raises it again.
            with contextlib.suppress(ScheduleError):
                owner._follow_groups()

    def _after_load(self, optimizer: Any) -> None:
        if owner := self._owner():
            self._rejoin(optimizer)
            self._judge_load()
            owner._follow_groups()

    def _rejoin(self, stepping: Any) -> bool:
        """Share groups again with the optimizer that steps, after a load has replaced its own."""
        ours = self.optimizer
        if stepping is ours:
            return False
        if stepping is optimizers.innermost(ours) and not optimizers.shares_groups(stepping, ours):
            return False  # It has groups of its own, which its wrapper keeps in step.
        return self.binding.rejoin(stepping)

    def _judge_load(self) -> None:
        """Tell the clock if the state that the optimizer has loaded is from another update.

        It need not be: Accelerate, for one, loads an optimizer's own state back into it.
        """
        moved = self.binding.rates_have_moved()
        if not moved and self._when_saved == self._moment():
            return
        self.note_restored_rates(self.binding.assignment)
        if moved or self._clock.reached or optimizers.has_history(self.inner):
            self._clock.optimizer_restored()

    def _moment(self) -> object:
        """A mark of the run's present state, by which a load of that same state is recognised."""
        return self._clock.updates, optimizers.glimpse(self.inner)

    def note_restored_rates(self, ours: Assignment | None) -> None:
        """Keep the rates that came with the optimizer's state and are not ours, to check later."""
        rates = (group["lr"] for group in self.optimizer.param_groups)
        self._restored_rates = {
            i: optimizers.copied(rate)
            for i, (number, rate) in enumerate(zip(self.binding.numbers, rates, strict=False))
            if not ours or differs(rate, ours.rate(number, self._clock.position))
        }

    def take_restored_rates(self) -> list[Any]:
        rates, self._restored_rates = self._restored_rates, {}
        return list(map(rates.get, range(len(self.binding.numbers))))

    # Updates

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._before_step, optimizer, args, kwargs)
            return
        owner, binding, self._updating = self._owner(), self.binding, None
        if owner is None:
            self._end_search()
            self._unowned_updates += 1
            if self._unowned_updates == 2:
                self._advice.updates_without_a_scheduler(self._clock, optimizer)
            return
        if self.on_cuda and torch.cuda.is_current_stream_capturing():
            self._clock.count_calls()  # Replaying a CUDA graph fires no hook.
            if not binding.is_all_cuda_tensors:
                self._advice.captured_a_number()
        groups = optimizer.param_groups
        weights = first_weight(groups)
        # Nearly every update passes these cheap tests, and so skips `_prepare`.
        if (
            groups[0]["lr"] is binding.writer.first_rate
            and not self._searching
            and binding.is_current()
            and self._clock.expects(weights)
        ) or self._prepare(owner, optimizer, args, kwargs):
            self._updating = weights

    def _prepare(self, owner: Owner, optimizer: Any, args: Any, kwargs: Any) -> bool:
        """Get ready for a step that is out of the ordinary. Returns whether it is an update."""
        binding, groups = self.binding, optimizer.param_groups
        if self._clock.mode == "calls" or skips_this_step(optimizer, args, kwargs):
            return False
        share = binding.is_a_share()
        rewritten = groups[0]["lr"] is not binding.writer.first_rate
        if rewritten and not share and optimizers.is_dummy_step(optimizer):
            return False  # Writing a rate now would change the weights.
        self._end_search()
        if self._rejoin(optimizer) and self._clock.debt == "due":
            # ZeRO steps one group at a time, so each reloaded group appears in a step of its own.
            # The load was judged at the first of them, and the others only need their rates.
            binding.use(binding.assignment, binding.numbers.start, binding.tensor_ids, active=True)
            binding.writer.write(self._clock.position)
        if not share:
            owner._follow_groups()
        self.on_cuda = optimizers.uses_cuda(optimizer)
        owner._update_begins(first_weight(groups))
        return True

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            untraced(self._after_step, optimizer, args, kwargs)
        elif self._updating is not None and not skips_this_step(optimizer, args, kwargs):
            self._clock.update_ends(self._updating)

    def look_at_the_update(self) -> None:
        """Look for what can go wrong in an update that has just been applied."""
        binding = self.binding
        if binding.writer.reached_zero:
            binding.writer.forget_zero()
            self._advice.after_a_rate_of_zero(self.inner)
        if self._advice.watches_a_cap(self.inner):
            rates = (binding.assignment.rate(i, self._clock.position) for i in binding.numbers)
            self._advice.after_a_capped_update(self.inner, rates)

    def refuse_capture(self, method: str) -> None:
        if self.on_cuda and torch.cuda.is_current_stream_capturing():
            raise ScheduleError(
                f"scheduler.{method}() was called while a CUDA graph is being captured, so every "
                "replay would write this same rate. Capture optimizer.step() without it, and call "
                "scheduler.step() after each replay"
            )
