"""Logs that are still being written, and files that only stand in for a log."""

import warnings

import pytest

import lrsched
from lrsched import ScheduleError, ScheduleWarning
from lrsched.analysis import audit, read_log, recover

STEPS = range(1000, 1100, 10)
# A header, and a line with {0} for the step and {1} for the rate.
LAYOUTS = {
    "CSV": ("step,lr\n", "{0},{1:.5e}"),
    "CSV with decimals": ("step,lr\n", "{0},{1:.9f}"),
    "CSV with the step last": ("lr,loss,step\n", "{1:.5e},2.5,{0}"),
    "CSV with the loss last": ("step,lr,loss\n", "{0},{1:.5e},2.5"),
    "quoted CSV": ('"Step","lr"\n', '"{0}","{1:.5e}"'),
    "CSV with lists": ("step,lr\n", '{0},"[{1:.5e}, {1:.5e}]"'),
    "TSV with tensors": ("step\tlr\n", "{0}\ttensor({1:.5e})"),
    "long format": ("tag,step,value\n", "lr,{0},{1:.5e}"),
    "long format with the tag last": ("step,value,tag\n", "{0},{1:.5e},lr/head"),
    "JSON Lines": ("", '{{"step": {0}, "train": {{"lr": {1:.5e}}}, "note": "é"}}'),
    "console": ("", "step {0} | loss 2.5 | lr {1:.5e}"),
    "console with the step last": ("", "lr={1:.5e}, step={0:,}"),
    "console with groups": ("", "step={0}, lr=[{1:.5e}, {1:.5e}], mom=0.9"),
    "console with one rate twice": ("", "step {0} lr {1:.5e} lr {1:.5e}"),
    "mmengine": ("", "Epoch(train) [1][{0}/2000]  base_lr: 1.0e-03 lr: {1:.5e}  eta: 0:01"),
}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


def planned(k):
    return 3e-4 * (1 - k / 1200)


PLAN = lrsched.warmup_linear(3e-4, 1200)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_last_line_that_is_cut_anywhere_gives_no_wrong_row(tmp_path, layout, encoding):
    header, line = LAYOUTS[layout]
    lines = [header, *(line.format(k, planned(k)) + "\n" for k in STEPS)]
    data, path = "".join(lines).encode(encoding), tmp_path / "log"
    path.write_bytes(data)
    whole = read_log(path)
    assert whole.steps.tolist() == list(STEPS)
    for size in range(len("".join(lines[:-1]).encode(encoding)), len(data)):
        path.write_bytes(data[:size])
        log = read_log(path)
        assert log.steps.tolist() in (list(STEPS), list(STEPS[:-1])), data[:size][-40:]
        assert log.rates.tolist() == whole.rates[: len(log)].tolist(), data[:size][-40:]
        with warnings.catch_warnings(action="ignore"):
            assert audit(log, PLAN).findings == ()


@pytest.mark.parametrize(
    "layout", ["CSV", "CSV with the loss last", "quoted CSV", "JSON Lines", "console"]
)
def test_a_row_that_is_certainly_whole_needs_no_line_end(tmp_path, layout):
    header, line = LAYOUTS[layout]
    (tmp_path / "log").write_text(header + "\n".join(line.format(k, planned(k)) for k in STEPS))
    log = read_log(tmp_path / "log")
    assert (log.steps.tolist(), log.unfinished) == (list(STEPS), None)


def test_a_live_log_that_ends_inside_a_rate_passes(cli, tmp_path):
    (tmp_path / "log").write_text("step,lr\n0,3.00000e-05\n1,3.00000e-05\n2,3.000")
    lrsched.save(lrsched.constant(3e-5), tmp_path / "s.yaml")
    done = cli("audit", tmp_path / "log", tmp_path / "s.yaml")
    assert (done.code, "is left out" in done.out) == (0, True)


def test_a_last_row_that_would_change_the_verdict_is_not_lost_in_silence(tmp_path):
    path, rows = tmp_path / "log", "step,lr\n0,0.5\n1,0.5\n2,0.5\n"
    path.write_text(rows + "3,0.5")
    assert audit(path, lrsched.constant(0.5)).findings == ()
    path.write_text(rows + "3,0.25")
    assert read_log(path).unfinished == (3, 0.25)
    with pytest.warns(ScheduleWarning, match="end that line"):
        audit(path, lrsched.constant(0.5))
    path.write_text(rows + "3,0.25\n")
    assert audit(path, lrsched.constant(0.5)).findings


def test_a_whole_log_without_its_last_line_end_is_recovered(tmp_path):
    rows = [f"{k},{planned(k):.9f}" for k in range(0, 1200, 40)]
    (tmp_path / "log").write_text("\n".join(["step,lr", *rows]))
    found = recover(tmp_path / "log")
    assert found.schedule == PLAN
    assert "is left out" in found.notes[-1]


def test_an_open_quote_further_up_is_no_unfinished_line(tmp_path):
    (tmp_path / "log").write_text('step,lr\n0,0.5\n1,"0.5\n2,0.5\n3,0.5')
    with pytest.raises(ScheduleError, match="check its quotes"):
        read_log(tmp_path / "log")


@pytest.mark.parametrize("name", ["log.csv", "trainer_state.json", "runs/events.out.tfevents.1"])
def test_a_git_lfs_pointer_is_named_as_one(tmp_path, name):
    (tmp_path / "runs").mkdir()
    (tmp_path / name).write_text(POINTER)
    for path in [tmp_path / name, *[tmp_path] * (name != "log.csv")]:
        with pytest.raises(ScheduleError, match="Git LFS pointer.*git lfs pull"):
            read_log(path)
