"""Each row of the tables in docs/how-to/migrate.md, run against the real scheduler.

The cells are read from the page and evaluated. Each sentence of a note has a check in `NOTES`.
A row must agree past the end too, unless one of those checks says what happens there.
"""

import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from transformers import optimization

import lrsched
from lrsched.backends.optax import position, report, steerable
from tests.conftest import ROOT

PAGE = (ROOT / "docs/how-to/migrate.md").read_text()
LIBRARIES = {"torch": torch.optim.lr_scheduler, "transformers": optimization, "Optax": optax}
UPDATES = 150  # Over twice each total. With one length, JAX compiles each operation once.

# Two sets of values. Within a set no two are equal, so that swapped arguments show.
VARIABLES = {
    "peak": (0.1, 3e-4),
    "start": (0.02, 7e-6),
    "end": (0.001, 2e-5),
    "a": (0.25, 0.37),
    "b": (0.75, 0.06),
    "gamma": (0.5, 0.83),
    "power": (2.5, 0.7),
    "total": (60, 53),
    "warmup": (10, 7),
    "decay": (20, 13),
    "steps": (30, 41),
    "every": (8, 11),
    "period": (25, 17),
    "up": (5, 9),
    "down": (15, 4),
    "growth": (1, 2),
    "cycles": (2, 3),
    "patience": (3, 1),
    "milestones": ([12, 40], [5, 19, 47]),
    "fn": (lambda k: 1 / (1 + k), lambda k: 1.5 + math.sin(k)),
}
ROUND, ODD = ({name: pair[i] for name, pair in VARIABLES.items()} for i in range(2))
# It improves at first and once more later, and is otherwise flat.
METRICS = [5.0, 4.0, 3.0, *[3.0] * 6, 2.0, *[2.5] * (UPDATES - 10)]

each_set = pytest.mark.parametrize("values", [ROUND, ODD], ids=["round", "odd"])
pytestmark = [
    pytest.mark.usefixtures("x64"),
    # The rows are followed past their end on purpose.
    pytest.mark.filterwarnings("ignore:the schedule has ended at rate 0:lrsched.ScheduleWarning"),
]


class Row(NamedTuple):
    library: str
    stock: str
    ours: str
    note: str

    @property
    def name(self):
        return self.stock.partition("(")[0]

    @property
    def sentences(self):
        return re.split(r"(?<=\.) ", self.note) if self.note else []


ROWS = [
    Row(library, *cells)
    for library, body in re.findall(r"^\| (\w+) \| lrsched .*\n.*\n((?:\|.*\n)+)", PAGE, re.M)
    for cells in re.findall(r"^\| `([^`]+)` \| `([^`]+)` \| (.*?) ?\|$", body, re.M)
]


def row_of(name):
    return next(row for row in ROWS if row.name == name)


def new_optimizer(values, kind=torch.optim.SGD):
    options = {"momentum": 0.5} if kind is torch.optim.SGD else {}
    return kind([torch.zeros(1, requires_grad=True)], lr=values["peak"], **options)


def build_stock(row, values, opt=None):
    return eval(row.stock, vars(LIBRARIES[row.library]) | values | {"opt": opt})


def build_ours(row, values):
    stock = build_stock(row, values, new_optimizer(values)) if "stock" in row.ours else None
    names = {name: getattr(lrsched, name) for name in lrsched.__all__}
    return eval(row.ours, names | values | {"stock": stock})


def applied(opt, after_update, updates, key="lr"):
    """What the optimizer holds at each update."""
    held = []
    for k in range(updates):
        group = opt.param_groups[0]
        held.append(group["betas"][0] if key == "beta1" else group[key])
        opt.step()
        after_update(k)
    return np.array(held)


