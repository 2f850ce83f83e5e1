"""Cases of `audit` that random runs do not reach."""

import math

import pytest

import lrsched
from lrsched.analysis import Log, audit
from tests.analysis.logged_runs import logged, rate

RECIPE = {"type": "warmup_cosine", "peak": 3e-4, "warmup": 100, "total": 1000, "end": 0}
SCHEDULE = lrsched.from_dict(RECIPE)
STEPS = range(0, 1000, 5)


def planned(k):
    return rate(RECIPE, k)


def faults(log, schedule=SCHEDULE, **options):
    return [(f.kind, f.step, f.amount) for f in audit(log, schedule, **options).findings]


def test_numbering_is_found_or_fixed():
    log = logged(planned, range(10, 1001, 10), first_step=1)
    assert audit(log, SCHEDULE).first_step == 1
    assert audit(logged(planned, range(10, 1001, 10)), SCHEDULE).first_step == 0
    assert audit(Log([5, 9], [0.1, 0.1]), lrsched.constant(0.1)).first_step is None
    assert faults(log, first_step=0) == [("offset", 10, -1)]
    with pytest.raises(lrsched.ScheduleError, match="first_step=2 is not a numbering"):
        audit(log, SCHEDULE, first_step=2)


@pytest.mark.parametrize("first_step", [0, 1])
def test_the_rows_before_a_mismatch_tell_the_numbering(first_step):
    log = logged(lambda k: rate(RECIPE | {"end": 3e-5}, k), range(80, 1000, 40), first_step)
    report = audit(log, SCHEDULE)
    assert (report.first_step, [f.step for f in report.findings]) == (first_step, [120])


def test_a_log_with_step_0_does_not_count_from_1():
    assert faults(logged(lambda k: planned(k - 1), STEPS)) == [("offset", 5, -1)]


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize(
    ("lead", "expected"), [(0, []), (300, [("jump", 300, 300)]), (-300, [("restart", 300, -300)])]
)
def test_steps_repeated_after_a_restart(lead, expected, by_step):
    rows = [(k, planned(k)) for k in range(0, 380, 5)]
    rows += [(k, planned(k + lead)) for k in range(300, 650, 5)]
    rows = sorted(rows, key=lambda row: row[0]) if by_step else rows
    assert faults(Log(*zip(*rows, strict=True))) == expected


def test_a_fault_in_an_abandoned_attempt_is_still_named():
    steps = [*range(0, 400, 5), *range(200, 1000, 5)]
    rates = [planned(k) * (2 if 60 <= row < 80 else 1) for row, k in enumerate(steps)]
    assert faults(Log(steps, rates)) == [("scale", 300, 2)]


def test_skipped_updates_are_one_growing_offset():
    log = logged(lambda k: planned(k - k // 70), range(1000))
    (finding,) = audit(log, SCHEDULE).findings
    assert (finding.kind, finding.step, finding.amount) == ("offset", 70, -14)
    assert finding.message.endswith("and 14 updates behind it by step 980")


def test_doubling_past_the_end_is_a_jump():
    assert faults(logged(lambda k: planned(k + 600 * (k >= 600)), STEPS)) == [("jump", 600, None)]


def test_jump_of_another_size():
    assert faults(logged(lambda k: planned(k + 77 * (k >= 400)), STEPS)) == [("jump", 400, 77)]


@pytest.mark.parametrize(
    ("applied", "expected"),
    [
        (lambda k: 2 * planned(k - 4), [("offset", -4), ("scale", 2)]),
        (
            lambda k: planned(k) if k < 400 else planned(k - 400) / 2,
            [("restart", -400), ("scale", 0.5)],
        ),
    ],
)
def test_two_faults_that_begin_together(applied, expected):
    found = faults(logged(applied, range(1000)))
    assert [(kind, amount) for kind, _, amount in found] == expected


def test_scheduler_that_never_steps():
    assert faults(logged(lambda k: 0.0, STEPS)) == [("frozen", 5, None)]
    assert faults(logged(lambda k: 3e-4, STEPS)) == [("frozen", 0, None)]


def test_round_value_is_not_taken_for_a_rounded_one():
    log = Log(range(9), [1e-4] * 9)
    assert [kind for kind, *_ in faults(log, lrsched.constant(1.04e-4))] == ["scale"]


def test_a_stray_row_does_not_hide_a_later_fault():
    def applied(k):
        return 0.5 if k == 200 else planned(k - 700 * (k >= 700))

    assert faults(logged(applied, STEPS)) == [("mismatch", 200, None), ("restart", 700, -700)]


@pytest.mark.parametrize("form", ["float64", "4 digits"])
@pytest.mark.parametrize("change", [{"total": 1370}, {"end": 3e-5}, {"warmup": 130}])
def test_another_plan_is_one_mismatch(change, form):
    log = logged(lambda k: rate(RECIPE | change, k), STEPS, form=form)
    assert [kind for kind, *_ in faults(log)] == ["mismatch"]


def test_cosine_that_climbs_back_past_the_end():
    log = logged(lambda k: (1 + math.cos(math.pi * k / 100)) / 2, range(150))
    (finding,) = audit(log, lrsched.warmup_cosine(1, 100)).findings
    assert (finding.kind, finding.step) == ("mismatch", 101)
    assert "past the schedule's end" in finding.cause


def test_cycles_and_stairs():
    saw = lrsched.cosine_restarts(1, 50)
    log = logged(lambda k: (1 + math.cos(math.pi * (2 * k % 50) / 50)) / 2, range(400))
    assert faults(log, saw) == [("speed", 0, 2)]
    missed_drop = logged(lambda k: 0.1 if k < 30 else 0.01, range(90))
    assert faults(missed_drop, lrsched.multistep(0.1, [30, 60])) == [("frozen", 60, None)]


def test_optax_float32_arithmetic_is_no_fault():
    import optax

    stock = optax.warmup_cosine_decay_schedule(0, 3e-4, 100, 1000)
    assert faults(Log(STEPS, [float(stock(k)) for k in STEPS])) == []


def test_schedule_too_long_to_slow_down():
    log = Log(range(9), [0.3, 0.1, 0.7] * 3)
    assert faults(log, lrsched.warmup_cosine(1, 2**53, 10))[0][:2] == ("mismatch", 0)
