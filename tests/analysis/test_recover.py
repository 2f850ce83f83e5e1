"""Cases of `recover` that random runs do not reach."""

import json
import math

import pytest

import lrsched
from lrsched.analysis import Log, recover
from tests.analysis.logged_runs import logged, rate

LINE = {"type": "warmup_linear", "peak": 3e-4, "total": 10_000, "warmup": 1000, "end": 3e-5}
COSINE = LINE | {"type": "warmup_cosine"}


def log_of(recipe, steps, **options):
    return logged(lambda k: rate(recipe, k), steps, **options)


def test_a_constant_needs_a_total_that_the_log_reaches():
    log = logged(lambda k: 2e-4 * min(k / 500, 1), range(0, 5000, 50))
    assert recover(log, total=5000).schedule == lrsched.with_warmup(lrsched.constant(2e-4), 500)
    assert recover(log).recipe is recover(log, total=6000).recipe is None
    assert "--total" in recover(log).notes[1]
    found = recover(logged(lambda k: 2e-4, range(50, 5000, 50)), total=5000)
    assert (found.schedule, found.first_step) == (lrsched.constant(2e-4), None)
    assert "a warm-up that ended before step 50 may not show" in found.notes


@pytest.mark.parametrize("first_step", [0, 1])
@pytest.mark.parametrize("every", [1, 10])
def test_half_of_a_cosine_with_six_decimals_needs_the_total(every, first_step):
    recipe = {"type": "warmup_cosine", "peak": 1e-3, "total": 500, "warmup": 0, "end": 1e-4}
    log = log_of(recipe, range(first_step, 251, every), first_step=first_step, form="6 decimals")
    found = recover(log)
    assert found.recipe is None
    assert "--total" in found.notes[1]
    assert recover(log, total=500).schedule == lrsched.from_dict(recipe)


def test_half_of_nanogpts_cosine_needs_the_total():
    """Its warm-up is one update ahead, and a total of 525 with a floor of 3e-6 fits too."""
    recipe = {"type": "warmup_cosine", "peak": 1e-3, "total": 500, "warmup": 100, "end": 1e-4}
    log = logged(lambda k: rate(recipe, k + (k < 100)), range(0, 251, 10), form="6 decimals")
    assert recover(log).recipe is None
    later = range(250, 501)
    expected = pytest.approx([rate(recipe, k) for k in later], abs=0.02 * 1e-3)
    assert recover(log, total=500).schedule.values(later) == expected


def test_part_of_a_line_needs_the_total():
    # It would reach 0 at a round 11,000, which is not what the run did.
    log = log_of(LINE, range(0, 6000, 50))
    found = recover(log)
    assert found.schedule is None
    assert "--total" in found.notes[1]
    assert recover(log, total="10_000").recipe == {"lrsched": 1, **LINE}


@pytest.mark.parametrize(
    "recipe",
    [
        COSINE | {"total": 23_457, "warmup": 704, "peak": 3.17e-4},
        COSINE | {"warmup": 0},
        COSINE | {"warmup": 30},
        LINE | {"type": "warmup_polynomial", "power": 0.95},
    ],
)
@pytest.mark.parametrize("first_step", [0, 1])
def test_exact_log_gives_values_that_are_not_round(recipe, first_step):
    found = recover(log_of(recipe, range(100, recipe["total"], 100), first_step=first_step))
    assert found.recipe == {"lrsched": 1, **{key: value for key, value in recipe.items() if value}}
    assert found.first_step == first_step
    assert found.residual < 1e-18


def test_start_and_timescale():
    def applied(k):
        return 1e-3 + 9e-3 * k / 200 if k < 200 else 1e-2 / math.sqrt(1 + (k - 200) / 5000)

    expected = lrsched.inverse_sqrt(1e-2, 200, start=1e-3, timescale=5000)
    assert recover(logged(applied, range(0, 9000, 30))).schedule == expected


def test_a_line_to_a_floor_may_be_the_start_of_a_line_to_0():
    steps, longer = range(50, 10_001, 50), LINE | {"total": 11_000, "end": 0}
    log = log_of(LINE, steps, first_step=1)
    assert log.rates == pytest.approx(log_of(longer, steps, first_step=1).rates, rel=1e-12)
    assert recover(log).recipe is None
    assert recover(log, total=10_000).schedule == lrsched.from_dict(LINE)
    assert recover(log, total=11_000).schedule == lrsched.from_dict(longer)


@pytest.mark.parametrize("last", [8400, 9000, 9800])
@pytest.mark.parametrize("end", [0, 3e-5])
@pytest.mark.parametrize("shape", ["linear", "1-sqrt"])
def test_the_start_of_a_decay_that_looks_alike_at_any_length(shape, end, last):
    recipe = LINE | {"type": "wsd", "decay": 2000, "shape": shape, "end": end}
    log = log_of(recipe, range(0, last + 1, 25))
    assert "--total" in recover(log).notes[1]
    assert recover(log, total=10_000).schedule == lrsched.from_dict(recipe)


def test_one_row_in_a_decay_does_not_tell_its_shape():
    recipe = LINE | {"type": "wsd", "decay": 800, "shape": "cosine", "end": 0}
    found = recover(log_of(recipe, range(0, 10_001, 500)), total=10_000)
    assert found.recipe is None
    assert "more rows" in found.notes[1]


def test_an_inverse_root_says_that_a_floor_may_follow():
    found = recover(logged(lambda k: min(k / 100, math.sqrt(100 / max(k, 1))), range(0, 900, 9)))
    assert found.schedule == lrsched.inverse_sqrt(1, 100)
    assert "a floor after step 891 cannot be seen" in found.notes[0]


