"""Open recipes, and taking over from a stock scheduler. The trainers are in tests/trainers."""

import copy
import math
import pickle

import pytest
import torch
from torch.optim import lr_scheduler

import lrsched
from lrsched import ScheduleError, get_scheduler
from tests.backends.test_torch_clock import one_warning
from tests.backends.torch_rig import refused


def adam(*groups):
    """Each group is a rate, or its settings."""
    settings = [group if isinstance(group, dict) else {"lr": group} for group in groups]
    return torch.optim.Adam(
        [{"params": [torch.ones(1, requires_grad=True)], **s} for s in settings]
    )


def run(scheduler, updates, setting="lr"):
    """Each group's value at each of the optimizer's own steps."""
    optimizer, seen = scheduler.optimizer, []
    with optimizer.register_step_pre_hook(
        lambda *_: seen.append([float(group[setting]) for group in optimizer.param_groups])
    ):
        for _ in range(updates):
            for group in optimizer.param_groups:
                group["params"][0].grad = torch.ones(1)
            optimizer.step()
            scheduler.step()
    return seen


def first(scheduler, updates):
    return [rates[0] for rates in run(scheduler, updates)]


WSD = {"type": "wsd", "warmup": "25%", "decay": "50%"}
WSD_OF_8 = [0, 0.5, 1, 1, 1, 0.75, 0.5, 0.25]
FILES = {
    "s.yaml": "lrsched: 1\ntype: wsd\nwarmup: 25%\ndecay: 50%\ntotal:\n",
    "s.json": '{"lrsched": 1, "Type": "WSD", "warmup": "25%", "decay": "50%", "peak": null}',
    "s.toml": 'lrsched = 1\ntype = "wsd"\nwarmup = "25%"\ndecay = "50%"\n',
}


def test_a_name_a_mapping_and_a_file_are_one_recipe(tmp_path):
    ways = [
        ("wsd", {"warmup": "25%", "decay": "50%"}),
        (WSD, {}),
        ({**WSD, "warmup": 7}, {"warmup": 2}),
        ({"lr": WSD}, {}),
    ]
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
        ways += [(tmp_path / name, {}), (str(tmp_path / name), {})]
    for schedule, arguments in ways:
        scheduler = get_scheduler(adam(4), schedule, num_training_steps=8, **arguments)
        assert first(scheduler, 8) == [4 * share for share in WSD_OF_8]
    with pytest.raises(ScheduleError, match="needs the key 'peak'.*Only get_scheduler and attach"):
        lrsched.load(tmp_path / "s.toml")


ARGUMENTS = {
    "wsd": {"decay": 20},
    "exponential": {"gamma": 0.9},
    "step_decay": {"every": 30},
    "multistep": {"milestones": [50]},
    "cosine_restarts": {"period": 30},
}


@pytest.mark.parametrize("name", sorted({*lrsched.builders.recipes.__all__} - {"cyclic"}))
def test_every_recipe_gets_its_peak_and_a_share_of_the_run(name):
    arguments, recipe = ARGUMENTS.get(name, {}), getattr(lrsched, name)
    total = {"total": 100} if "total" in recipe.__code__.co_varnames else {}
    scheduler = get_scheduler(adam(0.3), name, num_training_steps=100, warmup="7%", **arguments)
    assert scheduler.schedule == [recipe(peak=0.3, warmup=7, **total, **arguments)]


def test_other_lengths_as_shares_of_the_run():
    cycles = get_scheduler(adam(1), "cyclic", num_training_steps=8, up="25%", start="50%")
    assert first(cycles, 5) == [0.5, 0.75, 1, 0.75, 0.5]
    decay = {"type": "ramp", "start": 0, "end": 1, "steps": "50%"}
    plan = {"lr": WSD, "weight_decay": decay}
    scheduler = get_scheduler(adam({"weight_decay": 1}), plan, num_training_steps=8)
    assert run(scheduler, 6, "weight_decay") == [[0], [0.25], [0.5], [0.75], [1], [1]]


@pytest.mark.parametrize(("end", "floors"), [("25%", [2, 0.5, 1]), (0.25, [0.25] * 3)])
def test_each_group_peaks_at_its_own_rate(end, floors):
    optimizer = adam(8, 2, {"lr": 8, "lr_scale": 0.5})
    scheduler = get_scheduler(optimizer, "warmup_linear", num_training_steps=3, warmup=1, end=end)
    rates = run(scheduler, 4)
    assert (rates[0], rates[1], rates[3]) == ([0, 0, 0], [8, 2, 4], floors)


def test_a_floor_for_all_that_wakes_a_frozen_group():
    with refused('end=0.25 is a rate, and lies above peak=0.*"25%"'):
        get_scheduler(adam(1, 0), "warmup_linear", total=1, end=0.25)


