import math
import sys
from pathlib import Path

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.tuner import Tuner

import lrsched
from lrsched import ScheduleError
from tests.trainers.jobs import all_rates
from tests.trainers.tiny_module import Bare, modules

WSD = {"type": "wsd", "warmup": "22%", "decay": "1 epoch"}
SHARES = [0, 1 / 2, 1, 1, 1, 1, 1, 2 / 3, 1 / 3]
COSINE = [(1 + math.cos(math.pi * k / 9)) / 2 for k in range(9)]
NINE_UPDATES = {"max_epochs": 3, "accumulate_grad_batches": 4}


def approx(shares):
    return pytest.approx(shares, rel=1e-12)


def trainer(folder, *more, limits=NINE_UPDATES, package=lightning.pytorch, **options):
    saving = package.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=1, save_top_k=-1
    )
    return package.Trainer(
        **{"logger": False, "enable_progress_bar": False, **limits, **options},
        accelerator="cpu",
        callbacks=[saving, *more],
        default_root_dir=folder,
        enable_model_summary=False,
    )


def fit(trainer, module=None, schedule=WSD, resume=None, data=None, **arguments):
    """The first group's rate at each step of an optimizer."""
    if schedule:
        lrsched.attach(trainer, schedule, **arguments)
    with all_rates() as applied:
        trainer.fit(module or Bare(), data, ckpt_path=resume)
    return [groups[0] for groups in applied]


class Stock(Bare):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Two(Bare):
    """Manual optimization. `turns` has the optimizers that step, for each batch in turn."""

    def __init__(self, turns=((0, 1),), stock=False, calls_step=False):
        super().__init__()
        self.automatic_optimization = False
        self.turns, self.stock, self.calls_step = turns, stock, calls_step

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch))
        for i in self.turns[index % len(self.turns)]:
            self.optimizers()[i].step()
        for config in self.trainer.lr_scheduler_configs if self.stock or self.calls_step else ():
            config.scheduler.step()

    def configure_optimizers(self):
        both = [torch.optim.Adam([self.layer.weight], 1), torch.optim.SGD([self.layer.bias], 0.25)]
        if self.stock:
            return both, [torch.optim.lr_scheduler.CosineAnnealingLR(one, 9) for one in both]
        return both


THREE_BY_THREE = {"max_epochs": 3, "limit_train_batches": 3}


def in_turn(shares):
    return approx([peak * share for share in shares for peak in (1, 0.25)])


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
def test_a_bare_optimizer_resumed_at_any_update(tmp_path, package):
    def run(folder, resume=None):
        return fit(trainer(folder, package=package), modules(package)(), resume=resume)

    assert run(tmp_path) == approx(SHARES)
    for step in range(1, 9):
        resumed = run(tmp_path / str(step), tmp_path / f"step={step}.ckpt")
        assert resumed == approx(SHARES[step:])


def test_a_resume_with_another_rate_is_refused(tmp_path):
    fit(trainer(tmp_path))
    with pytest.raises(ScheduleError, match="would jump from 1 to 0.5"):
        fit(trainer(tmp_path / "b"), Bare(0.5), resume=tmp_path / "step=4.ckpt")


def test_the_shorter_limit_is_the_length_and_samples_are_a_unit(tmp_path):
    for limits in ({"max_steps": 9}, {"max_steps": 9, "max_epochs": 5}, {"max_steps": 99}):
        given = {**({"max_epochs": 3} if limits["max_steps"] > 9 else {}), **limits}
        run = trainer(tmp_path, limits=given, accumulate_grad_batches=4)
        assert fit(run, warmup="16 samples") == approx(SHARES)


class Remembering:
    """A loader with a state, as torchdata's has."""

    position = 0

    def __len__(self):
        return 10

    def __iter__(self):
        for batch in range(self.position, 10):
            self.position = (batch + 1) % 10
            yield torch.tensor([float(batch)])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def test_asking_for_the_length_does_not_cost_a_loader_its_state(tmp_path):
    fit(trainer(tmp_path), data=Remembering())
    resumed = Bare()
    fit(trainer(tmp_path / "b"), resumed, resume=tmp_path / "step=1.ckpt", data=Remembering())
    assert resumed.batches[:3] == [4, 5, 6]


