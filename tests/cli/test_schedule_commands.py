"""show, plot, diff and convert, and the reading of files that they share."""

import io
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lrsched as lr
from lrsched.cli import main
from lrsched.cli.sources import is_schedule_file
from lrsched.files import syntax

OURS = "lrsched: 1\ntype: warmup_linear\npeak: 1\ntotal: 10\nwarmup: 20%\n"
RATES = [0, 0.5, 1, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125]
CONFIG = {"learning_rate": 1, "lr_scheduler_type": "linear", "warmup_steps": 2}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ours.yaml").write_text(OURS)
    Path("config.json").write_text(json.dumps(CONFIG))
    lr.save(lr.inverse_sqrt(1, 4), "endless.json")


def saved(schedule, name="b.json"):
    lr.save(schedule, name)
    return name


@pytest.mark.parametrize("command", ["show", "plot", "diff", "convert"])
def test_help_has_an_example(cli, command):
    assert f"Example: lrsched {command} " in cli(command, "--help").out


def test_version(cli):
    assert cli("--version").out == f"lrsched {lr.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show missing.yaml", "missing.yaml: cannot be read"),
        ("show ours.yaml --total 5", "--total 5 completes a trainer's config"),
        ("show ours.yaml --hyperparam beta1", "--hyperparam beta1 completes"),
        ("show config.json --total 0", "--total='0' is too small"),
        ("show ours.yaml --at -1", "--at='-1' is negative"),
        ("show ours.yaml --csv --json", "keep one"),
        ("show ours.yaml --at 1 --until 5", "--until 5 has no effect"),
        ("show endless.json --csv", "give --until"),
        ("plot ours.yaml -o a.gif", ".png or .svg"),
        ("plot ours.yaml -o nowhere/a.png", "cannot be written"),
        ("plot ours.yaml -o ours.yaml", "is the input"),
        ("diff ours.yaml ours.yaml --until 0", "until='0'"),
        ("convert config.json --total 10 -o ./config.json", "is the input"),
        ("convert ours.yaml -o config.json", "is not a schedule file, and would be lost"),
        ("convert ours.yaml -o a.txt", "names no format"),
    ],
)
def test_bad_input_is_status_2_and_writes_nothing(cli, arguments, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    run = cli(*arguments.split())
    assert (run.code, run.out) == (2, "")
    assert message in run.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "# note\n" + OURS + "peak: 2\n", "duplicate key 'peak'"),
        ("a.yaml", "# note\n" + OURS + "learning_rate: 2\n", "has no key 'learning_rate'"),
        ("a.yaml", "# note\n" + OURS + "end: !include x\n", "is not plain data"),
        ("a.json", '{"type": "ramp", "lrsched": 1,', "is not valid JSON"),
        ("a.toml", "lrsched = 99", "newer format"),
        ("a.txt", OURS, "names no format"),
    ],
)
def test_a_broken_file_of_ours_gives_our_error(cli, name, text, message):
    Path(name).write_text(text)
    assert message in cli("show", name).err


def test_only_a_key_at_the_top_makes_a_file_ours():
    Path("a.yaml").write_text("# lrsched: 1\nrun:\n  lrsched: cosine\n")
    Path("b.yaml").write_text("# note\n" + OURS, encoding="utf-16")
    os.mkfifo("pipe")
    names = ["a.yaml", "b.yaml", "pipe", "."]
    assert [is_schedule_file(Path(name)) for name in names] == [False, True, False, False]


def test_show_report(cli):
    run = cli("show", "ours.yaml")
    assert run.code == 0
    assert run.out.splitlines()[:6] == [
        "ours.yaml: 10 updates, peak 1",
        "",
        "phase           from   updates  first rate  last rate",
        "linear warm-up     0         2           0        0.5",
        "linear decay       2         8           1      0.125",
        "hold              10  for ever           0",
    ]
    assert max(map(len, run.out.splitlines())) <= 80
    assert "\x1b" not in run.out


