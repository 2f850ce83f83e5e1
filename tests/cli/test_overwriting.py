"""A command replaces only an earlier result of its own kind, unless it is given --force."""

import io
import json
from pathlib import Path

import pytest

import lrsched.parity
from lrsched.parity import Report

PLAN = "lrsched: 1\ntype: warmup_linear\npeak: 1\ntotal: 64\n"
WRITERS = [
    "convert plan.yaml -o out.yaml",
    "convert plan.yaml -o out.json",
    "recover log.csv -o out.yaml",
    "recover log.csv -o out.json",
    "plot plan.yaml -o out.png",
    "plot plan.yaml -o out.svg",
    "audit log.csv plan.yaml --plot out.png",
    "audit log.csv plan.yaml --plot out.svg",
    "parity plan.yaml --json out.json",
]


def figure(kind):
    from matplotlib.figure import Figure

    Figure().savefig(picture := io.BytesIO(), format=kind)
    return picture.getvalue()


OTHER_FILES = {
    "a model's config": json.dumps({"model_type": "llama", "hidden_size": 64}).encode(),
    "a trainer's config": b"learning_rate: 3.0e-4\nlr_scheduler_type: cosine\nmax_steps: 9\n",
    "a config with our key": json.dumps({"lrsched": "cosine", "batch_size": 8}).encode(),
    "a config around a schedule": (PLAN + "batch_size: 8\n").encode(),
    "a reply that is no report": b'{"ok": true, "results": []}',
    "a list": b"[1]",
    "bytes": b"\xff\x00[",
    "another PNG": figure("png"),
    "another SVG": figure("svg"),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plan.yaml").write_text(PLAN)
    Path("log.csv").write_text("step,lr\n" + "".join(f"{k},{1 - k / 64}\n" for k in range(64)))
    empty = Report(results=(), device="cpu", devices={}, versions={})
    monkeypatch.setattr(lrsched.parity, "check", lambda *_, **__: empty)  # The real one is slow.


def contents():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize("command", WRITERS)
def test_another_file_is_replaced_only_with_force(cli, command):
    *_, name = words = command.split()
    for what, content in OTHER_FILES.items():
        Path(name).write_bytes(content)
        before, done = contents(), cli(*words)
        assert (done.code, done.out, "--force" in done.err) == (2, "", True), what
        assert contents() == before, what
    assert cli(*words, "--force").code == 0
    assert Path(name).read_bytes() != content


@pytest.mark.parametrize("command", WRITERS)
def test_an_empty_file_and_an_earlier_result_are_replaced(cli, command):
    *_, name = words = command.split()
    Path(name).touch()
    assert cli(*words).code == cli(*words).code == 0
    assert Path(name).stat().st_size


def test_a_result_of_another_kind_is_kept(cli):
    report, schedule = ("parity", "--json", "a.json"), ("convert", "plan.yaml", "-o", "a.json")
    assert [cli(*report).code, cli(*schedule).code] == [0, 2]
    assert [cli(*schedule, "--force").code, cli(*report).code] == [0, 2]


@pytest.mark.parametrize(
    "command",
    [
        "convert plan.yaml -o link.yaml",
        "recover plan.yaml -o link.yaml",
        "plot plan.yaml -o link.yaml",
        "audit log.csv plan.yaml --plot link.yaml",
        "parity plan.yaml --json link.yaml",
    ],
)
def test_force_never_replaces_an_input(cli, command):
    Path("link.yaml").symlink_to("plan.yaml")
    assert "is the input" in cli(*command.split(), "--force").err
    assert Path("plan.yaml").read_text() == PLAN


@pytest.mark.parametrize("command", WRITERS)
def test_the_output_is_checked_before_any_input_is_read(cli, command):
    *words, name = command.split()
    for path in list(Path().iterdir()):
        path.unlink()
    assert "a folder that exists" in cli(*words, f"absent/{name}").err
    Path(name).write_text("notes")
    assert "--force" in cli(*words, name).err