def stock_rates(row, values, updates=UPDATES):
    opt = new_optimizer(values)
    stock = build_stock(row, values, opt)
    if isinstance(stock, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return applied(opt, lambda k: stock.step(METRICS[k]), updates)
    if row.library != "Optax":
        return applied(opt, lambda k: stock.step(), updates)
    if callable(stock):
        return np.asarray(jax.vmap(stock)(jnp.arange(UPDATES)))[:updates]
    tx, one = optax.chain(optax.sgd(values["peak"]), stock), jnp.ones(())

    def step(state, metric):
        return tx.update(one, state, value=metric)[::-1]

    return -np.asarray(jax.lax.scan(step, tx.init(one), jnp.array(METRICS))[1])[:updates]


def our_rates(row, values, updates=UPDATES):
    ours = build_ours(row, values)
    if not isinstance(ours, lrsched.Plateau):
        opt = new_optimizer({"peak": ours.peak})
        scheduler = lrsched.to_torch(ours, opt)
        return applied(opt, lambda k: scheduler.step(), updates)
    level = lrsched.constant(values["peak"])
    if row.library == "torch":
        opt = new_optimizer(values)
        scheduler = lrsched.to_torch(level, opt, plateau=ours)
        return applied(opt, lambda k: (scheduler.step(), scheduler.report(METRICS[k])), updates)
    tx, one = optax.inject_hyperparams(optax.sgd)(steerable(level)), jnp.ones(())
    state, update, rates = tx.init(one), jax.jit(tx.update), []
    for metric in METRICS[:updates]:
        change, state = update(one, report(ours, state, metric))
        rates.append(-float(change))
    return np.array(rates)


def agree(first, second, values):
    return np.abs(first - second).max() <= 1e-12 * values["peak"]


def rows_agree(row, values, updates=UPDATES):
    return agree(stock_rates(row, values, updates), our_rates(row, values, updates), values)


def climbs_back(row, values):
    total = values["total"]
    stock, ours = stock_rates(row, values), our_rates(row, values)
    assert all(np.diff(stock[total : total + 20]) > 0)
    assert agree(ours[total:], stock[total], values)


def raises_past_the_end(row, values):
    total = values["total"]
    with pytest.raises(ValueError, match="Tried to step"):
        stock_rates(row, values, total + 1)
    assert agree(our_rates(row, values)[total:], stock_rates(row, values, total)[-1], values)


def holds_its_last_rate(row, values):
    total, stock = values["total"], stock_rates(row, values)
    assert agree(our_rates(row, values)[total:], stock[total - 1], values)
    assert stock[total] != stock[total - 1]


def cycles_the_momentum(row, values):
    """This also follows the page's advice on how to keep that cycle."""
    for kind, key in ((torch.optim.SGD, "momentum"), (torch.optim.AdamW, "beta1")):
        theirs, opt = new_optimizer(values, kind), new_optimizer(values, kind)
        stock = build_stock(row, values, theirs)
        wanted = applied(theirs, lambda k, stock=stock: stock.step(), values["total"], key)
        assert np.ptp(wanted) > 0.09
        stock = build_stock(row, values, new_optimizer(values, kind))
        momentum = lrsched.from_torch(stock, hyperparam=key)
        ours = lrsched.to_torch({"lr": build_ours(row, values), key: momentum}, opt)
        got = applied(opt, lambda k, ours=ours: ours.step(), values["total"], key)
        assert np.abs(got - wanted).max() < 1e-12


def restarts_between_updates(row, values):
    peaks = np.sum(stock_rates(row, values) == values["peak"])
    is_whole = (values["total"] - values["warmup"]) % values["cycles"] == 0
    assert peaks == (values["cycles"] if is_whole else 1)


def skips_small_cuts(row, values):
    values = values | {"peak": 1e-8, "end": 0}
    assert stock_rates(row, values)[-1] == 1e-8 > our_rates(row, values)[-1]


def has_a_default_end(row, values):
    row = row._replace(stock=row.stock.replace("end, power", "power=power"))
    assert rows_agree(row, values | {"end": 1e-7})


def needs_a_timescale(row, values):
    row = row._replace(ours=row.ours[:-1] + ", timescale=10_000)")
    assert rows_agree(row, values | {"warmup": 0})


def starts_at_the_floor(row, values):
    rates = stock_rates(row, values)
    assert rates[0] == rates[-1] > 0


def stays_at_start(row, values):
    values = values | {"warmup": 0}
    assert set(stock_rates(row, values)) == {values["start"]}
    assert set(our_rates(row, values)) == {values["peak"]}


def takes_a_metric_with_every_update(row, values):
    tx, one = build_stock(row, values), jnp.ones(())
    with pytest.raises(TypeError, match="value"):
        tx.update(one, tx.init(one))


PAST_THE_END = {
    "The stock rate climbs back after `total`.": climbs_back,
    "It raises an error past the end.": raises_past_the_end,
    "This is a table, which holds its last rate.": holds_its_last_rate,
}
NOTES = PAST_THE_END | {
    "torch also cycles the momentum.": cycles_the_momentum,
    "A restart can fall between updates.": restarts_between_updates,
    "torch skips a cut of less than 1e-8.": skips_small_cuts,
    "The stock `end` is 1e-7 by default.": has_a_default_end,
    "With no warm-up, set `timescale` to 10,000.": needs_a_timescale,
    "The warm-up starts at the floor.": starts_at_the_floor,
    "With `warmup=0`, Optax stays at `start`.": stays_at_start,
    "Optax's patience counts updates, not reports.": takes_a_metric_with_every_update,
}


def check(row, values):
    updates = values["total"] if PAST_THE_END.keys() & row.sentences else UPDATES
    assert rows_agree(row, values, updates), "the rates differ"
    for sentence in row.sentences:
        NOTES[sentence](row, values)


@each_set
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_row(row, values):
    check(row, values)


def test_no_row_or_note_is_passed_over():
    lines = [line for line in PAGE.splitlines() if line.lstrip().startswith("|")]
    assert len(lines) == len(ROWS) + 2 * len(LIBRARIES)  # Each table has a header and a rule.
    assert [sum(row.library == name for row in ROWS) for name in LIBRARIES] == [13, 8, 14]
    assert {sentence for row in ROWS for sentence in row.sentences} == set(NOTES)


@each_set
@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("OneCycleLR", "total - 1", "total"),
        ("CyclicLR", "up, down", "down, up"),
        ("ReduceLROnPlateau", "end / peak", "end"),
        ("get_linear_schedule_with_warmup", "peak", "peak * (1 + 1e-10)"),
        ("get_wsd_schedule", "start=a * peak", "start=0"),
        ("cosine_decay_schedule", "total", "total + 1"),
        ("contrib.reduce_on_plateau", "patience - 1", "patience"),
    ],
)
def test_a_wrong_row_fails(name, right, wrong, values):
    row = row_of(name)
    with pytest.raises(AssertionError, match="the rates differ"):
        check(row._replace(ours=row.ours.replace(right, wrong)), values)


