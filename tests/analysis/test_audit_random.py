"""Planted faults in seeded random schedules, samplings and roundings."""

import pytest

import lrsched
from lrsched.analysis import audit
from tests.analysis.logged_runs import Run, rate

SEEDS = 15
# A plateau hides where a fault starts, and makes a restart look like a jump.
MOVING = ("warmup_cosine", "warmup_linear", "warmup_polynomial", "inverse_sqrt")


def midway(run, low=0.25, high=0.4):
    return run.rng.randrange(int(low * run.total), int(high * run.total))


def clean(run):
    return run.rate, []


def lag(run):
    by = run.rng.choice([-6, -3, 3, 5])
    return lambda k: run.rate(k + by), [("offset", 0)]


def skipped_updates(run):
    skips = {2, 3, 4, *(run.rng.randrange(run.total) for _ in range(6))}
    return lambda k: run.rate(k - sum(skip < k for skip in skips)), [("offset", 3)]


def fast(run):
    times = run.rng.choice([2, 3, 4, 8])
    return lambda k: run.rate(times * k), [("speed", 0)]


def slow(run):
    times = run.rng.choice([2, 4, 8])
    return lambda k: run.rate(k / times), [("speed", 0)]


def per_epoch(run):
    epoch = run.total // 20 + run.rng.choice([0, 1, 7])
    run.steps = list(range(run.first_step, run.total, max(run.total // 5000, 1)))
    return lambda k: run.rate(k // epoch), [("speed", 0)]


def fast_after_resume(run):
    at = midway(run)
    return lambda k: run.rate(k + max(k - at, 0)), [("speed", at)]


def doubled(run):
    at = midway(run)
    return lambda k: run.rate(k + at * (k >= at)), [("jump", at)]


def restarted(run):
    at = midway(run, 0.3, 0.8)
    return lambda k: run.rate(k - at * (k >= at)), [("restart", at)]


def frozen(run):
    at = midway(run, 0.3, 0.7)
    return lambda k: run.rate(min(k, at)), [("frozen", at)]


def frozen_for_a_while(run):
    at, pause = midway(run), run.total // 5
    return lambda k: run.rate(min(k, max(at, k - pause))), [("frozen", at)]


def scaled(run):
    at, factor = run.rng.choice([0, midway(run)]), run.rng.choice([0.1, 0.5, 2, 8, 2**0.5])
    return lambda k: run.rate(k) * (factor if k >= at else 1), [("scale", at)]


def other_shape(run):
    shape = "warmup_linear" if run.recipe["type"] == "warmup_cosine" else "warmup_cosine"
    other = {"type": shape, "total": run.total, "end": 0.0}
    other |= {key: run.recipe[key] for key in ("peak", "warmup")}
    return lambda k: rate(other, k), [("mismatch", run.recipe["warmup"])]


def doubled_restarted_and_frozen(run):
    jump, restart, stop = midway(run, 0.2, 0.25), midway(run, 0.4, 0.5), midway(run, 0.8, 0.9)

    def applied(k):
        return run.rate(k + jump * (k >= jump) if k < restart else min(k, stop) - restart)

    return applied, [("jump", jump), ("restart", restart), ("frozen", stop)]


def fast_and_scaled(run):
    return lambda k: 4 * run.rate(2 * k), [("speed", 0), ("scale", 0)]


FAULTS = [
    *(clean, lag, skipped_updates, fast, slow, per_epoch, fast_after_resume, doubled, restarted),
    *(frozen, frozen_for_a_while, scaled, other_shape, doubled_restarted_and_frozen),
    fast_and_scaled,
]


def check(fault, seed):
    run = Run(seed, MOVING) if fault not in (clean, fast, scaled) else Run(seed)
    applied, planted = fault(run)
    report = audit(run.log(applied), lrsched.from_dict(run.recipe))
    assert [f.kind for f in report.findings] == [kind for kind, _ in planted], (run, report)
    for finding, (_, at) in zip(report.findings, planted, strict=True):
        # A fault shows in the next row, or in a rounded log once it outgrows the last digit.
        late = 2 * run.every + 2 + (0 if run.form == "float64" else run.total // 100)
        assert at - 2 <= finding.step <= at + late, (run, planted, finding)
    if not planted:
        assert report.first_step in (run.first_step, None)


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_named_once_with_its_step(fault):
    for seed in range(SEEDS):
        check(fault, seed)
