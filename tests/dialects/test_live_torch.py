import copy
import functools
import math
import random

import pytest
import torch
from torch.optim import lr_scheduler

import lrsched
from lrsched import ScheduleError, ScheduleWarning, from_torch
from tests.dialects.real_torch import (
    applied,
    build,
    optimizer,
    quietly,
    random_cycle,
    random_tree,
)
from tests.dialects.support import assert_rates

# torch says this to itself when the constructor of a SequentialLR steps a nested scheduler.
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")


class Noam(lr_scheduler.LRScheduler):
    def get_lr(self):
        k = self.last_epoch + 1
        return [base * min(k**-0.5, k / 8) for base in self.base_lrs]


class WarmsOnce(lr_scheduler.LRScheduler):
    warming = True

    def get_lr(self):
        self.warming = self.warming and self.last_epoch < 3
        return [base / 2 if self.warming else base for base in self.base_lrs]


class Counter:
    calls = 0

    def __call__(self, k):
        self.calls += 1
        return 1 / self.calls


def stepped(scheduler, steps):
    applied(scheduler, steps + 1)
    return scheduler


@pytest.mark.parametrize("seed", range(4))
def test_random_nests_new_or_mid_run(seed):
    rng = random.Random(seed)
    for _ in range(25):
        config, at = random_tree(rng, rng.randint(0, 3)), rng.choice([0, 1, 7, 45])
        expected = applied(build(config, optimizer(0.3, 0.1)), 80, group=1)
        scheduler = stepped(build(config, optimizer(0.3, 0.1)), at)
        if min(expected) < -1e-15:  # torch can chain a floored cosine into negative rates.
            with pytest.raises(ScheduleError, match="negative"):
                quietly(from_torch, scheduler, group=1, total=80)
            continue
        assert_rates(quietly(from_torch, scheduler, group=1, total=80), expected, note=config)
        assert applied(scheduler, 80 - at, group=1) == expected[at:]


@pytest.mark.parametrize(("hyperparam", "key"), [("lr", "lr"), ("beta1", "betas")])
def test_random_cycles(hyperparam, key):
    rng = random.Random(0)
    for _ in range(50):
        config = random_cycle(rng)
        updates = config.get("total_steps", 60)
        twin, scheduler = (build(config, optimizer(1.0, kind=torch.optim.Adam)) for _ in range(2))
        schedule = from_torch(stepped(scheduler, rng.randrange(updates)), hyperparam=hyperparam)
        assert_rates(schedule, applied(twin, updates, key=key), note=config)


@pytest.mark.parametrize(
    "make",
    [
        Noam,
        lambda o: lr_scheduler.LambdaLR(o, lambda k: 1 / (1 + k)),
        lambda o: lr_scheduler.MultiplicativeLR(o, lambda k: 1 - 1 / (k + 5)),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3, scale_fn=lambda i: 1 / i),
        lambda o: lr_scheduler.LinearLR(o, total_iters=7.5),
        lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), Noam(o)], [5]),
        lambda o: lr_scheduler.ChainedScheduler(
            [lr_scheduler.CosineAnnealingLR(o, 50, 0.01), lr_scheduler.ExponentialLR(o, 0.9)]
        ),
    ],
)
@pytest.mark.parametrize("at", [0, 11])
def test_without_a_formula_total_makes_a_table(make, at):
    scheduler = stepped(make(optimizer(0.1)), at)
    with pytest.raises(ScheduleError, match="total="):
        from_torch(scheduler)
    assert_rates(from_torch(scheduler, total=40), applied(make(optimizer(0.1)), 40))


def test_a_scheduler_listed_twice_is_tabulated():
    twice = lr_scheduler.ChainedScheduler([lr_scheduler.StepLR(optimizer(1.0), 4, 0.5)] * 2)
    assert_rates(from_torch(twice, total=6), [1, 1, 0.5, 0.5, 0.25, 0.25])


def test_momentum_inside_a_sequence_is_tabulated():
    def make(o):
        members = [lr_scheduler.LinearLR(o), lr_scheduler.OneCycleLR(o, 0.1, 20)]
        return lr_scheduler.SequentialLR(o, members, [5])

    schedule = from_torch(make(optimizer(0.1)), hyperparam="momentum", total=30)
    assert_rates(schedule, applied(make(optimizer(0.1)), 25, key="momentum"))


def test_nothing_is_disturbed():
    adam, counter = optimizer(torch.tensor(0.1), kind=torch.optim.Adam), Counter()
    scheduler = lr_scheduler.LambdaLR(adam, counter)
    rate, before = adam.param_groups[0]["lr"], copy.deepcopy(scheduler.state_dict())
    assert_rates(from_torch(scheduler, total=5), [0.1 / n for n in range(1, 6)], tolerance=1e-7)
    assert adam.param_groups[0]["lr"] is rate and rate == torch.tensor(0.1)
    assert scheduler.state_dict() == before and counter.calls == 1