def test_show_values(cli):
    assert cli("show", "ours.yaml", "--at", 1, "--at", "50%").out == "0.5\n0.625\n"
    report = json.loads(cli("show", "ours.yaml", "--at", 3, "--json").out)
    assert report == {"rates": [{"update": 3, "rate": 0.875}]}
    rows = "".join(f"{k},{float(rate)}\n" for k, rate in enumerate(RATES))
    assert cli("show", "ours.yaml", "--csv").out == "step,lr\n" + rows
    assert cli("show", "config.json", "--total", 10, "--csv").out == "step,lr\n" + rows
    assert cli("show", "endless.json", "--csv", "--until", 2).out == "step,lr\n0,0.0\n1,0.25\n"


def test_show_lists_every_phase_only_in_json(cli):
    name = saved(lr.sequence(*[lr.constant(i, 1) for i in range(99)]))
    assert "(80 more)" in cli("show", name).out
    assert len(json.loads(cli("show", name, "--json").out)["phases"]) == 100


def test_show_in_an_ascii_locale_keeps_a_spike(monkeypatch):
    flat = lr.constant(1, 10**9)
    name = saved(lr.sequence(flat, lr.constant(9, 1), flat), "é.json")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    with pytest.raises(SystemExit, match="0"):
        main(["show", name])
    lines = raw.getvalue().decode().splitlines()
    assert lines[0].startswith(r"\xe9.json")
    assert [line.split() for line in lines if line.startswith("9 |")] == [["9", "|", "*"]]


