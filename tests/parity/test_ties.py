"""One ulp is a tie only where the exact rate lies on a float32 rounding boundary."""

import json
import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest

import lrsched
from lrsched.ir import nodes
from lrsched.parity import assert_parity, check, harness
from lrsched.parity.catalogue import catalogue
from lrsched.parity.resolution import is_tie
from tests.parity.support import answering, first_differences, writing

ULP = 2.0**-23
MIDDLE = 1 + ULP / 2  # Between float32's 1 and the next number up.


def with_rate(rate):
    """A schedule that has this rate at update 9 alone."""
    return nodes.Table([*[0.5] * 9, rate, *[0.5] * 30])


def test_a_real_tie():
    s, k = lrsched.inverse_sqrt(3e-4, warmup=800_001), 24_037_495
    ours, cudas = float(np.float32(5.4729553e-05)), float(np.float32(5.4729557e-05))
    with mpmath.workdps(60):
        exact = mpmath.mpf(3e-4) * mpmath.sqrt(mpmath.mpf(800_001) / k)
        assert abs(exact - (ours + cudas) / 2) < math.ulp(ours)
    assert is_tie(s, k, cudas)
    assert not is_tie(s, k, ours)
    assert not is_tie(s, k, float(np.nextafter(np.float32(ours), np.float32(0))))
    assert not is_tie(s, k - 1, float(np.nextafter(np.float32(s(k - 1)), np.float32(1))))


@pytest.mark.parametrize(
    ("float64_ulps", "applied", "tie"),
    [
        (-4, 1 + ULP, True),
        (-5, 1 + ULP, False),
        (4, 1, True),
        (5, 1, False),
        (0, 1 + 2 * ULP, False),
        (0, 1 - ULP / 2, False),
        (0, math.nan, False),
    ],
)
def test_the_width_of_a_tie(float64_ulps, applied, tie):
    assert is_tie(with_rate(MIDDLE + float64_ulps * 2.0**-52), 9, applied) is tie


def test_the_exact_rate_decides_and_not_the_float64_one():
    """A steep power magnifies the rounding of its base, so `s(k)` is far from the exact rate."""
    shape = lrsched.shapes.Polynomial(200)
    s = lrsched.ramp(MIDDLE / lrsched.ramp(1, 0, 10, shape)(1), 0, 10, shape)
    exact = Fraction(s.start) * Fraction(9, 10) ** 200
    assert abs(s(1) - MIDDLE) <= 2.0**-52 and abs(exact - MIDDLE) > 10 * 2.0**-52
    assert not is_tie(s, 1, 1.0) and not is_tie(s, 1, 1 + ULP)


@pytest.mark.parametrize("name", catalogue())
def test_an_ordinary_rate_is_no_tie(name):
    s = catalogue()[name]
    for k in range(1, 300, 7):
        assert not is_tie(s, k, float(np.nextafter(np.float32(s(k)), np.float32(1))))


def test_a_tie_is_reported_and_passes(cli, tmp_path, monkeypatch):
    lrsched.save(with_rate(MIDDLE), tmp_path / "s.json")
    monkeypatch.setattr(harness.lrsched, "to_optax", answering({9: 1 + ULP}))
    done = cli("parity", tmp_path / "s.json", "--json", tmp_path / "report.json")
    assert done.code == 0
    assert "tie at 9" in done.out
    assert "no differing update in 37 runs, but for ties in 7." in done.out
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert results[1]["ties"] == [{"update": 9, "expected": 1, "applied": 1 + ULP}]
    assert_parity(with_rate(MIDDLE))


def test_a_tie_hides_no_later_fault():
    faulty = answering({9: 1 + ULP, 12: 0.5 + ULP / 2})
    found = first_differences(check(with_rate(MIDDLE), to_optax=faulty))
    assert found["curves", "optax"] == found["curves", "optax, vectorised"] == 12


def test_torch_has_no_ties():
    report = check(with_rate(MIDDLE), to_torch=writing({9: 1 + ULP}))
    assert first_differences(report)["curves", "torch adamw, fused, tensor rate"] == 9
    assert report.ties == []