@pytest.mark.parametrize("limits", [THREE_BY_THREE, {"max_steps": 18, "limit_train_batches": 3}])
@pytest.mark.parametrize("calls_step", [False, True])
def test_several_optimizers(tmp_path, limits, calls_step):
    assert fit(trainer(tmp_path, limits=limits), Two(calls_step=calls_step)) == in_turn(SHARES)
    resumed = trainer(tmp_path / "b", limits=limits)
    module = Two(calls_step=calls_step)
    assert fit(resumed, module, resume=tmp_path / "step=8.ckpt") == in_turn(SHARES[4:])


def test_the_data_is_set_up_when_lightning_would(tmp_path):
    class Late(Bare):
        loaders = 0

        def on_fit_start(self):
            self.data = torch.ones(10)

        def train_dataloader(self):
            self.loaders += 1
            return torch.utils.data.DataLoader(self.data)

    assert fit(trainer(tmp_path), Late()) == approx(SHARES)
    resumed = Late()
    assert fit(trainer(tmp_path / "b"), resumed, resume=tmp_path / "step=4.ckpt")[0] == 1
    assert resumed.loaders == 1


def test_a_checkpoint_that_is_saved_before_a_resumed_run_begins(tmp_path):
    class Preempted(lightning.Callback):
        def on_train_start(self, trainer, _):
            trainer.save_checkpoint(tmp_path / "early.ckpt")

    fit(trainer(tmp_path))
    fit(trainer(tmp_path / "b", Preempted()), resume=tmp_path / "step=4.ckpt")
    early, saved = (torch.load(tmp_path / f"{name}.ckpt") for name in ("early", "step=4"))
    assert early["lr_schedulers"] == saved["lr_schedulers"]


def test_learning_rate_monitor(tmp_path):
    for module, names in [(Bare(), {"lr-Adam": 1}), (Two(), {"lr-Adam": 1, "lr-SGD": 0.25})]:
        monitor = callbacks.LearningRateMonitor("step")
        logging = {"logger": CSVLogger(tmp_path), "log_every_n_steps": 1}
        fit(trainer(tmp_path, monitor, limits=THREE_BY_THREE, **logging), module)
        assert monitor.lrs == {n: approx([p * x for x in SHARES]) for n, p in names.items()}


def test_a_stock_checkpoint_is_taken_over_with_adams_state(tmp_path):
    original, ours = Stock(), Bare()
    assert fit(trainer(tmp_path), original, None) == approx(COSINE)
    later, checkpoint = trainer(tmp_path / "b"), tmp_path / "step=4.ckpt"
    assert fit(later, ours, "warmup_cosine", checkpoint) == approx(COSINE[4:])
    assert {int(state["step"]) for state in later.optimizers[0].state.values()} == {9}

    with pytest.raises(ScheduleError, match=f"update 4 the rate jumps from {COSINE[4]:.7g} to 1 "):
        fit(trainer(tmp_path / "c"), resume=checkpoint)
    assert fit(trainer(tmp_path / "d"), resume=checkpoint, allow_change=True) == approx(SHARES[4:])


def test_several_stock_schedulers_are_taken_over(tmp_path):
    def resumed(module, schedule, **arguments):
        later = trainer(tmp_path / "b", limits=THREE_BY_THREE)
        return fit(later, module, schedule, tmp_path / "step=8.ckpt", **arguments)

    assert fit(trainer(tmp_path, limits=THREE_BY_THREE), Two(stock=True), None) == in_turn(COSINE)
    assert resumed(Two(), "warmup_cosine") == in_turn(COSINE[4:])
    with pytest.raises(ScheduleError, match="the rate of group 1 jumps"):
        resumed(Two(), "warmup_cosine", scale=[1, 2])


def test_the_position_of_optimizers_that_take_turns(tmp_path):
    def run(folder, module, schedule=None, resume=None):
        return fit(trainer(tmp_path / folder, limits=THREE_BY_THREE), module, schedule, resume)

    turns = [(0,), (1,)]
    whole = run("a", Two(turns, stock=True))
    taken_over = run("b", Two(turns), "warmup_cosine", tmp_path / "a/step=4.ckpt")
    assert taken_over == approx(whole[4:])
    run("c", Two(turns))
    with pytest.raises(ScheduleError, match="4 steps in 4 batches, so its position is not known"):
        run("d", Two(turns), WSD, tmp_path / "c/step=4.ckpt")


