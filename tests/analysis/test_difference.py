import math
from fractions import Fraction

import numpy as np
import pytest

import lrsched as lr
from lrsched.analysis import difference
from lrsched.analysis.causes import Cause
from lrsched.analysis.difference import Gap, diff
from lrsched.ir import nodes
from lrsched.ir.compare import first_difference
from lrsched.numeric.limits import MAX_DEPTH
from tests.analysis.random_pairs import first_by_brute_force, random_pair

BILLION = 10**9
COSINE = lr.warmup_cosine(1, 1000, 100)


def brute_force(a, b, updates):
    ours, theirs = a.values(range(updates)), b.values(range(updates))
    return ours, theirs, first_by_brute_force(ours, theirs)


@pytest.mark.parametrize("seed", range(140))
def test_the_search_finds_the_first_difference(seed):
    a, b = random_pair(seed, 20_000)
    assert first_difference(a, b, 19_999) == brute_force(a, b, 20_000)[2]


@pytest.mark.parametrize("seed", range(40))
def test_a_short_run_is_exact(seed):
    a, b = random_pair(seed, 1000)
    gaps = [b(k) - a(k) for k in range(1000)]
    first = next((k for k in range(1000) if not math.isclose(a(k), b(k), rel_tol=1e-12)), None)
    found = diff(a, b, until=1000)
    assert (found.exact, found.summed_error) == (True, 0)
    assert (found.first and found.first.update) == first
    assert found.summed_gap == pytest.approx(math.fsum(gaps), abs=1e-12)
    if first is not None:
        assert abs(found.largest.b - found.largest.a) == pytest.approx(max(map(abs, gaps)), 1e-12)


@pytest.mark.parametrize("seed", range(18))
def test_a_long_run_is_estimated_within_the_stated_error(seed):
    updates = 1_500_000
    a, b = random_pair(seed, updates)
    ours, theirs, first = brute_force(a, b, updates)
    found = diff(a, b, until=updates)
    assert not found.exact
    assert (found.first and found.first.update) == first
    rounding = 1e-13 * ours.sum()
    assert abs(found.summed_gap - (theirs - ours).sum()) <= found.summed_error + rounding
    if first is not None:
        largest = abs(found.largest.b - found.largest.a)
        assert largest == pytest.approx(abs(theirs - ours).max(), rel=1e-9)


def test_a_billion_updates_match_closed_forms():
    found = diff(lr.warmup_linear(1, BILLION), lr.warmup_polynomial(1, BILLION, power=2))
    assert found.first.update == 1
    assert found.largest.update == pytest.approx(BILLION / 2, rel=1e-6)
    assert found.largest.b - found.largest.a == pytest.approx(-0.25, abs=1e-15)
    assert found.summed_a == pytest.approx((BILLION + 1) / 2, rel=1e-13)
    squares = (BILLION + 1) * (2 * BILLION + 1) / (6 * BILLION)
    assert found.summed_b == pytest.approx(squares, rel=1e-13)


def test_ten_million_cycles_are_summed_without_aliasing():
    found = diff(lr.cyclic(1, 50), lr.cyclic(1, 50, 51), until=100 * 101 * 10**5)
    assert found.summed_gap == pytest.approx(0, abs=1e-3)  # Every triangle averages a half.
    assert abs(found.largest.b - found.largest.a) == 1


def test_the_rates_that_are_read_do_not_grow_with_the_updates(monkeypatch):
    read, values = [], lr.Schedule.values
    monkeypatch.setattr(lr.Schedule, "values", lambda s, k: read.append(np.size(k)) or values(s, k))
    for updates in (BILLION, 10**15):
        read.clear()
        diff(lr.warmup_cosine(1, updates, 10), lr.wsd(1, updates, 20, decay="10%"))
        assert sum(read) < 2_000_000


def test_one_update_among_ten_thousand_parts():
    parts = [lr.constant(1 + i % 2, 100_000) for i in range(10_000)]
    spike = lr.sequence(lr.constant(1, 5), lr.constant(4, 1), lr.constant(1, 99_994))
    found = diff(lr.sequence(*parts), lr.sequence(*parts[:7000], spike, *parts[7001:]))
    assert found.first == found.largest == Gap(700_000_005, 1, 4)
    assert (found.updates, found.summed_gap, found.causes) == (BILLION, 3, ())


def test_whole_cycles_are_no_shift():
    cycles = lr.cyclic(1, 5, times=20)
    late_start = lr.switch(lr.constant(0), 30, lr.shift(cycles, 30))
    assert diff(cycles, late_start).causes == ()


def test_a_ceiling_that_only_clips_a_narrow_summit():
    bump = lr.ramp(0, 1, 1_000_000) * lr.ramp(1, 0, 700_000)
    clipped = lr.minimum(bump, 0.175 * (1 - 1e-6))
    assert first_difference(bump, clipped) == brute_force(bump, clipped, 700_000)[2] == 349_651


def test_a_table_in_stairs_over_a_long_run():
    table = lr.per_epoch(nodes.Table([1, 3, 2]), BILLION)
    assert diff(table, lr.constant(1)).summed_gap == pytest.approx(-3 * BILLION, rel=1e-12)


@pytest.mark.parametrize("n", [1, 7, 123, 2500])
@pytest.mark.parametrize(
    "schedule",
    [
        lr.warmup_cosine(1, BILLION, 2000),
        lr.inverse_sqrt(1, 100),
        lr.cyclic(1, 3000),
        lr.multistep(1, [4000, 9000]),
    ],
)
def test_a_shift_is_named_with_its_direction(schedule, n):
    ahead = lr.shift(schedule, n)
    assert diff(schedule, ahead, until=20_000).causes == (Cause("shifted", n),)
    assert diff(ahead, schedule, until=20_000).causes == (Cause("shifted", -n),)


