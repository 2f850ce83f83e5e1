"""Console output, in the layouts that trainers print. One rule reads them all."""

from contextlib import nullcontext

import pytest

import lrsched
from lrsched import ScheduleError, ScheduleWarning
from lrsched.analysis import read_log

STEPS, RATES = [10, 500, 1000, 100_000], [1e-5, 1e-4, 2.5e-4, 1.25e-5]
BANNER = "Namespace(lr=0.1, min_lr=0.0, epochs=3, steps=9)\n  lr ........ 0.1\nstep 0: loss 11\n"
# {0} is the step, {1} the rate, and {2} a number that goes up and down.
READ = {
    "Megatron": " [2025-01-02 10:00:00.5] iteration {0:8d}/  500000 | consumed samples: 64 | "
    "elapsed time per iteration (ms): 9.5 | learning rate: {1:.6E} | lm loss: 2.1E+00 | "
    "number of skipped iterations:   {2} | number of nan iterations:   0 |",
    "build-nanogpt": "step {0:5d} | loss: 2.500000 | lr {1:.4e} | norm: 0.3000 | dt: 9.00ms",
    "fairseq": "2025-01-02 10:00:00 | INFO | train_inner | epoch 001:    {2} / 1975 loss=2.5, "
    "ups=2.15, num_updates={0}, lr={1:g}, gnorm=1.4",
    "fairseq's summary": "INFO | train | epoch 008 | loss 6.3 | num_updates {0} | lr {1:g}",
    "fairseq's JSON": '[train_inner][INFO] - {{"epoch": 4, "update": 3.3{2}, "num_updates": "{0}", '
    '"lr": "{1:g}"}}',
    "DeepSpeed": "[INFO] [Rank 0] step={0}, skipped={2}, lr=[{1}, {1}], mom=[(0.9, 0.999)]",
    "a dict": "{{'loss': 1.2, 'learning_rate': '{1}', 'epoch': 0.0{2}, 'step': {0}}}",
    "colours": "\x1b[31mstep: {0:2}  \x1b[32mloss:  2.5  lr: \x1b[1m{1}\x1b[39m",
    "brackets": "Iter [{0}/160000]\tlr: {1:.3e}, base_lr: 1e-3, eta: 1 day",
    "thousands": "Global step {0:,}, learning rate {1}.",
    "the time of a step": "ms/step {2} | time per step: {2} | step: {0} | LR: {1}",
    "a hard space": "iteration\xa0{0} | learning\xa0rate:\xa0{1}",
    "a total": "steps=100000 iter={0} lr={1}",
    "whole epochs": "Epoch {0}/200000 - lr: tensor({1:.4e}, device='cuda:0')",
    "a speed that rises": "iter {0} | ms/step {0}0 | lr {1}",
    "NumPy in a list": "step {0} lr: [np.float64({1}), np.float64({1})]",
    "a number after the rate": "step {0} lr {1}, 2.5it/s 12:30:01",
    "mmengine": "01/02 10:00:00 - mmengine - INFO - Iter(train) [{0:6}/160000]  base_lr: 1.0e-03 "
    "lr: {1:.4e}  eta: 0:31:46  time: 2.6851  loss: 2.{2}",
    "a progress bar": " 10%|#   | 10/100\rstep {0} lr {1}\r",
}
NO_RATE = "lines that name a step name no rate; give the run's TensorBoard events"
REFUSED = {
    "nanoGPT": ("iter {0}: loss 2.5000, time 9.00ms, mfu 3.00%", NO_RATE),
    "torchtitan": ("[titan] - INFO - \x1b[31mstep: {0:2}  \x1b[32mloss:  2.5  tps: 1,024", NO_RATE),
    "MaxText": ("completed step: {0}, seconds: 0.5, TFLOP/s/device: 9.0, loss: 2.500", NO_RATE),
    "transformers": (
        " 10%|#   | {0}/100000\r{{'loss': '1.2', 'learning_rate': '{1}', 'epoch': '0.{0}'}}",
        "name no step: 'epoch' .* does not count up in whole numbers; give .*trainer_state.json",
    ),
    "a rate alone": ("loss 2.5 lr {1}", "lines that name a rate name no step; give"),
    "a percentage": ("Steps: {0}%|#   | [loss=2.5, lr={1}]", "name no step"),
    "a suffix": ("step {0}k lr {1}", "name no step"),
    "two names": ("step {0} lr_g {1} lr_d 0.1", "several rate columns: 'lr_g', 'lr_d'"),
    "one name twice": ("step {0} G lr {1} D lr 0.1", "line 1: has several rates named 'lr'"),
    "groups": ("step {0} lr [{1}, 0.1]", "line 1: .* a rate for each group"),
    **{
        f"groups as {groups}": ("step {0} lr: " + groups, "line 1: .* a rate for each group")
        for groups in ("{1}, 3e-3", "{1}/0.1", "{1} 0.1", "({1}, 0.1)")
    },
    "many groups": ("step {0} lr=[" + "{1}, " * 99 + "0.1]", "a rate for each group"),
}


def write(folder, line, banner=""):
    lines = map((line + "\n").format, STEPS, RATES, [3, 1, 4, 0])
    (folder / "log").write_text(banner + "".join(lines))
    return folder / "log"


@pytest.mark.parametrize("banner", ["", BANNER], ids=["bare", "after its settings"])
@pytest.mark.parametrize("layout", READ)
def test_a_line_with_a_step_and_a_rate_is_a_row(tmp_path, layout, banner):
    log = read_log(write(tmp_path, READ[layout], banner))
    assert (log.steps.tolist(), log.rates.tolist()) == (STEPS, RATES)


