import pytest

import lrsched as lr
from lrsched.analysis.horizon import horizon
from lrsched.analysis.summary import Phase, summarize
from lrsched.shapes import Composed, Polynomial


def test_lengths_are_resolved_and_edges_have_their_rates():
    summary = summarize(lr.wsd(2, 100, "4%", decay="25%", end="50%"))
    assert (summary.total, summary.peak) == (100, 2)
    assert summary.phases == (
        Phase("linear warm-up", 0, 4, 0, 1.5),
        Phase("constant", 4, 71, 2, 2),
        Phase("linear decay", 75, 25, 2, 1.04),
        Phase("hold", 100, None, 1, None),
    )


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (lr.constant(1), {0: "constant"}),
        (lr.constant(1, 0), {0: "hold"}),
        (lr.constant(1, 5), {0: "constant", 5: "hold"}),
        (lr.inverse_sqrt(1, 1), {0: "linear", 1: "power law"}),
        (lr.cosine_restarts(1, 10, times=3), {0: "cycles", 30: "hold"}),
        (lr.ramp(0, 1, 4) * lr.ramp(1, 0, 8), {0: "product", 4: "linear decay", 8: "hold"}),
        (lr.maximum(lr.ramp(1, 0, 8), 2), {0: "constant", 8: "hold"}),
        (
            lr.sequence(lr.constant(0, 2), lr.ramp(0, 1, 4, Composed(Polynomial(2), "cosine"))),
            {0: "constant", 2: "composed(polynomial(2), cosine) rise", 6: "hold"},
        ),
    ],
)
def test_names(schedule, expected):
    assert {phase.start: phase.name for phase in summarize(schedule).phases} == expected


@pytest.mark.parametrize(
    ("schedule", "least", "most"),
    [
        (lr.warmup_cosine(1, 777), 777, 777),
        (lr.constant(1), 1000, 1000),
        (lr.multistep(1, [50, 80]), 100, 100),
        (lr.cyclic(1, 50), 400, 500),
        (lr.cosine_restarts(1, 10, growth=2), 310, 310),
        (lr.inverse_sqrt(1, 100), 1600, 3200),
        (lr.exponential(1, 0.5, every=10**6), 2 * 10**6, 4 * 10**6),
        (lr.step_decay(1, 2, 0.999), 2700, 5400),
    ],
)
def test_the_default_horizon_shows_the_schedule(schedule, least, most):
    assert least <= horizon(schedule) <= most
