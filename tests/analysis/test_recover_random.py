"""Seeded random recipes, samplings and roundings: the right recipe or none, never a wrong one."""

import pytest

from lrsched.analysis import recover
from tests.analysis.logged_runs import OddRun, Run, SkippingRun


def written(run):
    return {"lrsched": 1, **{key: value for key, value in run.recipe.items() if value}}


def from_whole_log(run):
    """A line that stops at a floor is also the start of a longer line, so it may need its total."""
    found = recover(run.log())
    is_line = run.recipe["type"] == "warmup_linear" or run.recipe.get("shape") == "linear"
    if found.recipe is None and is_line and run.recipe["end"]:
        assert "--total" in found.notes[1], (run, found)
        return recover(run.log(), total=run.total)
    return found


@pytest.mark.parametrize("seed", range(25))
def test_whole_log_gives_the_recipe(seed):
    run = Run(seed)
    found = from_whole_log(run)
    assert found.recipe == written(run), (run, found)
    assert found.first_step in (run.first_step, None)


@pytest.mark.parametrize("seed", range(100, 108))
def test_first_part_of_an_exact_curve_gives_the_recipe(seed):
    run = Run(seed, ("warmup_cosine", "inverse_sqrt"), ("float64", "float32"))
    found = recover(run.log(share=run.rng.uniform(0.4, 0.8)))
    assert found.recipe == written(run), (run, found)


@pytest.mark.parametrize("seed", range(200, 220))
def test_first_part_gives_the_recipe_or_says_what_is_open(seed):
    run = Run(seed)
    share = run.rng.uniform(0.02, 0.85)
    found = recover(run.log(share=share))
    if found.recipe is None:
        assert "fits, but" in found.notes[0] or len(run.log(share=share)) < 5, (run, found)
    else:
        assert found.recipe == written(run), (run, found)


@pytest.mark.parametrize("has_total", [False, True])
def test_any_answer_is_within_2_percent_of_the_peak_after_the_log(has_total):
    answers = 0
    for seed in range(400, 430):
        run = OddRun(seed)
        log = run.log(share=run.rng.uniform(0.1, 0.97))
        if schedule := recover(log, total=run.total if has_total else None).schedule:
            later = range(log.steps[-1], run.total + 1)
            gaps = abs(schedule.values(later) - [run.rate(k) for k in later])
            assert gaps.max() <= 0.02 * run.recipe["peak"], (seed, run, schedule)
            answers += 1
    assert answers >= 5  # Refusing everything would pass too.


@pytest.mark.parametrize("seed", range(300, 305))
def test_log_with_skipped_updates_gives_the_recipe(seed):
    run = SkippingRun(seed)
    found = from_whole_log(run)
    assert found.recipe == written(run), (run, run.skips, found)
