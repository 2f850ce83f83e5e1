"""Update k applies s(k), however the loop calls `step()`. An unexpected warning fails any test."""

import copy
import gc
import inspect
import itertools
import pickle
import re
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch._dynamo import lookup_backend
from torch.optim.lr_scheduler import LambdaLR, SequentialLR

import lrsched
from lrsched import ScheduleError, ScheduleWarning, to_torch
from tests.backends.torch_rig import TENTHS, adam, rates, refused, sgd, train, update, weight


@contextmanager
def one_warning(pattern):
    with pytest.warns(ScheduleWarning) as seen:
        yield
    [warning] = [w for w in seen if issubclass(w.category, ScheduleWarning)]
    assert re.search(pattern, str(warning.message)), warning.message


def test_it_is_a_working_lambda_lr():
    optimizer, s = sgd(0.5, 0.05), lrsched.warmup_cosine(0.5, 20, 4)
    scheduler = to_torch(s, optimizer)
    assert train(optimizer, scheduler, 20) == [[r, 0.1 * r] for r in rates(s, 0, 20)]
    with one_warning("ended at rate 0 after 20 updates.*total"):
        assert train(optimizer, scheduler, 5) == [[0, 0]] * 5
    scheduler.last_epoch = 2
    assert isinstance(scheduler, LambdaLR)
    assert scheduler.get_last_lr() == scheduler.get_lr() == [0.25, 0.025]
    assert (scheduler.base_lrs, scheduler.lr_lambdas[1](2)) == ([0.5, 0.05], 0.5)
    assert (scheduler.last_epoch, scheduler.schedule) == (2, s)
    assert "position=2" in repr(scheduler)


def test_last_and_next_rate():
    optimizer = sgd()
    scheduler = to_torch(TENTHS, optimizer)
    assert scheduler.last_rate() is None
    train(optimizer, scheduler, 2)
    update(optimizer)
    assert (scheduler.last_rate(), scheduler.next_rate()) == pytest.approx((0.3, 0.4))
    scheduler.step()
    assert (scheduler.last_rate(), scheduler.next_rate()) == pytest.approx((0.3, 0.4))


def test_a_call_per_micro_batch():
    optimizer, applied = sgd(), []
    scheduler = to_torch(TENTHS, optimizer)
    for i in range(1, 9):
        if i % 4 == 0:
            applied.append(update(optimizer))
        scheduler.step()
    assert (applied, scheduler.position) == ([0.1, 0.2], 2)


def test_a_call_before_each_update():
    optimizer, applied = sgd(), []
    scheduler = to_torch(TENTHS, optimizer)
    for _ in range(3):
        scheduler.step()
        applied.append(update(optimizer))
    assert applied == rates(TENTHS, 0, 3)


def test_a_call_per_epoch():
    def epochs(**options):
        optimizer, applied = sgd(), []
        scheduler = to_torch(TENTHS, optimizer, **options)
        for _ in range(2):
            applied += [update(optimizer) for _ in range(3)]
            scheduler.step()
        return applied

    for _ in range(2):  # A second trial in the same process is refused too.
        with refused('second update.*interval="step".*clock="calls"'):
            epochs()
    assert epochs(clock="calls") == [0.1] * 3 + [0.2] * 3


def test_the_refused_second_update_changes_nothing():
    optimizer = adam()
    scheduler = to_torch(TENTHS, optimizer)
    update(optimizer)
    with refused("second update"):
        update(optimizer)
    assert [(w.item(), state["step"]) for w, state in optimizer.state.items()] == [(0, 1)]
    scheduler.step()
    assert train(optimizer, scheduler, 2) == rates(TENTHS, 1, 3)


def test_a_late_call_catches_up():
    optimizer = sgd()
    scheduler = to_torch(TENTHS, optimizer)
    train(optimizer, scheduler, 1)
    with one_warning("3 updates in a row have applied the rate of update 1"):
        for first in (1, 4):
            assert [update(optimizer) for _ in range(3)] == [TENTHS(first)] * 3
            assert scheduler.state_dict()["position"] == first + 3
            scheduler.step()
    assert update(optimizer) == TENTHS(7)