def test_a_run_without_any_scheduler_is_taken_over(tmp_path):
    assert fit(trainer(tmp_path), schedule=None) == [1] * 9
    assert fit(trainer(tmp_path / "b"), resume=tmp_path / "step=4.ckpt") == approx(SHARES[4:])
    with pytest.raises(ScheduleError, match="at update 1 the rate jumps from 1 to 0.5"):
        fit(trainer(tmp_path / "c"), resume=tmp_path / "step=1.ckpt")


def test_a_second_fit_goes_on_from_the_first(tmp_path):
    def after_a_fit(schedule=WSD, module=Bare, **arguments):
        run = trainer(tmp_path)
        fit(run, module(), schedule, **arguments)
        run.fit_loop.max_epochs = 4
        return run

    with pytest.raises(ScheduleError, match="has changed.*jump from 0 to 1"):
        fit(after_a_fit(warmup=2), schedule=None)
    assert fit(after_a_fit(warmup=2), warmup=2, allow_change=True) == approx(SHARES[-3:])
    # The third of the first fit's three validations has cut the rate.
    run = after_a_fit(module=Stuck, **PLATEAU)
    run.validate(Stuck(), verbose=False)
    assert fit(run, Stuck(), None) == [0.5] * 3
    with pytest.raises(ScheduleError, match="restored no scheduler.*allow_change=True"):
        fit(after_a_fit(None))
    assert fit(after_a_fit(None), warmup=2, allow_change=True) == approx(SHARES[-3:])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(9))


def test_a_stream(tmp_path):
    def run(limits, **arguments):
        data = torch.utils.data.DataLoader(Stream())
        return fit(trainer(tmp_path, limits=limits), data=data, **{"decay": 3, **arguments})

    for limits in ({"max_epochs": 1}, {"max_time": "00:01:00:00"}):
        with pytest.raises(ScheduleError, match="set the trainer's max_steps, or give.* a total"):
            run(limits)
    assert run({"max_steps": 9}) == run({"max_epochs": 1}, total=9) == approx(SHARES)


def test_a_module_that_has_a_scheduler_already(tmp_path):
    with pytest.raises(ScheduleError, match="already, a CosineAnnealingLR.*only the optimizers"):
        fit(trainer(tmp_path), Stock())


def test_fast_dev_run_takes_any_warm_up(tmp_path):
    assert fit(trainer(tmp_path, limits={}, fast_dev_run=2), warmup=500) == [1, 1]


def test_the_rate_finders_suggestion_is_the_peak(tmp_path):
    options = {"min_lr": 1e-4, "max_lr": 1e-2, "early_stop_threshold": None}
    module, finder = Bare(), callbacks.LearningRateFinder(num_training_steps=15, **options)
    limits = {"max_epochs": 3, "limit_train_batches": 3, "max_steps": 9}
    rates = fit(trainer(tmp_path, finder, limits={**limits, "max_epochs": 5}), module)
    assert module.lr < 0.011
    assert rates[-9:] == approx([module.lr * share for share in SHARES])

    module, tuned = Bare(), trainer(tmp_path, limits={**limits, "max_epochs": 5})
    lrsched.attach(tuned, WSD)
    Tuner(tuned).lr_find(module, num_training=15, **options)
    assert module.lr < 0.011
    assert fit(tuned, module, None) == approx([module.lr * share for share in SHARES])


def test_the_batch_size_finders_choice_sets_the_length(tmp_path):
    class Sized(Bare):
        batch_size = 1

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(24), self.batch_size)

    module, tuned = Sized(), trainer(tmp_path, limits={"max_epochs": 3})
    lrsched.attach(tuned, "warmup_linear")
    Tuner(tuned).scale_batch_size(module, init_val=2, max_trials=3, margin=0)
    total = 3 * math.ceil(24 / module.batch_size)
    assert module.batch_size > 2
    assert fit(tuned, module, None) == approx([1 - k / total for k in range(total)])