def test_show_imports_no_heavy_library(python):
    imported = python("-X", "importtime", "-m", "lrsched", "show", "ours.yaml").stderr
    names = {line.rpartition("|")[2].strip() for line in imported.splitlines()}
    assert "typer" in names
    assert not names & {"torch", "jax", "optax", "numpy", "matplotlib"}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [("show endless.json --csv --until 1B", 0), ("diff ours.yaml endless.json", 1)],
)
def test_a_closed_pipe_is_quiet_and_keeps_the_status(arguments, code):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "lrsched", *arguments.split()]
    env = {**os.environ, "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, env=env, timeout=600)
    os.close(writing)
    assert (done.returncode, done.stderr) == (code, b"")


def test_a_file_name_stays_text(cli):
    name = saved(lr.constant(1, 5), "_[red]$\\x{$\x1b[2J\ntype: x.json")
    escaped = r"_[red]$\x{$\x1b[2J\ntype: x.json"
    assert escaped in cli("show", name).out
    assert escaped in cli("diff", name, name).out
    assert cli("plot", name, "-o", "a.svg").code == 0
    assert escaped in Path("a.svg").read_text()
    assert cli("convert", name, "-o", "a.yaml").code == 0
    assert lr.load("a.yaml") == lr.constant(1, 5)


def test_plot_tells_files_of_one_name_apart(cli):
    Path("old").mkdir()
    assert cli("plot", "ours.yaml", saved(lr.constant(1), "old/ours.yaml"), "-o", "a.svg").code == 0
    assert "old/ours.yaml" in Path("a.svg").read_text()
    assert cli("plot", "endless.json", "--log", "--until", "20k", "-o", "a.png").code == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")


def test_diff_of_our_file_and_a_config(cli):
    run = cli("diff", "ours.yaml", "config.json", "--total", 10)
    assert (run.code, run.out.splitlines()[-1]) == (0, "The rates are the same at every update.")
    run = cli("diff", "ours.yaml", "config.json", "--total", 20, "--until", 3)
    assert (run.code, run.out.splitlines()[-1]) == (0, "The rates are the same at updates 0 to 2.")


@pytest.mark.parametrize("updates", [10, 10**9])
def test_diff_says_when_equal_rates_were_only_sampled(cli, updates):
    a = lr.ramp(1, 0, updates)
    run = cli("diff", saved(a, "a.json"), saved(a * 0.5 + a * 0.5))
    assert (run.code, "sampled" in run.out) == (0, updates > 10)
    assert "sampled" not in cli("diff", "a.json", "a.json").out


def test_diff_json(cli):
    run = cli("diff", "ours.yaml", saved(lr.warmup_linear(2, 10, 2)), "--json")
    assert run.code == 1
    assert json.loads(run.out) == {
        "same": False,
        "updates": 10,
        "first": {"update": 1, "a": 0.5, "b": 1},
        "largest": {"update": 2, "a": 1, "b": 2},
        "summed_a": math.fsum(RATES),
        "summed_b": 10,
        "summed_gap": 5,
        "summed_error": 0,
        "exact": True,
        "within_float32": False,
        "causes": [{"kind": "scaled", "amount": 2}],
    }


@pytest.mark.parametrize(
    ("a", "b", "lines"),
    [
        (lr.ramp(1, 0, 10), lr.ramp(0.9, 0, 9), ["runs ahead: B(k) = A(k + 1)", "gap -1 (-18.2%)"]),
        (lr.ramp(0.9, 0, 9), lr.ramp(1, 0, 10), ["runs behind: B(k) = A(k - 1)"]),
        (lr.constant(1), lr.constant(1.000000001), ["(A 1, B 1.000000001)", "updates 0 to 999"]),
        (lr.constant(1, 5), lr.cooldown(lr.constant(1), 5, 0), ["past the end", "no gap"]),
        (lr.constant(0), lr.constant(1, 10**9), ["largest gap found", "these are estimates"]),
    ],
)
def test_diff_report(cli, a, b, lines):
    run = cli("diff", saved(a, "a.json"), saved(b))
    assert run.code == 1
    assert [line for line in lines if line not in run.out] == []


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_convert(cli, name):
    assert cli("convert", "config.json", "--total", 10, "-o", name).code == 0
    assert lr.load(name).values(range(10)).tolist() == RATES


def test_convert_prints_the_phases_above_the_nodes(cli):
    text = cli("convert", "config.json", "--total", 10).out
    assert text.startswith("# From config.json: 10 updates, peak 1\n")
    assert "# linear decay" in text
    assert "- {type: ramp, start: 1.0, end: 0.0, steps: 8, shape: linear}\n" in text


def test_convert_never_writes_a_file_that_cannot_be_loaded(cli, monkeypatch):
    monkeypatch.setitem(syntax.BY_SUFFIX, ".yaml", syntax.BY_SUFFIX[".yaml"]._replace(max_bytes=99))
    assert "a name that ends in .json" in cli("convert", "endless.json", "-o", "a.yaml").err
    assert not Path("a.yaml").exists()


@pytest.mark.parametrize(("command", "name"), [("convert", "endless.json"), ("plot", "a.svg")])
def test_a_written_file_is_announced(cli, command, name):
    run = cli(command, "ours.yaml", "-o", name)
    assert (run.code, run.out, run.err) == (0, "", f"Wrote {name}\n")


def test_a_total_for_only_one_of_two_configs_suggests_converting(cli):
    Path("fixed.json").write_text(json.dumps(CONFIG | {"max_steps": 20}))
    assert "convert that first" in cli("diff", "config.json", "fixed.json", "--total", 10).err
    assert "convert" not in cli("diff", "ours.yaml", "fixed.json", "--total", 10).err


@pytest.mark.parametrize(("later", "mentioned"), [(1, True), (1.001, False)])
def test_diff_mentions_the_tolerance_only_if_it_would_help(cli, later, mentioned):
    b = saved(lr.sequence(lr.constant(1 + 1e-7, 5), lr.constant(later, 5)))
    run = cli("diff", saved(lr.constant(1, 10), "a.json"), b)
    assert (run.code, "--peak-tolerance 1e-06" in run.out) == (1, mentioned)


def test_a_log_of_any_size_is_named_as_one(cli):
    with open("run.csv", "wb") as log:
        log.truncate(2**27)
    assert "run.csv: is a log" in cli("show", "run.csv").err