@pytest.mark.parametrize(
    ("log", "reason"),
    [
        (log_of(COSINE, range(0, 900, 10)), "ends during the warm-up"),
        (log_of(COSINE, range(0, 2500, 50), form="3 digits"), "fits, but"),
        (log_of(COSINE, [0, 200, 400, 600, 3000, 6000]), "or just after it"),
        (logged(lambda k: 3e-4 if k < 7 else 2.99e-4, range(9)), "fits, but"),
        (log_of(COSINE, [0, 3000, 6000]), "fewer than 5 steps"),
        (logged(lambda k: 0.0, range(9)), "no rate is above 0"),
        (logged(lambda k: 0.1 ** (1 + k // 30), range(90)), "no known recipe fits"),
        (logged(lambda k: rate(COSINE, k % 6000), range(0, 9999, 50)), "no known recipe fits"),
    ],
)
def test_says_why_there_is_no_answer(log, reason):
    found = recover(log)
    assert found.recipe is None
    assert reason in found.notes[0]


def trainer_state(folder, applied, steps, total):
    rows = [{"learning_rate": applied(step - 1), "step": step} for step in steps]
    (folder / "state").write_text(json.dumps({"log_history": rows, "max_steps": total}))
    return folder / "state"


@pytest.mark.parametrize(("skips", "lags"), [(9, "2 at step 100, and 11 by the end"), (0, "2 at")])
def test_skipped_updates_are_allowed_for(skips, lags):
    def applied(k):
        return 5e-5 * (1 - (k - 2 - min(k // 1450, skips)) / 14_000)

    found = recover(logged(applied, range(100, 14_001, 100), first_step=1))
    assert found.schedule == lrsched.warmup_linear(5e-5, 14_000)
    assert f"counting from 1, the rates lag by {lags}" in "".join(found.notes)
    assert found.first_step is None  # Or it counts from 0, and one more was skipped.


@pytest.mark.parametrize(("total", "skips"), [(10_000, 3), (10_437, 0)])
def test_skips_on_a_plateau_need_a_much_rounder_total(total, skips):
    recipe = LINE | {"type": "wsd", "total": total, "decay": 2000, "shape": "cosine"}
    found = recover(logged(lambda k: rate(recipe, k - skips * (k > 5000)), range(0, total, 100)))
    assert found.recipe == {"lrsched": 1, **recipe}
    assert ("total=10003" in "".join(found.notes)) == bool(skips)


def test_a_lag_that_shrinks_is_no_skip():
    log = logged(lambda k: rate(COSINE, k - 9 * (3000 < k < 6000)), range(0, 10_000, 100))
    assert recover(log).recipe is None


def test_max_steps_is_the_total(tmp_path):
    path = trainer_state(tmp_path, lambda k: rate(LINE, k), range(50, 6000, 50), 10_000)
    assert recover(path).recipe == {"lrsched": 1, **LINE}
    assert recover(path).notes[-1] == "the total is the run's max_steps, 10000"
    assert recover(path, total=11_000).recipe["total"] == 11_000


def test_a_scheduler_may_have_another_length_than_the_run(tmp_path):
    found = recover(trainer_state(tmp_path, lambda k: rate(COSINE, k), range(50, 5001, 50), 5000))
    assert found.recipe == {"lrsched": 1, **COSINE}
    assert "no recipe was found with the run's max_steps, 5000" in found.notes[-1]


@pytest.mark.parametrize("shape", ["warmup_linear", "warmup_cosine"])
@pytest.mark.parametrize(("warmup", "note"), [(0, "may not show"), (300, "no row falls in the")])
def test_first_row_after_the_warmup(tmp_path, shape, warmup, note):
    recipe = {"type": shape, "peak": 5e-5, "total": 4125, "warmup": warmup, "end": 0}
    found = recover(trainer_state(tmp_path, lambda k: rate(recipe, k), range(500, 4125, 500), 4125))
    assert found.schedule == lrsched.from_dict(recipe)
    assert note in found.notes[0]


def test_a_round_peak_far_above_the_first_row():
    recipe = {"type": "warmup_linear", "peak": 8e-4, "total": 4321, "warmup": 50, "end": 0}
    log = log_of(recipe, range(500, 4321, 500), first_step=1, form="4 digits")
    assert recover(log, total=4321).schedule == lrsched.from_dict(recipe)


def test_a_rising_curve_is_no_decay():
    def applied(k):  # The first part of one_cycle(1e-3, 10000).
        return 1e-3 - 9.6e-4 * (1 + math.cos(math.pi * k / 3000)) / 2

    assert recover(logged(applied, range(3000))).recipe is None


def test_lengths_in_epochs_are_said_to_be():
    log = Log(range(90), [0.1 * (1 - k / 90) for k in range(90)], step_column="epoch")
    assert "the lengths are epochs" in recover(log).notes[-1]


def test_a_log_without_its_first_rows_has_to_determine_the_warmup():
    plateau = LINE | {"type": "wsd", "decay": 2000, "shape": "cosine"}
    for recipe in (plateau, LINE):
        found = recover(log_of(recipe, range(2000, 10_001, 100)), total=10_000)
        assert found.recipe is None
        assert "rows in the warm-up" in found.notes[1]
    assert recover(log_of(COSINE, range(2000, 10_001, 100))).recipe == {"lrsched": 1, **COSINE}