def test_a_rate_finder_or_new_optimizers_in_the_middle_of_a_run_are_refused(tmp_path):
    class Late(callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    class Renewing(lightning.Callback):
        def on_train_epoch_end(self, trainer, _):
            trainer.strategy.setup_optimizers(trainer)

    finder = Late(1e-4, 1e-2, num_training_steps=15, early_stop_threshold=None)
    for callback, repair in [(finder, "detach"), (Renewing(), "start a new fit")]:
        with pytest.raises(ScheduleError, match=repair):
            fit(trainer(tmp_path, callback, limits={"max_epochs": 4}), schedule="warmup_linear")


def test_counting_calls_is_refused_under_automatic_optimization(tmp_path):
    module = Bare()
    with pytest.raises(ScheduleError, match="write lengths in epochs"):
        fit(trainer(tmp_path), module, lrsched.step_decay(1, every=1), clock="calls")
    assert module.batches == []


def test_one_schedule_for_each_optimizer(tmp_path):
    class Grouped(Two):
        def configure_optimizers(self):
            weight, bias = super().configure_optimizers()
            weight.add_param_group({"params": torch.ones(1, requires_grad=True), "lr": 0.5})
            return weight, bias

    run = trainer(tmp_path, limits=THREE_BY_THREE)
    lrsched.attach(run, [WSD | {"peak": 1}, {"type": "warmup_cosine", "peak": 0.25}])
    with all_rates() as applied:
        run.fit(Grouped())
    assert applied[::2] == [approx([x, x / 2]) for x in SHARES]
    assert applied[1::2] == [approx([x / 4]) for x in COSINE]


def test_weight_averaging_takes_over_and_resumes(tmp_path):
    def run(folder, resume=None):
        averaging = callbacks.StochasticWeightAveraging(0.25, 3, annealing_epochs=1)
        limits = {"max_epochs": 4, "limit_train_batches": 3}
        return fit(trainer(folder, averaging, limits=limits), resume=resume, warmup=2)

    whole = run(tmp_path)
    assert (whole[:6], whole[-1]) == (SHARES[:6], 0.25)
    for step in (1, 5, 10):
        assert run(tmp_path / str(step), tmp_path / f"step={step}.ckpt") == whole[step:]
    without = trainer(tmp_path / "b", limits={"max_epochs": 4, "limit_train_batches": 3})
    with pytest.raises(ScheduleError, match="jumps from 0.25"):
        fit(without, resume=tmp_path / "step=10.ckpt")


class Unfreezing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 2:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Headed(Bare):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(2, 2)

    def configure_optimizers(self):
        return torch.optim.Adam(self.layer.parameters(), self.lr)


@pytest.mark.parametrize("schedule", ["warmup_cosine", lrsched.warmup_cosine(1, 9)])
def test_a_backbone_that_is_unfrozen_late_gets_a_tenth_of_the_heads_rate(tmp_path, schedule):
    def run(folder, resume=None):
        finetuning = trainer(folder, Unfreezing(), limits=THREE_BY_THREE)
        lrsched.attach(finetuning, schedule)
        with all_rates() as applied:
            finetuning.fit(Headed(), ckpt_path=resume)
        return applied

    expected = [approx([x, x / 10][: 1 + (k >= 6)]) for k, x in enumerate(COSINE)]
    assert run(tmp_path) == expected
    for step in (4, 7):
        assert run(tmp_path / str(step), tmp_path / f"step={step}.ckpt") == expected[step:]


def test_a_callback_that_writes_the_backbones_rate_is_refused_before_training(tmp_path):
    module = Headed()
    with pytest.raises(ScheduleError, match="BackboneFinetuning writes.*BaseFinetuning"):
        fit(trainer(tmp_path, callbacks.BackboneFinetuning(2)), module)
    assert module.batches == []


class Stuck(Bare):
    def __init__(self):
        super().__init__()
        self.validated = []

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(1))

    def validation_step(self, batch):
        self.log("val_loss", 1.0, batch_size=1)
        self.validated.append(self.global_step)


PLATEAU = {"plateau": {"factor": 0.5, "patience": 1}, "metric": "val_loss", "warmup": 0, "decay": 0}
# A validation follows every second update. The first is the best, and the third and fifth cut.
CUT = [1] * 6 + [0.5] * 4 + [0.25] * 2