def test_a_missing_or_untrue_note_fails():
    cosine, linear = row_of("CosineAnnealingLR"), row_of("get_linear_schedule_with_warmup")
    for row in (cosine._replace(note=""), linear._replace(note=cosine.note)):
        with pytest.raises(AssertionError):
            check(row, ROUND)


@each_set
def test_a_scheduler_that_was_stepped_per_epoch(values):
    row, epoch = row_of("StepLR"), 3
    opts = [new_optimizer(values) for _ in range(3)]
    stock = build_stock(row, values, opts[0])
    by_calls = lrsched.to_torch(build_ours(row, values), opts[1], clock="calls")
    by_updates = lrsched.to_torch(lrsched.per_epoch(build_ours(row, values), epoch), opts[2])

    def each_epoch(scheduler):
        return lambda k: (k + 1) % epoch or scheduler.step()

    wanted = applied(opts[0], each_epoch(stock), UPDATES)
    assert agree(applied(opts[1], each_epoch(by_calls), UPDATES), wanted, values)
    assert agree(applied(opts[2], lambda k: by_updates.step(), UPDATES), wanted, values)


def test_an_optax_run_keeps_its_opt_state():
    row, one = row_of("warmup_cosine_decay_schedule"), jnp.ones(())
    s = build_ours(row, ODD)
    old, new = optax.adamw(build_stock(row, ODD)), optax.adamw(lrsched.to_optax(s))
    state = old.init(one)
    for _ in range(12):
        _, state = old.update(one, state, one)
    assert position(state) == 12
    # Optax's int32 counter makes its own rate float32, even with x64.
    ours, stock = (float(tx.update(one, state, one)[0]) for tx in (new, old))
    assert ours == pytest.approx(stock, rel=1e-6)

    layout = jax.tree.structure(new.init(one))
    assert layout == jax.tree.structure(state)
    for other in (optax.adamw(1e-3), optax.inject_hyperparams(optax.adamw)(steerable(s))):
        assert layout != jax.tree.structure(other.init(one))


def test_one_cycle_with_its_peak_between_updates():
    row = row_of("OneCycleLR")
    row = row._replace(stock=row.stock.replace("warmup / total", "a"), ours="from_torch(stock)")
    check(row, ODD)
