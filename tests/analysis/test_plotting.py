import runpy
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

import lrsched as lr
from lrsched import shapes
from lrsched.analysis.plot_points import plot_points
from lrsched.analysis.plotting import plot
from lrsched.builders import edits, parts, recipes
from tests.analysis.random_pairs import random_pair
from tests.conftest import ROOT

BILLION = 10**9
WSD = lr.wsd(1, 100, 10, decay=20)


def curve(schedule, **options):
    return plot(schedule, **options).axes[0].lines[0].get_xydata()


@pytest.mark.parametrize("seed", range(12))
def test_each_column_keeps_its_extremes_to_a_fraction_of_the_height(seed):
    schedule, _ = random_pair(seed, 20_000)
    rates = schedule.values(range(20_000)).reshape(200, 100)
    points = plot_points(schedule, 19_999, 200)
    assert list(points) == sorted(points)
    assert all(rate == schedule(k) for k, rate in points.items())
    drawn = np.full(20_000, np.nan)
    drawn[list(points)] = list(points.values())
    for extreme in (np.nanmin, np.nanmax):
        missed = abs(extreme(drawn.reshape(200, 100), axis=1) - extreme(rates, axis=1))
        assert missed.max() <= 0.02 * rates.max()


def test_a_short_warm_up_and_a_spike_of_one_update_are_drawn():
    flat = lr.constant(1, BILLION // 3)
    points = curve(lr.sequence(lr.ramp(0, 2, 3), lr.constant(2, 1), flat, lr.constant(5, 1), flat))
    assert {(0, 0), (BILLION // 3 + 4, 5)} <= set(map(tuple, points))
    assert len(points) < 5000


def test_a_narrow_bump_inside_one_piece_is_drawn():
    bump = lr.ramp(0, BILLION, BILLION) * lr.exponential(1, 0.99)
    assert curve(bump, until=BILLION)[:, 1].max() > 0.9 * 100 * 0.99**100


def test_narrow_cycles_fill_their_band():
    rates = curve(lr.cyclic(1, 7), until=BILLION)[:, 1]
    assert (rates == 1).sum() >= 1200 <= (rates == 0).sum()


def test_boundaries_are_marked_unless_they_would_bury_the_curve():
    assert plot(WSD).axes[0].lines[1].get_xydata().tolist() == [[10, 1], [80, 1], [100, 0]]
    assert len(plot(lr.sequence(*[WSD] * 20)).axes[0].lines) == 1


def test_the_picture_ends_at_the_longest_total():
    lines = plot([WSD, lr.constant(1, 300), lr.inverse_sqrt(1, 200)]).axes[0].lines
    assert [line.get_xdata()[-1] for line in lines[::2]] == [300, 300, 300]


def test_log_scale_covers_the_decay():
    [ax] = plot(lr.ramp(1, 1e-4, 100, "geometric"), log=True).axes
    bottom, top = ax.get_ylim()
    assert ax.get_yscale() == "log"
    assert 1e-5 < bottom < 1e-4 and 1 < top < 10


def test_names_stay_text(tmp_path):
    names = ["_hidden", r"$\nonsense{$", "<b>&"]
    figure = plot(dict.fromkeys(names, WSD), tmp_path / "a.SVG")
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == names
    assert ElementTree.parse(tmp_path / "a.SVG").getroot().tag.endswith("svg")


def test_it_draws_on_given_axes():
    ax = Figure().add_subplot()
    assert plot(WSD, ax=ax) is ax.figure
    assert ax.lines and ax.get_legend() is None


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([[]], {}, "is empty"),
        (["a.yaml"], {}, "is not a schedule"),
        ([WSD, "a.jpg"], {}, ".png or .svg"),
        ([lr.constant(0)], {"log": True}, "every rate is 0"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(lr.ScheduleError, match=message):
        plot(*arguments, **options)


def test_a_notebook_gets_a_picture_without_pyplot(python):
    code = """if True:
        import sys, lrsched, lrsched.analysis.plotting
        assert "matplotlib" not in sys.modules
        print(lrsched.ramp(0, 1, 4)._repr_svg_())
        assert "matplotlib.pyplot" not in sys.modules
    """
    assert "<svg" in python("-c", code).stdout


def test_without_matplotlib_a_notebook_gets_the_text(monkeypatch):
    assert "<svg" in WSD._repr_svg_()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert WSD._repr_svg_() is None
    with pytest.raises(lr.ScheduleError, match=r"\[plot\] extra"):
        plot(WSD)


def test_the_gallery_has_every_shape_recipe_part_and_edit():
    pictures = dict(runpy.run_path(str(ROOT / "docs/make_images.py"))["gallery"]())
    assert set(pictures["shapes"]) == set(shapes._SHAPES)
    assert set(pictures["recipes"]) == set(recipes.__all__)
    assert set(pictures["edits"]) == set(edits.__all__)
    assert set(pictures["parts"]) == {*parts.__all__, "sum", "product"}
    assert all((ROOT / f"docs/images/{name}.png").is_file() for name in pictures)