@pytest.mark.parametrize("clock", ["updates", "calls"])
@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize("at_once", [False, True])
def test_torchs_recipe_for_weight_averaging(clock, rate, at_once):
    """`at_once`, SWALR writes straight after our last call, and not after another update."""
    optimizer = sgd(rate(1.0))
    scheduler = to_torch(TENTHS, optimizer, clock=clock)
    averaging = torch.optim.swa_utils.SWALR(optimizer, 0.8, 2, "linear")
    applied = train(optimizer, scheduler, 3)
    if not at_once:
        assert update(optimizer) == pytest.approx(0.4)
    averaging.step()
    applied += train(optimizer, averaging, 3)
    assert applied == pytest.approx([0.1, 0.2, 0.3, 0.6, 0.8, 0.8])


def test_a_plotting_loop():
    scheduler, seen = to_torch(TENTHS, sgd()), []
    for _ in range(300):
        seen += scheduler.get_last_lr()
        scheduler.step()
    assert seen == rates(TENTHS, 0, 300)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflows", [[0, 1, 0, 0], [1, 1, 1, 0, 0, 0]])
def test_grad_scaler(device, fused, overflows):
    w = weight(torch.float32, "cuda" if device == "gpu" else "cpu")
    optimizer = torch.optim.SGD([w], TENTHS.peak, fused=fused)
    scheduler, scaler, moves = to_torch(TENTHS, optimizer), torch.amp.GradScaler(w.device.type), []
    for overflow in overflows:
        scaler.scale(-w * (torch.inf if overflow else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        moves.append(w.item())
        w.detach().zero_()
        optimizer.zero_grad()
    applied = iter([0.1, 0.2, 0.3])
    assert moves == pytest.approx([0 if overflow else next(applied) for overflow in overflows])


def test_an_optimizer_that_is_paused_for_long_keeps_its_position():
    optimizer = sgd()
    scheduler = to_torch(TENTHS, optimizer)
    for _ in range(2):
        train(optimizer, scheduler, 1)
        for _ in range(4096):
            scheduler.step()
    with one_warning('stands at position 2.*clock="calls"'):
        for _ in range(99):
            scheduler.step()
    assert update(optimizer) == TENTHS(2)


def test_updates_that_come_to_bypass_the_optimizers_step():
    def run(**options):
        optimizer = adam()
        scheduler = to_torch(lrsched.ramp(0, 1, 256), optimizer, **options)
        without_hooks = inspect.unwrap(torch.optim.Adam.step)
        with torch.no_grad():
            return train(optimizer, scheduler, 2) + train(
                optimizer, scheduler, 198, lambda: without_hooks(optimizer)
            )

    with refused('without a call of its step.*clock="calls"'):
        run()
    assert run(clock="calls") == [k / 256 for k in range(200)]


def test_a_bypass_shows_in_a_state_that_has_no_count():
    optimizer = sgd(momentum=0.99)
    scheduler = to_torch(TENTHS, optimizer)
    train(optimizer, scheduler, 2)
    without_hooks = inspect.unwrap(torch.optim.SGD.step)
    with refused('without a call of its step.*clock="calls"'), torch.no_grad():
        train(optimizer, scheduler, 198, lambda: without_hooks(optimizer))


def test_a_state_that_is_reset_during_a_pause_is_no_bypass():
    optimizer = sgd(momentum=0.99)
    scheduler = to_torch(TENTHS, optimizer)
    train(optimizer, scheduler, 2)
    for call in range(400):
        if call == 150:
            optimizer.state.clear()
        scheduler.step()
    assert update(optimizer) == TENTHS(2)


@pytest.mark.parametrize("clock", ["updates", "calls"])
def test_the_last_rate_is_the_applied_one_wherever_a_cut_falls(clock):
    for events in itertools.product(("update", "step", "cut"), repeat=6):
        events = ["update", "step", *events]
        # A call without an update stands for one under "calls", and a missing call is late.
        unusual = ("step", "step") if clock == "calls" else ("update", "update")
        if unusual in itertools.pairwise(one for one in events if one != "cut"):
            continue
        optimizer = sgd()
        scheduler = to_torch(lrsched.ramp(1, 0, 8), optimizer, clock=clock)
        for event in events:
            if event == "update":
                applied = update(optimizer)
            elif event == "step":
                scheduler.step()
            else:
                scheduler.rescale(0.5)
            assert scheduler.last_rate() == applied, events


def test_the_last_rate_of_a_copy_that_was_cut_within_an_epoch():
    scheduler = to_torch(lrsched.constant(1), optimizer := sgd(), clock="calls")
    update(optimizer)
    scheduler.rescale(0.5)
    copied = copy.deepcopy(scheduler)
    assert (copied.last_rate(), update(copied.optimizer), copied.last_rate()) == (1, 0.5, 0.5)


def test_many_calls_for_each_update_are_no_bypass():
    optimizer, applied = adam(), []
    scheduler = to_torch(lrsched.ramp(0, 1, 64), optimizer)
    for _ in range(40):
        applied.append(update(optimizer))
        for _ in range(200):
            scheduler.step()
    assert applied == [k / 64 for k in range(40)]


def test_an_optimizer_without_hooks_counts_calls():
    class Foreign:
        __slots__ = ("param_groups",)

    optimizer = Foreign()
    optimizer.param_groups = [{"params": [], "lr": 1.0}]
    scheduler = to_torch(TENTHS, optimizer)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.2


@pytest.mark.filterwarnings("error:Dynamo does not know")
@pytest.mark.parametrize(
    ("order", "backend"),
    [("before", "aot_eager"), ("after", "inductor"), ("together", "aot_eager")],
)
def test_one_compiled_graph_for_the_whole_run(order, backend):
    torch.compiler.reset()
    optimizer, graphs = adam(torch.tensor(1.0, dtype=torch.float64)), []

    def counting(graph, inputs):
        graphs.append(lookup_backend(backend)(graph, inputs))
        return graphs[-1]

    if order == "before":
        optimizer.step = torch.compile(optimizer.step, backend=counting)
    scheduler = to_torch(TENTHS, optimizer)
    if order == "after":
        optimizer.step = torch.compile(optimizer.step, backend=counting)

    @torch.compile(backend=counting)
    def together():
        optimizer.step()
        scheduler.step()

    if order == "together":
        applied = [update(optimizer, together) for _ in range(14)]
    else:
        applied = train(optimizer, scheduler, 14)
    assert applied == pytest.approx(rates(TENTHS, 0, 14), rel=1e-15)
    assert len(graphs) == 1


def test_lbfgs_evaluates_often_and_updates_once():
    w = weight()
    optimizer, seen = torch.optim.LBFGS([w], max_iter=5), []
    scheduler = to_torch(TENTHS, optimizer)

    def closure():
        optimizer.zero_grad()
        seen.append(optimizer.param_groups[0]["lr"])
        loss = ((w - 3) ** 4).sum()
        loss.backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        scheduler.step()
    assert seen == [rate for rate in rates(TENTHS, 0, 3) for _ in range(5)]


class Sharpness(torch.optim.Optimizer):
    """Wraps as SAM does: shared groups, and a second step that alone reaches the base."""

    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})
        self.base_optimizer = torch.optim.SGD(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups

    def second_step(self):
        self.base_optimizer.step()

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.base_optimizer.param_groups = self.param_groups


def test_a_wrapper_around_a_base_optimizer():
    optimizer = Sharpness([weight()])
    scheduler = to_torch(TENTHS, optimizer)
    stale = copy.deepcopy(optimizer.state_dict())
    assert train(optimizer, scheduler, 3, optimizer.second_step) == rates(TENTHS, 0, 3)
    optimizer.load_state_dict(stale)
    with refused("has a past"):
        update(optimizer, optimizer.second_step)
    scheduler.seek(0)
    assert train(optimizer, scheduler, 2, optimizer.second_step) == rates(TENTHS, 0, 2)


def test_a_subclass_that_calls_its_parent_makes_one_update():
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    sgd()  # Building one puts the hooks on the parent's step too.
    optimizer = Child([weight()], TENTHS.peak)
    assert train(optimizer, to_torch(TENTHS, optimizer), 3) == rates(TENTHS, 0, 3)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
@pytest.mark.parametrize("rate", [1.0, torch.tensor(1.0, dtype=torch.float64)])
def test_copies_keep_their_own_clock(clone, rate):
    optimizer = sgd(copy.deepcopy(rate))
    scheduler = to_torch(lambda base: base * TENTHS, optimizer)
    train(optimizer, scheduler, 2)
    twin = clone((optimizer, scheduler))
    assert train(*twin, 3) == rates(TENTHS, 2, 5)
    twin[1].step()
    assert twin[1].position == 5
    assert train(optimizer, scheduler, 1) == [TENTHS(2)]


def test_a_newer_scheduler_replaces_an_older_one():
    optimizer = adam()
    older = to_torch(TENTHS, optimizer)
    train(optimizer, older, 2)
    newer = to_torch(lrsched.constant(7), optimizer, position=0)
    assert train(optimizer, newer, 1) == [7]
    with refused("a newer one has taken over"):
        older.step()
    newer.detach()
    newer.step()
    assert (update(optimizer), newer.position) == (7, 1)
    assert not optimizer._optimizer_step_pre_hooks


def test_hooks_hold_the_scheduler_weakly():
    optimizer = sgd()
    gone = weakref.ref(to_torch(TENTHS, optimizer))
    gc.collect()
    assert gone() is None
    update(optimizer)
    with refused("Keep the scheduler"):
        update(optimizer)
    scheduler = to_torch(TENTHS, optimizer)
    assert len(optimizer._optimizer_step_pre_hooks) == 1
    gone = weakref.ref(optimizer)
    del optimizer, scheduler
    gc.collect()
    assert gone() is None


WRITES = {
    "a float": lambda groups: groups[0].update(lr=groups[0]["lr"] * 0.5),
    "into a tensor": lambda groups: groups[1]["lr"].mul_(0.5),
    "over a tensor": lambda groups: groups[1].update(lr=5.0),
    "another setting": lambda groups: groups[1].update(dampening=0.25),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("clock", ["updates", "calls"])
@pytest.mark.parametrize("call_is_due", [False, True])
def test_a_value_written_by_hand_is_refused_before_it_is_applied(write, clock, call_is_due):
    optimizer = sgd(1.0, torch.tensor(1.0, dtype=torch.float64))
    plan = {"lr": TENTHS, "dampening": lrsched.constant(0.5)}
    scheduler = to_torch(plan, optimizer, clock=clock)
    train(optimizer, scheduler, 2 - call_is_due)
    if call_is_due:
        update(optimizer)
    WRITES[write](optimizer.param_groups)
    for action in [scheduler.step] if call_is_due else [optimizer.step, scheduler.step]:
        with refused(r"something else has set.*rescale\(factor\).*detach\(\)"):
            action()
    assert scheduler.position == 2 - call_is_due
    scheduler.rescale(0.5)
    if call_is_due:
        scheduler.step()
    assert train(optimizer, scheduler, 1) == [[0.5 * TENTHS(2)] * 2]


@pytest.mark.parametrize("kind", ["ReduceLROnPlateau", "ExponentialLR"])
def test_a_stock_scheduler_on_top_is_refused(kind):
    optimizer = sgd()
    scheduler = to_torch(TENTHS, optimizer)
    options = {"patience": 0} if "Plateau" in kind else {"gamma": 0.1}
    stock = getattr(torch.optim.lr_scheduler, kind)(optimizer, **options)
    with refused("something else has set lr.*Plateau"):
        for _ in range(3):
            train(optimizer, scheduler, 1)
            stock.step(*[1.0] * ("Plateau" in kind))
    held = optimizer.param_groups[0]["lr"]
    scheduler.detach()
    assert train(optimizer, scheduler, 2) == [held] * 2


def test_misuse():
    optimizer = sgd()
    with pytest.raises(ScheduleError, match="clock='epochs' is unknown"):
        to_torch(TENTHS, optimizer, clock="epochs")
    with pytest.raises(ScheduleError, match=r"call to_torch\(schedule, optimizer\)"):
        to_torch(optimizer, TENTHS)
    with pytest.raises(ScheduleError, match="position=-1 is negative"):
        to_torch(TENTHS, optimizer, position=-1)
    with pytest.raises(ScheduleError, match=r"step\(0.3\) takes no epoch or metric"):
        to_torch(TENTHS, optimizer).step(0.3)
    with pytest.raises(ScheduleError, match="lrsched.sequence instead of SequentialLR"):
        SequentialLR(optimizer, [to_torch(TENTHS, optimizer), LambdaLR(optimizer, abs)], [5])


def test_a_call_at_the_start_of_each_epoch():
    optimizer = sgd()
    scheduler = to_torch(TENTHS, optimizer)
    scheduler.step()
    assert update(optimizer) == 0.1
    with refused('clock="calls"'):
        update(optimizer)