@pytest.mark.parametrize(
    ("a", "b", "causes"),
    [
        (COSINE, lr.warmup_cosine(0.3, 1000, 100), [("scaled", 0.3)]),
        (COSINE, lr.with_warmup(COSINE, 50), [("shifted", -50)]),
        (lr.exponential(1, 0.5), lr.exponential(0.5, 0.5), [("shifted", 1), ("scaled", 0.5)]),
        (lr.constant(1, 100), lr.wsd(1, 200, decay=50), [("past_end", 100)]),
        (COSINE, lr.warmup_cosine(1, 1000, 101), []),
        (COSINE, lr.constant(0), []),
        (COSINE, lr.minimum(COSINE * 2, 1.99999), []),
        (lr.wsd(1, 100, 10, decay=0, end=1), lr.constant(1), []),
        (lr.constant(1e-30), lr.constant(1e10), []),
    ],
)
def test_causes_are_named_only_where_they_hold(a, b, causes):
    found = diff(a, b)
    assert not found.same
    assert [(cause.kind, cause.amount) for cause in found.causes] == causes


def test_a_schedule_at_the_depth_limit_is_still_compared():
    deep = lr.ramp(1, 0, 100)
    for _ in range(MAX_DEPTH - 1):
        deep = lr.shift(deep, 0)
    assert diff(deep, lr.ramp(0.99, 0, 99)).first == Gap(0, 1, 0.99)


def test_a_difference_past_both_ends_counts_unless_until_excludes_it():
    a, b = lr.constant(1, 10), lr.switch(lr.constant(1), 10, lr.constant(0, 0))
    found = diff(a, b)
    assert (found.first, found.largest, found.summed_gap) == (Gap(10, 1, 0), None, 0)
    assert found.causes == (Cause("past_end", 10),)
    assert diff(a, b, until=10).same


def test_the_horizon_of_open_ended_schedules_covers_their_first_difference():
    a = lr.inverse_sqrt(1, 100)
    found = diff(a, lr.inverse_sqrt(1, 100, end=0.01))
    assert found.first.update == 1_000_001  # sqrt(100 / k) passes 0.01 at a million.
    assert found.updates > found.largest.update > found.first.update


def test_tolerance():
    rounded = nodes.Table(COSINE.values(range(1001)).astype(np.float32).tolist())
    assert not diff(COSINE, rounded).same
    assert diff(COSINE, rounded, tolerance=2**-24).same


def test_stairs_that_drift_apart_late():
    a, b = (nodes.Clock(lr.ramp(1, 0, BILLION), x, stair=10) for x in (1, 1 + Fraction(1, 10**8)))
    assert diff(a, b).first.update == 100_000_009  # The first k >= 1e8 just below a stair.


def test_a_short_run_does_not_rely_on_the_search(monkeypatch):
    monkeypatch.setattr(difference, "first_difference", lambda *_: None)
    assert diff(COSINE, lr.cooldown(COSINE, 500, 10)).first.update == 501


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"until": 0}, "until=0"),
        ({"tolerance": -1}, "tolerance=-1"),
        ({"b": 3}, "b=3"),
        ({"peak_tolerance": 2}, "peak_tolerance=2"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(lr.ScheduleError, match=message):
        diff(**{"a": COSINE, "b": COSINE, **options})


def optax_cosine(lead=0, peak=3e-4):
    import optax

    theirs = optax.warmup_cosine_decay_schedule(0, peak, 100, 1000)
    return lr.from_callable(lambda k: theirs(k + lead), 1001)


def test_float32_arithmetic_passes_within_a_share_of_the_peak():
    ours, theirs = lr.warmup_cosine(3e-4, 1000, 100), optax_cosine()
    assert not diff(ours, theirs, tolerance=1e-4).same
    assert diff(ours, theirs).within_float32
    found = diff(ours, theirs, peak_tolerance=1e-6)
    assert (found.same, found.largest, found.within_float32) == (True, None, False)


@pytest.mark.parametrize(
    ("fault", "kind", "amount"), [({"lead": 1}, "shifted", 1), ({"peak": 6e-4}, "scaled", 2)]
)
def test_the_peak_tolerance_holds_for_the_causes(fault, kind, amount, cli, tmp_path):
    ours, theirs = lr.warmup_cosine(3e-4, 1000, 100), optax_cosine(**fault)
    assert (diff(ours, theirs).causes, diff(ours, theirs).within_float32) == ((), False)
    [cause] = diff(ours, theirs, peak_tolerance=1e-6).causes
    assert (cause.kind, cause.amount) == (kind, pytest.approx(amount, rel=1e-6))
    lr.save(ours, a := tmp_path / "a.json")
    lr.save(theirs, b := tmp_path / "b.json")
    assert f"(--peak-tolerance 1e-06): B is A {kind} by" in cli("diff", a, b).out
    assert f"Cause: B is A {kind} by" in cli("diff", a, b, "--peak-tolerance", 1e-6).out


def test_the_peak_is_that_of_the_updates_compared():
    a, b = (lr.sequence(lr.constant(low, 10), lr.constant(1, 10)) for low in (1e-9, 2e-9))
    assert diff(a, b, peak_tolerance=1e-6).same
    assert diff(a, b, until=10, peak_tolerance=1e-6).first == Gap(0, 1e-9, 2e-9)
