"""Audit and recover on files as users export them, each with one fault or none."""

import pytest

from lrsched.analysis import audit, recover
from tests.analysis.exported_logs import FAULTS, Export

# Each shape with each fault, then logs whose short values hide a leap's size or a lag's growth.
SEEDS = [*range(44), 106, 182, 267, 377, 490, 998]


@pytest.mark.parametrize("seed", SEEDS)
def test_one_fault_is_one_finding(seed, tmp_path):
    run = Export(seed)
    findings = audit(run.write(tmp_path / "log"), run.schedule()).findings
    kind = FAULTS[run.fault]
    assert [finding.kind for finding in findings] == ([kind] if kind else []), run
    if kind:
        earliest, latest = run.onset()
        assert earliest <= findings[0].step <= latest, run
    if run.amount:
        # One update of an offset may be the other numbering.
        assert abs(findings[0].amount - run.amount) <= (kind == "offset"), run


@pytest.mark.parametrize("seed", [0, 11, 22, 33, 55, 99])
@pytest.mark.parametrize("part", ["whole", "sparse", "half"])
def test_recover_is_right_or_says_that_it_cannot(seed, part, tmp_path):
    run = Export(seed)
    steps = run.steps()
    kept = {"whole": steps, "sparse": steps[:: len(steps) // 20], "half": steps[: len(steps) // 2]}
    found = recover(run.write(tmp_path / "log", kept[part]))
    if found.recipe or part == "whole":
        assert found.recipe == run.recipe(), run
    else:
        assert "fits, but" in found.notes[0], run