def test_lr_scale_survives_resumes_copies_and_added_groups():
    def build():
        optimizer = adam({"lr": 8, "lr_scale": 0.5}, {"lr": 8, "lr_scale": 1})
        return get_scheduler(optimizer, WSD, num_training_steps=8)

    scheduler, resumed = build(), build()
    run(scheduler, 5)
    resumed.optimizer.load_state_dict(scheduler.optimizer.state_dict())
    resumed.load_state_dict(scheduler.state_dict())
    for twin in (resumed, copy.deepcopy(scheduler), pickle.loads(pickle.dumps(scheduler))):
        added = {"params": [torch.ones(1, requires_grad=True)], "initial_lr": 8, "lr_scale": 0.5}
        twin.optimizer.add_param_group(added)
        twin.get_last_lr()
        assert run(twin, 2) == [[3, 6, 3], [2, 4, 2]]


def test_an_lr_scale_of_none_is_no_factor():
    optimizer = adam({"lr": 8, "lr_scale": None}, {"lr": 8, "lr_scale": 0.5})
    assert get_scheduler(optimizer, WSD, num_training_steps=8).base_lrs == [8, 4]


def test_lr_scale_is_never_applied_twice():
    def peaks(*groups, **options):
        return get_scheduler(adam(*groups), WSD, num_training_steps=8, **options).base_lrs

    assert peaks({"lr": 8, "lr_scale": 0.5}, 8, scale=[0.5, 1]) == [4, 8]
    with refused("in their rates already.*scale="):
        peaks({"lr": 4, "lr_scale": 0.5}, 8)
    assert peaks({"lr": 4, "lr_scale": 0.5}, 8, scale=[1] * 2) == [4, 8]


def test_a_given_peak_and_a_whole_schedule_are_as_in_to_torch():
    s = lrsched.wsd(4, 8, 2, decay=4)
    for schedule in (s, {**WSD, "peak": 4}, [s, {**WSD, "peak": 1}], lambda base: base / 4 * s):
        rates = run(get_scheduler(adam(4, 1), schedule, num_training_steps=8), 8)
        assert rates == [[4 * share, share] for share in WSD_OF_8]


def test_sizes_come_from_the_arguments_or_the_data():
    recipe = {"type": "warmup_linear", "warmup": "1 epoch", "total": "64 tokens"}
    scheduler = get_scheduler(
        adam(1),
        {**recipe, "sizes": {"tokens_per_update": 16, "updates_per_epoch": 3}},
        sizes={"updates_per_epoch": 2},
    )
    assert first(scheduler, 4) == [0, 0.5, 1, 0.5]


@pytest.mark.parametrize(("length", "result"), [(9, "holds its last rate"), (7, "is cut short")])
def test_a_total_that_disagrees_with_the_run(length, result):
    for schedule in ({**WSD, "total": 8}, lrsched.wsd(1, 8, 2, decay=4)):
        with one_warning(f"the run has {length} updates and the schedule has 8, so it {result}"):
            scheduler = get_scheduler(adam(1), schedule, num_training_steps=length)
        assert first(scheduler, 7) == WSD_OF_8[:7]


def test_last_epoch_is_one_less_than_the_position():
    def restored(**arguments):
        optimizer = adam(1)
        optimizer.load_state_dict(before.optimizer.state_dict())
        return get_scheduler(optimizer, WSD, **{"num_training_steps": 8, **arguments})

    before = get_scheduler(adam(1), WSD, num_training_steps=8)
    run(before, 5)
    assert first(restored(last_epoch=4), 3) == WSD_OF_8[5:]
    assert first(get_scheduler(adam(1), WSD, num_training_steps=8, last_epoch=0), 1) == [0.5]
    with refused("at update 5 the rate jumps from 0.75 to 1"):
        first(restored(last_epoch=4, num_training_steps=16), 1)
    assert first(restored(last_epoch=4, num_training_steps=16, allow_change=True), 1) == [1]