@pytest.mark.parametrize("layout", REFUSED)
def test_the_error_says_what_the_lines_lack(tmp_path, layout):
    line, message = REFUSED[layout]
    with pytest.raises(ScheduleError, match=message):
        read_log(write(tmp_path, line))


def test_hints_choose_the_names(tmp_path):
    path = write(tmp_path, "s:{0} step:{2} lr:0.1 eta:{1}")
    log = read_log(path, column="eta", step_column="s")
    assert (log.steps.tolist(), log.rates.tolist()) == (STEPS, RATES)


def test_a_step_that_starts_again_in_each_epoch_is_no_restart(tmp_path):
    lines = (f"Epoch: [{e}] step {k}/50 lr {0.5**e}\n" for e in range(3) for k in range(0, 50, 10))
    (tmp_path / "log").write_text("".join(lines))
    with pytest.raises(ScheduleError, match="line 6: 'step' starts again.*--step-column epoch"):
        read_log(tmp_path / "log")
    assert read_log(tmp_path / "log", step_column="Epoch").rates[::5].tolist() == [1, 0.5, 0.25]


def mmengine_epochs(folder, lengths):
    lines = [
        f"10:00:00 - mmengine - INFO - Epoch({mode}) [{epoch:2}][{done:2}/{length}]  {fields}\n"
        for epoch, length in enumerate(lengths, 1)
        for mode, fields in (("train", f"lr: {0.5**epoch:.4e}  eta: 0:00:15"), ("val", "acc: 0.5"))
        for done in range(2, length + 1, 2)
    ]
    (folder / "log").write_text("".join(lines))
    return folder / "log"


def test_mmengine_counts_within_epochs_of_a_stated_length(tmp_path):
    log = read_log(mmengine_epochs(tmp_path, [6, 6, 6]))
    assert log.steps.tolist() == [2, 4, 6, 8, 10, 12, 14, 16, 18]
    assert log.rates.tolist() == [0.5] * 3 + [0.25] * 3 + [0.125] * 3
    with pytest.raises(ScheduleError, match="epochs differ in length"):
        read_log(mmengine_epochs(tmp_path, [6, 4]))
    assert read_log(tmp_path / "log", step_column="epoch").steps.tolist() == [1, 1, 1, 2, 2]


def test_a_restart_keeps_both_attempts(tmp_path):
    steps = [*range(9), *range(5, 12)]
    (tmp_path / "log").write_text("".join(f"epoch {k // 4} step {k} lr 0.5\n" for k in steps))
    assert read_log(tmp_path / "log").steps.tolist() == steps


@pytest.mark.parametrize("other", ["step {} learning_rate 0.5", "iter {} lr 0.5"])
def test_a_run_that_goes_on_under_other_names_is_refused(tmp_path, other):
    forms = ["step {} LR 0.5", *["step {} lr 0.5"] * 19, other, other]
    (tmp_path / "log").write_text("".join(f"{form.format(k)}\n" for k, form in enumerate(forms)))
    with pytest.raises(ScheduleError, match="2 lines, from line 21.*--column and --step-column"):
        read_log(tmp_path / "log")
    with pytest.warns(ScheduleWarning, match="from line 21") if "iter" in other else nullcontext():
        assert len(read_log(tmp_path / "log", column="lr")) == 20


def test_a_second_logger_among_the_rows_is_left_out_with_a_warning(tmp_path):
    lines = (f"step {k} lr 0.5\n" + f"iter {k} lr 0.5\n" * (k % 10 == 9) for k in range(30))
    (tmp_path / "log").write_text("".join(lines))
    with pytest.warns(ScheduleWarning, match="3 lines, from line 11"):
        assert len(read_log(tmp_path / "log")) == 30


def test_rows_whose_rate_turns_to_nan_are_told(tmp_path):
    rates = ["0.5"] * 20 + ["nan"] * 3
    (tmp_path / "log").write_text("\n".join(f"step {k} lr {x}" for k, x in enumerate(rates)))
    with pytest.warns(ScheduleWarning, match="NaN"):
        assert len(read_log(tmp_path / "log")) == 20


def test_an_epoch_on_a_line_of_its_own(tmp_path):
    steps = "".join(f"step {k} lr 0.5\n" for k in range(9))
    (tmp_path / "log").write_text(f"Epoch 1/2\n{steps}Epoch 2/2\n{steps}")
    with pytest.raises(ScheduleError, match="line 12: 'step' starts again"):
        read_log(tmp_path / "log")


@pytest.mark.parametrize(
    ("printed", "rate", "code", "words"),
    [
        ("0.00001", 1.4e-5, 1, "scale"),
        ("tensor(1.0000e-04)", 1.4e-4, 1, "scale"),
        ("tensor(0.0001)", 1.4e-4, 0, "could hide a gap of 36% of the peak"),
    ],
)
def test_few_digits_pass_no_wrong_rate_in_silence(cli, tmp_path, printed, rate, code, words):
    (tmp_path / "log").write_text("".join(f"epoch {k} lr {printed}\n" for k in range(9)))
    lrsched.save(lrsched.constant(rate), tmp_path / "s.yaml")
    done = cli("audit", tmp_path / "log", tmp_path / "s.yaml")
    assert (done.code, words in done.out, "counts epochs" in done.out) == (code, True, True)


def test_a_line_with_our_version_is_passed_over(tmp_path):
    rows = [f"step {step} lr {rate}" for step, rate in zip(STEPS, RATES, strict=True)]
    (path := tmp_path / "run.log").write_text("\n".join(["lrsched: 0.1.0", *rows]))
    assert list(read_log(path).rates) == RATES