def test_a_model_is_not_copied():
    class Model(torch.nn.Module):
        def factor(self, k):
            return 0.5**k

        def __deepcopy__(self, memo):
            raise MemoryError

    scheduler = lr_scheduler.LambdaLR(optimizer(1.0), Model().factor)
    assert_rates(from_torch(scheduler, total=3), [1, 0.5, 0.25])


def test_a_tensor_rate_still_has_a_formula():
    scheduler = lr_scheduler.ExponentialLR(optimizer(torch.tensor(0.5)), 0.9)
    assert from_torch(stepped(scheduler, 30))(100) == pytest.approx(0.5 * 0.9**100)


def test_an_optimizer_that_has_lost_initial_lr():
    scheduler = stepped(lr_scheduler.ExponentialLR(optimizer(1.0), 0.5), 2)
    del scheduler.optimizer.param_groups[0]["initial_lr"]
    assert_rates(from_torch(scheduler), [1, 0.5, 0.25, 0.125])


def test_groups_that_differ_must_be_named():
    assert from_torch(lr_scheduler.StepLR(optimizer(0.1, 0.1), 2, 0.5))(2) == 0.05
    scheduler = lr_scheduler.StepLR(optimizer(0.1, 0.4), 2, 0.5)
    assert from_torch(scheduler, group=1)(2) == 0.2
    with pytest.raises(ScheduleError, match="pass group=, from 0 to 1"):
        from_torch(scheduler)
    with pytest.raises(ScheduleError, match="group=2"):
        from_torch(scheduler, group=2)
    scheduler.optimizer.add_param_group({"params": [torch.zeros(1)]})
    with pytest.raises(ScheduleError, match="2 of the optimizer's 3 groups"):
        from_torch(scheduler)


def test_members_built_out_of_order_start_from_the_rate_they_left():
    def make(o):
        late = lr_scheduler.SequentialLR(o, [lr_scheduler.ExponentialLR(o, 0.9)], [])
        return lr_scheduler.ChainedScheduler([lr_scheduler.ConstantLR(o, 0.5), late])

    assert_rates(from_torch(make(optimizer(0.1))), applied(make(optimizer(0.1)), 20))


@pytest.mark.parametrize("total", [None, 9])
def test_a_rate_written_mid_run_is_refused(total):
    scheduler = stepped(lr_scheduler.ExponentialLR(optimizer(1.0), 0.5), 2)
    scheduler.optimizer.param_groups[0]["lr"] = 0.7
    with pytest.raises(ScheduleError, match="gives 0.7, and its formula 0.25.*a new scheduler"):
        from_torch(scheduler, total=total)


def test_a_rescaled_run_is_refused():
    schedule = lrsched.ramp(1, 0, 4)
    scheduler = lrsched.to_torch(schedule, optimizer(1.0))
    scheduler.rescale(0.5)
    stepped(scheduler, 1)
    for factor in (1, 2):  # The second undoes the cut, which update 0 has applied all the same.
        scheduler.rescale(factor)
        with pytest.raises(ScheduleError, match="rescaled by 0.5.*lrsched.from_state"):
            from_torch(scheduler)
    assert lrsched.from_state(scheduler.state_dict()) == schedule


def test_a_formula_that_the_copy_contradicts_is_not_used():
    scheduler = lr_scheduler.StepLR(optimizer(1.0), 2)
    scheduler.get_lr = lambda: [0.3]
    with pytest.raises(ScheduleError, match="gives 0.3, and its formula 1.*total="):
        from_torch(scheduler)
    assert_rates(from_torch(scheduler, total=3), [1, 0.3, 0.3])


def test_missing_attributes_mean_no_formula():
    scheduler = lr_scheduler.OneCycleLR(optimizer(1.0), 0.1, 10)
    del scheduler._anneal_func_type
    with pytest.raises(ScheduleError, match="attributes are not the known ones"):
        from_torch(scheduler)


