import json

import pytest

import lrsched
from lrsched.analysis import Log, audit
from lrsched.analysis.plotting import plot_audit
from tests.analysis.logged_runs import rate

RECIPE = {"type": "warmup_cosine", "peak": 3e-4, "total": 1000, "warmup": 100, "end": 3e-5}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "plan.json").write_text(json.dumps({"lrsched": 1, **RECIPE}))
    for name, speed, last in (("clean", 1, 1000), ("fast", 2, 1000), ("early", 1, 90)):
        rows = (f"{k},{rate(RECIPE, speed * (k - 1)):g}\n" for k in range(10, last + 1, 10))
        (tmp_path / f"{name}.csv").write_text("step,lr\n" + "".join(rows))


def test_clean_run(cli):
    done = cli("audit", "clean.csv", "plan.json")
    assert (done.code, done.err) == (0, "")
    assert done.out.splitlines() == [
        "clean.csv: 100 rows of 'lr' by 'step', 10 to 1000, 6 significant digits",
        "The log numbers updates from 1.",
        "Only that numbering passes. If the trainer counts from 0, the run is one update behind: "
        "check with --first-step 0.",
        "No findings: every logged rate follows the schedule.",
    ]
    done = cli("audit", "clean.csv", "plan.json", "--json")
    assert (done.code, json.loads(done.out)) == (0, {"findings": []})
    assert cli("audit", "clean.csv", "plan.json", "--first-step", 0).code == 1


@pytest.mark.parametrize(("counts_from", "lead", "way"), [(0, -1, "behind"), (1, 1, "ahead")])
def test_a_run_that_is_one_update_off_says_which_numbering_passed(
    cli, tmp_path, counts_from, lead, way
):
    rows = (f"{k},{rate(RECIPE, k - counts_from + lead)}\n" for k in range(10, 1000, 10))
    (tmp_path / "off.csv").write_text("step,lr\n" + "".join(rows))
    done = cli("audit", "off.csv", "plan.json")
    assert done.code == 0
    assert f"numbers updates from {1 - counts_from}" in done.out
    assert f"one update {way}: check with --first-step {counts_from}" in done.out
    assert f"--first-step {counts_from}" in cli("audit", "off.csv", "plan.json", "--json").err
    assert cli("audit", "off.csv", "plan.json", "--first-step", counts_from).code == 1
    stated = cli("audit", "off.csv", "plan.json", "--first-step", 1 - counts_from)
    assert (stated.code, "--first-step" in stated.out) == (0, False)


def test_finding(cli):
    done = cli("audit", "fast.csv", "plan.json")
    assert done.code == 1
    assert "speed from step 10: the schedule runs 2 times too fast" in done.out
    assert "Accelerate" in done.out
    (finding,) = json.loads(cli("audit", "fast.csv", "plan.json", "--json").out)["findings"]
    assert list(finding) == ["kind", "step", "amount", "logged", "expected", "message", "cause"]
    assert list(finding.values())[:5] == ["speed", 10, 2, 5.4e-5, pytest.approx(2.7e-5)]


def test_plot_leaves_the_report_and_the_status(cli, tmp_path):
    done = cli("audit", "fast.csv", "plan.json", "--json", "--plot", "a.svg")
    assert (done.code, len(json.loads(done.out)["findings"])) == (1, 1)
    assert "1: speed from step 10" in (tmp_path / "a.svg").read_text()


def test_plot_has_the_rows_at_their_updates_and_a_line_at_each_finding():
    plan, steps = lrsched.load("plan.json"), range(10, 1001, 10)
    log = Log(steps, [rate(RECIPE, (step - 1) % 600) for step in steps])
    lines = plot_audit(log, plan, audit(log, plan), "a.png").axes[0].lines
    drawn = {line.get_label(): line.get_xydata().tolist() for line in lines}
    assert drawn["logged"] == [[k, rate(RECIPE, k % 600)] for k in range(9, 1000, 10)]
    assert drawn["scheduled"][-1] == [1000, 3e-5]
    assert drawn["1: restart from step 601"][0][0] == 600


@pytest.mark.parametrize("output", ["found.yaml", "found.JSON"])
def test_recovered_file_passes_the_audit(cli, output):
    done = cli("recover", "clean.csv", "-o", output)
    assert done.code == 0
    assert "lrsched: 1\ntype: warmup_cosine\npeak: 0.0003\ntotal: 1000\n" in done.out
    assert "Residual: at most" in done.out
    assert lrsched.load(output) == lrsched.load("plan.json")
    assert cli("audit", "clean.csv", output).code == 0
    assert json.loads(cli("recover", "clean.csv", "--json").out)["recipe"]["warmup"] == 100


def test_undetermined_schedule_leaves_no_file(cli, tmp_path):
    done = cli("recover", "early.csv", "-o", "found.yaml")
    assert done.code == 1
    assert "does not determine the schedule" in done.out
    assert not (tmp_path / "found.yaml").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("audit", "absent.csv", "plan.json"), "absent.csv: cannot be read"),
        (("audit", "clean.csv", "plan.json", "--column", "eta"), "has no column 'eta'"),
        (("audit", "clean.csv", "plan.json", "--plot", "a.txt"), ".png or .svg"),
        (("audit", "clean.csv", "plan.json", "--plot", "clean.csv"), "is the input"),
        (("recover", "clean.csv", "-o", "found.txt"), "names no format"),
        (("recover", "plan.json", "-o", "./plan.json"), "is the input"),
        (("recover", "clean.csv", "--total", "soon"), "total='soon'"),
    ],
)
def test_bad_input(cli, arguments, message):
    done = cli(*arguments)
    assert (done.code, done.out) == (2, "")
    assert message in done.err


def test_names_stay_text(cli, tmp_path):
    (tmp_path / "[red].csv").write_text(
        "step,[b]lr\x1b[2J\n" + "".join(f"{k},1\n" for k in range(1, 191))
    )
    done = cli("recover", "[red].csv", "--total", 190)
    assert done.out.startswith("[red].csv: 190 rows of '[b]lr\\x1b[2J'")
    assert "from 0 or from 1 fits equally well" in done.out
    assert "\x1b" not in done.out


@pytest.mark.parametrize("command", ["audit", "recover"])
def test_help_has_an_example(cli, command):
    assert f"Example: lrsched {command} " in cli(command, "--help").out


def test_commands_import_numpy_only_when_run(python):
    code = "import sys, lrsched.cli.audit, lrsched.cli.recover; print('numpy' in sys.modules)"
    assert python("-c", code).stdout == "False\n"


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_a_schedule_in_the_place_of_the_log(cli, tmp_path, suffix):
    lrsched.save(lrsched.wsd(1, 100, 10, decay=20), path := tmp_path / f"wsd.{suffix}")
    done = cli("audit", path, path)
    assert done.code == 2 and "is a schedule file, and no log" in done.err