@pytest.mark.parametrize(
    "limits",
    [
        {"max_epochs": 6, "limit_train_batches": 2},
        {"max_epochs": 3, "limit_train_batches": 4, "val_check_interval": 2},
    ],
)
def test_a_plateau_and_a_resume_before_and_after_each_validation(tmp_path, limits):
    after = callbacks.ModelCheckpoint(
        tmp_path / "after", "{step}", save_top_k=-1, save_on_train_epoch_end=False
    )
    assert fit(trainer(tmp_path, after, limits=limits), Stuck(), **PLATEAU) == CUT

    def resumed(folder, step):
        module, checkpoint = Stuck(), folder / f"step={step}.ckpt"
        rates = fit(trainer(tmp_path / "b", limits=limits), module, resume=checkpoint, **PLATEAU)
        return rates, module.validated

    for step in (2, 4, 6, 8):
        assert resumed(tmp_path / "after", step)[0] == CUT[step:]
        assert resumed(tmp_path, step + 1)[0] == CUT[step + 1 :]
        # Lightning itself would leave out the validation that was about to begin.
        assert resumed(tmp_path, step) == (CUT[step:], list(range(step, 13, 2)))


@pytest.mark.parametrize(
    "limits",
    [
        {"max_epochs": 12, "limit_train_batches": 1, "check_val_every_n_epoch": 2},
        {
            "max_epochs": 4,
            "limit_train_batches": 3,
            "val_check_interval": 2,
            "check_val_every_n_epoch": None,
        },
        {
            "max_epochs": 3,
            "limit_train_batches": 8,
            "val_check_interval": 4,
            "accumulate_grad_batches": 2,
        },
    ],
)
@pytest.mark.parametrize("bar", [callbacks.TQDMProgressBar, callbacks.RichProgressBar])
def test_the_validation_that_a_resume_makes_up_for_disturbs_nothing(tmp_path, limits, bar):
    class Logging(Stuck):
        def training_step(self, batch):
            assert self.training and self.trainer.training and torch.is_grad_enabled()
            self.log("loss", 2.0, on_step=True, on_epoch=True, prog_bar=True, batch_size=1)
            return super().training_step(batch)

    def run(folder, resume=None):
        best = callbacks.ModelCheckpoint(folder / "best", monitor="val_loss")
        more = bar(), best, callbacks.EarlyStopping("val_loss", patience=9)
        options = {"logger": CSVLogger(folder), "enable_progress_bar": True}
        module = Logging()
        rates = fit(
            trainer(folder, *more, limits=limits, **options), module, resume=resume, **PLATEAU
        )
        return rates, module.validated

    assert run(tmp_path)[0] == CUT
    assert run(tmp_path / "a", tmp_path / "step=6.ckpt") == (CUT[6:], [6, 8, 10, 12])
    assert (tmp_path / "a/step=7.ckpt").exists()


def test_the_metric_of_a_plateau(tmp_path):
    with pytest.raises(ScheduleError, match="no metric='loss'.*val_loss"):
        fit(trainer(tmp_path), Stuck(), **PLATEAU | {"metric": "loss"})
    with pytest.raises(ScheduleError, match="no metric='val_loss'"):
        fit(trainer(tmp_path), **PLATEAU)


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize("on_step", [False, True])
def test_a_plateau_on_a_metric_from_training_that_starts_after_an_epoch(
    tmp_path, validates, on_step
):
    class Logging(Stuck if validates else Bare):
        def training_step(self, batch):
            # The mean of an epoch stays, while its last value falls.
            value = self.current_epoch * (-1) ** self.global_step
            self.log("loss", 9.0 + value, on_step=on_step, on_epoch=True, batch_size=1)
            return super().training_step(batch)

    def run(folder, resume=None):
        limits = {"max_epochs": 6, "limit_train_batches": 2}
        after = callbacks.ModelCheckpoint(folder / "after", "{step}", save_top_k=-1)
        rule = lrsched.Plateau(factor=0.5, patience=1, start="2 epochs")
        arguments = PLATEAU | {"plateau": rule, "metric": "loss"}
        return fit(trainer(folder, after, limits=limits), Logging(), resume=resume, **arguments)

    assert run(tmp_path) == [1] * 8 + [0.5] * 4
    for saved in ("after/step=6.ckpt", "step=6.ckpt"):  # At the epoch's end, and its last batch's.
        assert run(tmp_path / "b", tmp_path / saved) == [1] * 2 + [0.5] * 4


