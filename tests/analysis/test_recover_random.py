"""Seeded random recipes, samplings and roundings: the right recipe or none, never a wrong one."""

import pytest

from lrsched.analysis.recovery import recover
from tests.analysis.logged_runs import Run, SkippingRun


def written(run):
    return {"lrsched": 1, **{key: value for key, value in run.recipe.items() if value}}


@pytest.mark.parametrize("seed", range(25))
def test_whole_log_gives_the_recipe(seed):
    run = Run(seed)
    found = recover(run.log())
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
    elif found.recipe["type"] == "with_warmup":
        assert found.schedule(run.total) == run.recipe["peak"], (run, found)
        assert "a later decay cannot be seen" in found.notes[0], (run, found)
    else:
        assert found.recipe == written(run), (run, found)


@pytest.mark.parametrize("seed", range(300, 305))
def test_log_with_skipped_updates_gives_the_recipe(seed):
    run = SkippingRun(seed)
    found = recover(run.log())
    assert found.recipe == written(run), (run, run.skips, found)