@pytest.mark.parametrize(
    ("schedule", "arguments", "message"),
    [
        ("cosine", {}, "did you mean 'warmup_cosine'"),
        ("wsd", {"num_warmup_steps": 1}, "wsd has no key 'num_warmup_steps'"),
        ("wsd", {}, "wsd needs the key 'decay'"),
        (WSD, {"num_training_steps": None}, "no total.*pass num_training_steps"),
        (WSD, {"num_training_steps": math.inf}, "num_training_steps=inf"),
        (WSD, {"num_training_steps": -1}, "num_training_steps=-1 is negative"),
        ("inverse_sqrt", {"warmup": "1%", "num_training_steps": None}, "share of the run"),
        (WSD, {"decay": "1 epoch"}, "give sizes with updates_per_epoch"),
        (WSD, {"last_epoch": 3, "position": 4}, "keep one"),
        (WSD, {"last_epoch": -2}, "last_epoch=-2"),
        ({**WSD, "warmup": None}, {}, "warmup=None is not a number"),
        ({"warmup": 5}, {}, "the key 'type' is missing"),
        ({**WSD, "lrsched": 2}, {}, "newer format"),
        (lrsched.constant(1), {"warmup": 5}, "warmup=5 is no option.*not one recipe"),
        ([WSD], {}, r"schedule\[0\]: only a recipe for the rate of all groups"),
        ({"lr": WSD, "eps": WSD}, {}, r"schedule\['eps'\]: only a recipe for the rate"),
        ("missing.yaml", {}, "missing.yaml: cannot be read"),
        (None, {}, "schedule=None is not a schedule"),
    ],
)
def test_bad_input_leaves_the_optimizer_as_it_was(schedule, arguments, message):
    optimizer = adam(1)
    before = optimizer.state_dict()
    with pytest.raises(ScheduleError, match=message):
        get_scheduler(optimizer, schedule, **{"num_training_steps": 8, **arguments})
    assert optimizer.state_dict() == before


def test_a_plateau_rule_from_a_config():
    rule = {"factor": 0.5, "patience": 0}
    scheduler = get_scheduler(adam(1), WSD, num_training_steps=8, position=3, plateau=rule)
    scheduler.report(1), scheduler.report(1)
    assert first(scheduler, 3) == [0.5, 0.5, 0.375]


def test_swapped_arguments_and_a_missing_rate():
    with pytest.raises(ScheduleError, match="the optimizer comes first"):
        get_scheduler("warmup_cosine", adam(1))
    with pytest.raises(ScheduleError, match="no peak, and every group .* has lr=0"):
        get_scheduler(adam(0, 0), WSD, num_training_steps=8)


def stock_run(updates, make=lambda o: lr_scheduler.CosineAnnealingLR(o, 10)):
    scheduler = make(adam(1, 0.5))
    run(scheduler, updates)
    return scheduler.optimizer.state_dict(), scheduler.state_dict()


def cosine(optimizer, total=10, **options):
    return get_scheduler(optimizer, "warmup_cosine", total=total, **options)


@pytest.mark.parametrize("order", ["build, load, seek", "load, build", "state first"])
def test_a_stock_state_loads_once_the_position_is_given(order):
    optimizer, (moments, state) = adam(1, 0.5), stock_run(4)
    state["last_epoch"] = 32  # As under Accelerate on eight processes.
    if order == "load, build":
        optimizer.load_state_dict(moments)
    scheduler = cosine(optimizer, position=None if "seek" in order else 4)
    if "seek" in order:
        optimizer.load_state_dict(moments)
        with pytest.raises(ScheduleError, match="last_epoch=32.*position= or seek.*attach"):
            scheduler.load_state_dict(state)
        scheduler.seek(4)
    scheduler.load_state_dict(state)
    if order == "state first":
        optimizer.load_state_dict(moments)
    shares = [(1 + math.cos(math.pi * k / 10)) / 2 for k in range(4, 10)]
    assert run(scheduler, 6) == [pytest.approx([x, x / 2], rel=1e-12) for x in shares]


def test_a_stock_state_whose_rate_would_jump():
    _, state = stock_run(5)
    scheduler = cosine(adam(1, 0.25), position=5)
    with pytest.raises(
        ScheduleError, match="update 5 the rate of group 1 jumps from 0.25 to 0.125"
    ):
        scheduler.load_state_dict(state)
    scheduler.load_state_dict(state, allow_change=True)
    assert run(scheduler, 1) == [pytest.approx([0.5, 0.125])]
    with pytest.raises(ScheduleError, match="rates for 2 groups, where there are 1"):
        cosine(adam(1), position=5).load_state_dict(state)
    with pytest.raises(ScheduleError, match="no rates to compare"):
        cosine(adam(1), position=5).load_state_dict({"last_epoch": 5})
    with pytest.raises(ScheduleError, match="position= or seek"):
        scheduler.load_state_dict(state)  # It has run since its position was given.


def test_the_last_digits_of_a_stock_cosine_are_no_jump():
    total = 10**7
    rate = (1 + math.cos(math.pi * (total - 1) / total)) / 2
    scheduler = cosine(adam(1), total, position=total - 1)
    assert abs(rate / scheduler.next_rate() - 1) > 1e-4
    scheduler.load_state_dict({"last_epoch": total - 1, "_last_lr": [rate]})


def test_a_stock_scheduler_that_also_cycled_the_momentum():
    _, state = stock_run(2, lambda o: lr_scheduler.OneCycleLR(o, [1, 0.5], 10))
    scheduler = get_scheduler(adam(1, 0.5), "one_cycle", total=9, warmup=2, position=2)
    with refused("also cycled the momentum"):
        scheduler.load_state_dict(state)