CLI_TRAINER = """
trainer:
  accelerator: cpu
  max_epochs: 3
  accumulate_grad_batches: 4
  enable_progress_bar: false
  callbacks:
    - class_path: lrsched.integrations.lightning.ScheduleCallback
      init_args:
"""


def run_cli(config, kind=LightningCLI, module=Bare):
    Path("config.yaml").write_text(config)
    with all_rates() as applied:
        kind(module, args=["fit", "--config", "config.yaml"])
    return [groups[0] for groups in applied]


@pytest.fixture
def as_a_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # It sets these, and they are removed afterwards.
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    (tmp_path / "wsd.yaml").write_text("lrsched: 1\ntype: wsd\nwarmup: 22%\ndecay: 1 epoch\n")


@pytest.mark.usefixtures("as_a_script")
@pytest.mark.parametrize(
    "schedule",
    [
        "schedule: {type: wsd, warmup: 22%, decay: 1 epoch}",
        "schedule: wsd\n      dict_kwargs: {warmup: 22%, decay: 1 epoch}",
        "schedule: wsd.yaml",
        "schedule: {type: wsd, warmup: 2, decay: 3, end: 0e-5}\n        allow_change: true",
        "schedule: {lr: {type: wsd, warmup: 2, decay: 3}}",
    ],
)
def test_lightning_cli_from_yaml_alone(tmp_path, schedule):
    optimizer = "optimizer: {class_path: torch.optim.SGD, init_args: {lr: 0.5}}\n"
    rates = run_cli(f"{optimizer}{CLI_TRAINER}        {schedule}\n")
    assert rates == approx([share / 2 for share in SHARES])
    [saved] = tmp_path.glob("lightning_logs/*/config.yaml")
    assert run_cli(saved.read_text()) == rates


@pytest.mark.usefixtures("as_a_script")
def test_a_plateau_from_yaml():
    options = """
        schedule: {type: constant, value: 1}
        plateau: {factor: 0.5, patience: 0}
        metric: val_loss
"""
    assert run_cli(CLI_TRAINER + options, module=Stuck) == [1] * 6 + [0.5] * 3


class PerUpdate(LightningCLI):
    @staticmethod
    def configure_optimizers(lightning_module, optimizer, lr_scheduler):
        return [optimizer], [{"scheduler": lr_scheduler, "interval": "step"}]


@pytest.mark.usefixtures("as_a_script")
def test_lightning_cli_can_call_get_scheduler():
    config = """
trainer: {accelerator: cpu, max_steps: 9, enable_progress_bar: false}
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 1}}
lr_scheduler:
  class_path: lrsched.get_scheduler
  init_args: {schedule: {type: wsd, warmup: 2, decay: 3}, num_training_steps: 9}
"""
    assert run_cli(config, PerUpdate) == approx(SHARES)
    with pytest.raises(ScheduleError, match='interval="step"'):
        run_cli(config)  # LightningCLI's own choice is to step once per epoch.


class WithSchedule(Bare):
    def __init__(self, schedule):
        super().__init__()
        self.save_hyperparameters()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lrsched.to_torch(self.hparams.schedule, optimizer)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def test_a_schedule_among_the_hyperparameters(tmp_path, python):
    # With a shape that has a number, and a clock that is a fraction.
    shape = lrsched.shapes.Polynomial(2)
    s = lrsched.ramp(1, 0, 16, shape) * lrsched.exponential(1, 0.5, every=3)
    loggers = [CSVLogger(tmp_path), TensorBoardLogger(tmp_path)]
    expected = [(1 - k / 16) ** 2 * 0.5 ** (k / 3) for k in range(9)]
    assert fit(trainer(tmp_path, logger=loggers), WithSchedule(s), None) == approx(expected)
    checkpoint = tmp_path / "step=4.ckpt"
    assert WithSchedule.load_from_checkpoint(checkpoint, weights_only=True).hparams.schedule == s
    assert fit(trainer(tmp_path / "b"), WithSchedule(s), None, checkpoint) == approx(expected[4:])

    load = f"; print(torch.load({str(checkpoint)!r})['hyper_parameters']['schedule'].fingerprint)"
    for imports in ("import torch, lrsched", "import lrsched, torch"):
        assert python("-c", imports + load).stdout.strip() == s.fingerprint
