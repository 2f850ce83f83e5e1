"""What trainers leave behind: output folders, means, half floats, long tables."""

import json

import numpy as np
import pytest

import lrsched
from lrsched.analysis import Log, audit, read_log, recover

PLAN = lrsched.warmup_cosine(3e-4, 1000, 100)
EPOCHS = (
    "learning_rate: 3.0e-4\nlr_scheduler_type: cosine\nwarmup_steps: 100\nnum_train_epochs: 3\n"
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def faults(log, schedule=PLAN):
    return [(f.kind, f.step, f.amount) for f in audit(log, schedule).findings]


def test_a_title_is_not_console_output(tmp_path):
    (tmp_path / "log").write_text("resumed at step 5 with lr=3e-4\nstep,lr\n1,fast\n")
    with pytest.raises(lrsched.ScheduleError, match="not a number"):
        read_log("log")


@pytest.fixture
def output_folder(tmp_path):
    for last in (900, 1000):
        rows = [{"learning_rate": PLAN(k - 1), "step": k} for k in range(10, last + 1, 10)]
        state = tmp_path / f"out/checkpoint-{last}/trainer_state.json"
        state.parent.mkdir(parents=True)
        state.write_text(json.dumps({"log_history": rows, "max_steps": 1000}, indent=2))
    (tmp_path / "out/checkpoint-1100").mkdir()  # Still being written.
    (tmp_path / "sft.yaml").write_text(EPOCHS)
    return state


def test_newest_checkpoint_gives_the_log_and_the_total(cli, output_folder):
    done = cli("audit", "out", "sft.yaml")
    assert (done.code, done.err) == (0, "")
    assert done.out.startswith("out/checkpoint-1000/trainer_state.json: 100 rows")
    assert "max_steps is used: 1000" in done.out
    assert json.loads(cli("audit", "out", "sft.yaml", "--json").out) == {"findings": []}
    assert "would be lost" in cli("recover", "out", "-o", output_folder).err


@pytest.mark.parametrize(
    "config",
    [
        {"lr": 3e-4, "lr_decay_style": "linear"},
        {"type": "OneCycleLR", "max_lr": 3e-4},
        {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}},
    ],
    ids=["megatron", "torch", "deepspeed"],
)
def test_any_config_without_a_total_takes_the_logs(cli, output_folder, tmp_path, config):
    (tmp_path / "run.json").write_text(json.dumps(config))
    assert "max_steps is used: 1000" in cli("audit", "out", "run.json").out


def test_a_stated_total_is_not_replaced(cli, output_folder, tmp_path):
    assert cli("audit", "out", "sft.yaml", "--total", 1370).code == 1
    (tmp_path / "sft.yaml").write_text(EPOCHS + "max_steps: 1370\n")
    assert cli("audit", "out", "sft.yaml").code == 1


def test_unreadable_events_point_to_the_checkpoint(cli, output_folder, tmp_path):
    (tmp_path / "out/events.out.tfevents.1").touch()
    assert "Or give out/checkpoint-1000/trainer_state.json" in cli("recover", "out").err


def means(width, applied=PLAN):
    steps = range(width, 1001, width)
    return Log(steps, [np.float32([applied(k) for k in range(s - width, s)]).mean() for s in steps])


@pytest.mark.parametrize("width", [2, 5, 10, 50])
def test_window_means_are_one_offset(width):
    (finding,) = audit(means(width), PLAN).findings
    assert (finding.kind, finding.step, finding.amount) == ("offset", width, (1 - width) / 2)
    assert finding.cause.startswith("window averaging")
    assert "fp16" not in finding.cause


def test_window_means_do_not_hide_a_later_fault():
    log = means(10, lambda k: PLAN(k % 600))
    assert faults(log) == [("offset", 10, -4.5), ("mismatch", 610, None)]


def test_a_lag_of_half_the_interval_is_no_mean():
    steps = range(0, 1000, 5)
    (finding,) = audit(Log(steps, [PLAN(max(k - 2, 0)) for k in steps]), PLAN).findings
    assert (finding.amount, "fp16" in finding.cause) == (-2, True)


@pytest.mark.parametrize("text", [repr, "{:g}".format, lambda rate: str(np.float32(rate))])
@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_half_floats(name, text):
    import ml_dtypes

    def log(factor):
        kind = getattr(ml_dtypes, name, np.float16)
        printed = [text(float(kind(factor * PLAN(k)))) for k in range(0, 1000, 5)]
        return Log(range(0, 1000, 5), [float(rate) for rate in printed], printed=printed)

    assert log(1).precision == name
    assert faults(log(1)) == []
    assert [kind for kind, *_ in faults(log(1.05))] == ["scale"]
    assert recover(log(1)).schedule == PLAN


@pytest.mark.parametrize("rates", [[0.5, 0.25, 0.125], [2**-10] * 3, [0, 0.375, 0.75], [1e-4] * 3])
def test_round_rates_are_not_taken_for_half_floats(rates):
    assert "float16" not in Log(range(3), rates).precision


def test_long_format(tmp_path):
    rows = "".join(f"loss,{k},2.5\ntrain/lr,{k},{PLAN(k)}\nnote,{k},ok\n" for k in range(0, 99, 9))
    (tmp_path / "log").write_text("tag,step,value\n" + rows)
    log = read_log("log")
    assert (log.column, len(log), faults(log)) == ("train/lr", 11, [])
    (tmp_path / "log").write_text("Metric,Step,Value\n" + rows + "head/lr,0,0.1\n")
    with pytest.raises(lrsched.ScheduleError, match="several rate columns: 'train/lr', 'head/lr'"):
        read_log("log")
    assert read_log("log", column="head/lr").rates.tolist() == [0.1]
    (tmp_path / "log").write_text("tag,step,value\nloss,1,2.5\n")
    with pytest.raises(lrsched.ScheduleError, match=r"'tag' names each row's metric.*among 'loss'"):
        read_log("log")


def test_recover_sends_a_restart_to_audit(cli, tmp_path):
    rows = "".join(f"{k},{PLAN(k % 600)}\n" for k in range(0, 1000, 20))
    (tmp_path / "log").write_text("step,lr\n" + rows)
    done = cli("recover", "log")
    assert done.code == 1
    assert "lrsched audit" in done.out
    assert "--total" not in done.out


def test_start_that_is_not_round_keeps_its_digits():
    def nanogpt(k):
        decayed = 6e-5 + 0.5 * (1 + np.cos(np.pi * (k - 20) / 160)) * (6e-4 - 6e-5)
        return 6e-4 * (k + 1) / 21 if k < 20 else decayed

    recipe = recover(Log(range(181), [nanogpt(k) for k in range(181)])).recipe
    assert recipe["start"] == pytest.approx(6e-4 / 21, rel=1e-13, abs=0)
    assert (recipe["peak"], recipe["end"]) == (6e-4, 6e-5)