def test_state_that_cannot_be_rewound_is_refused():
    assert_rates(from_torch(WarmsOnce(optimizer(1.0)), total=5), [0.5, 0.5, 0.5, 1, 1])
    with pytest.raises(ScheduleError, match="changes its own warming"):
        from_torch(stepped(WarmsOnce(optimizer(1.0)), 9), total=20)
    with pytest.raises(ScheduleError, match="rewound copy does not arrive"):
        from_torch(stepped(lr_scheduler.LambdaLR(optimizer(1.0), Counter()), 9), total=20)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lr_scheduler.ReduceLROnPlateau, {}, "ReduceLROnPlateau is driven by a metric"),
        (lambda o: o, {}, "not a torch LRScheduler"),
        (lr_scheduler.LinearLR, {"hyperparam": "momentum"}, "not scheduled"),
        (lr_scheduler.LinearLR, {"hyperparam": "eps"}, "unknown"),
        (lr_scheduler.LinearLR, {"total": 0}, "total=0"),
        (Noam, {"total": 10**8}, "limit"),
        (lambda o: lr_scheduler.LambdaLR(o, lambda k: 1 / (3 - k)), {"total": 9}, "ZeroDivision"),
        (lambda o: lr_scheduler.LambdaLR(o, lambda k: 1 - k), {"total": 9}, "negative"),
    ],
)
def test_refusals(make, options, message):
    with pytest.raises(ScheduleError, match=message):
        from_torch(make(optimizer(0.1)), **options)


def test_our_own_scheduler_gives_back_its_schedule():
    schedule, decay = lrsched.warmup_cosine(0.1, 20, 4), lrsched.ramp(0.1, 0.4, 20)
    sgd = optimizer(0.1, 0.05)
    sgd.param_groups[0]["weight_decay"] = 0.1
    scheduler = lrsched.to_torch({"lr": schedule, "weight_decay": decay}, sgd, position=7)
    assert from_torch(scheduler, group=0) == schedule
    assert from_torch(scheduler, group=1)(4) == 0.05
    assert from_torch(scheduler, group=0, hyperparam="weight_decay") == decay
    assert from_torch(scheduler, group=1, hyperparam="weight_decay")(9) == 0
    with pytest.raises(ScheduleError, match="group="):
        from_torch(scheduler)


@pytest.mark.parametrize(("split_batches", "pace"), [(False, 3), (True, 1)])
def test_accelerate_steps_once_per_process(monkeypatch, split_batches, pace):
    from accelerate.scheduler import AcceleratedScheduler
    from accelerate.state import PartialState

    def wrapped(scheduler):
        return AcceleratedScheduler(scheduler, scheduler.optimizer, split_batches=split_batches)

    exponential = wrapped(lr_scheduler.ExponentialLR(optimizer(1.0), 0.5))
    custom = wrapped(lr_scheduler.LambdaLR(optimizer(1.0), lambda k: 0.5**k))
    ours = wrapped(lrsched.to_torch(lrsched.exponential(1.0, 0.5), optimizer(1.0)))
    assert from_torch(exponential)(2) == 0.25
    monkeypatch.setitem(PartialState._shared_state, "num_processes", 3)
    expected = [0.5 ** (pace * k) for k in range(5)]
    assert_rates(quietly(from_torch, exponential), expected)
    assert_rates(quietly(from_torch, custom, total=5), expected)
    assert from_torch(ours)(2) == 0.25
    if pace > 1:
        with pytest.warns(ScheduleWarning, match="3 times per update"):
            from_torch(exponential)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("linear", {}),
        ("cosine", {"num_cycles": 1.5}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {"power": 2, "lr_end": 0.01}),
        ("inverse_sqrt", {}),
        ("cosine_with_min_lr", {"min_lr": 0.01}),
        ("cosine_warmup_with_min_lr", {"min_lr_rate": 0.1, "warmup_lr_rate": 0.2}),
        ("warmup_stable_decay", {"num_decay_steps": 9, "decay_type": "1-sqrt"}),
    ],
)
def test_the_lambdas_of_transformers_have_formulas(name, options):
    from transformers.optimization import get_scheduler

    scheduler = get_scheduler(name, optimizer(0.1, 0.4), 5, 40, options)
    assert_rates(quietly(from_torch, scheduler, group=1), applied(scheduler, 130, group=1))


def test_the_cosine_of_transformers_climbs_unless_the_run_ends():
    from transformers.optimization import get_scheduler

    scheduler = get_scheduler("cosine", optimizer(0.1), 5, 40)
    with pytest.warns(ScheduleWarning, match="floor at update 40"):
        from_torch(scheduler)
    assert from_torch(scheduler, total=40) == lrsched.warmup_cosine(0.1, 40, 5)


def test_a_known_name_with_another_formula_is_not_trusted():
    def changed(k, *, num_warmup_steps):
        return 1 if k < 500 else math.exp(-1)

    changed.__module__ = "transformers.optimization"
    changed.__name__ = "_get_constant_schedule_with_warmup_lr_lambda"
    factor = functools.partial(changed, num_warmup_steps=1000)
    with pytest.raises(ScheduleError, match="differs from the known formula"):
        from_torch(lr_scheduler.LambdaLR(optimizer(0.1), factor))
