"""`attach` with "cooldown" and "extend", and cool-downs that are begun in a live run."""

import math
import shutil

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

import lrsched
from lrsched import ScheduleError
from tests.backends.test_torch_clock import one_warning
from tests.trainers.branches import EXPECTED, LINES, TRUNK, InLightning, InTrainer, study
from tests.trainers.jobs import all_rates, launch
from tests.trainers.test_attach_lightning import (
    COSINE,
    THREE_BY_THREE,
    Headed,
    Stock,
    Stuck,
    Two,
    Unfreezing,
    approx,
    fit,
    in_turn,
    trainer,
)
from tests.trainers.test_attach_transformers import PEAK, Stream, attached, train
from tests.trainers.tiny_module import Bare
from tests.trainers.tiny_trainer import tiny_data, tiny_model, tiny_trainer

BOTH = pytest.mark.parametrize("kind", [InTrainer, InLightning])


def check(result):
    assert result == {name: approx(shares) for name, shares in EXPECTED.items()}


@BOTH
def test_two_branches_and_an_extension_each_killed_and_resumed(tmp_path, kind):
    check(study(kind(tmp_path)))


@pytest.mark.parametrize("mode", ["trainer", "ddp", "fsdp2"])
def test_the_same_on_two_processes(tmp_path, mode):
    for rank in launch("branches.py", tmp_path, mode, processes=2):
        check(rank)


@pytest.fixture(scope="module", params=[InTrainer, InLightning])
def runs(request, tmp_path_factory):
    runs = request.param(tmp_path_factory.mktemp("runs"))
    runs.train("trunk", TRUNK)
    runs.train("branch", LINES["linear"], ("trunk", 4))
    return runs


def test_a_finished_branch_has_nothing_left_to_do(runs):
    assert runs.train("again", LINES["linear"], ("branch", 8)) == []
    assert runs.train("again", TRUNK, ("branch", 8)) == []


def test_the_trunks_line_goes_on_with_a_branch(runs):
    assert runs.train("other", TRUNK, ("branch", 6)) == [0.5, 0.25]
    runs.train("long", LINES["root"], ("trunk", 4))
    with pytest.raises(
        ScheduleError, match="has 5 to go.*'cooldown', at=4, steps=7, shape='1-sqrt'"
    ):
        runs.train("other", TRUNK, ("long", 6))


def test_another_cooldown_on_a_branch_needs_its_place(runs):
    line = {"type": "cooldown", "steps": 2}
    with pytest.raises(ScheduleError, match="at=4, steps=4.*give 'cooldown' at=6"):
        runs.train("other", line, ("branch", 6))
    assert runs.train("second", line | {"at": 6}, ("branch", 6)) == [0.5, 0.25]
    assert runs.train("other", line | {"at": 6}, ("second", 7)) == [0.25]


def test_a_cooldown_that_begins_later_and_lengths_as_text(runs):
    line = {"type": "cooldown", "at": "2 epochs", "steps": "22%", "end": "50%"}
    assert runs.train("later", line, ("trunk", 4)) == [1, 1, 1, 0.75]
    with pytest.raises(ScheduleError, match="holds a cool-down.*at=6, steps=2"):
        runs.train("other", {"type": "cooldown", "steps": 2, "end": "50%"}, ("later", 5))
    assert runs.train("sooner", line | {"at": 5}, ("later", 5)) == [1, 0.75]
    with pytest.raises(ScheduleError, match="has changed"):
        runs.train("earlier", line | {"at": 2}, ("trunk", 4))


@pytest.mark.parametrize("line", [LINES["extension"], {"type": "cooldown", "at": 8, "steps": 4}])
def test_a_line_does_not_undo_a_cooldown_that_was_ordered_after_it(runs, line):
    def order(step, scheduler):
        if step == 5:
            scheduler.cooldown(3, end="50%")

    name = f"live {line['type']}"
    runs.train(name, line, ("trunk", 4), epochs=4, after_update=order)
    with pytest.raises(ScheduleError, match="holds a cool-down.*at=5, steps=3"):
        runs.train("other", line, (name, 6), epochs=4)
    advised = {"type": "cooldown", "at": 5, "steps": 3, "end": "50%"}
    assert runs.train("other", advised, (name, 6)) == pytest.approx([5 / 6, 4 / 6])


def test_a_fit_without_updates_keeps_the_state_and_refuses_an_edit(tmp_path):
    runs = InLightning(tmp_path, saves=False)
    (trainer, start), runs.applied = runs.build(tmp_path, 1, 1, lambda *_: None), []
    lrsched.attach(trainer, "warmup_constant", warmup=6)
    start(None)
    start(None)
    lrsched.attach(trainer, "cooldown", steps=4)
    with pytest.raises(ScheduleError, match="none was restored"):
        start(None)
    lrsched.attach(trainer, "warmup_constant", warmup=6)
    trainer.fit_loop.max_epochs = 2
    with all_rates() as applied:
        start(None)
    assert [groups[0] for groups in applied] == pytest.approx([3 / 6, 4 / 6, 5 / 6])


def test_a_cooldown_that_is_the_trunks_own_decay_still_ends_the_run(runs):
    rates = runs.train("same", {"type": "cooldown", "steps": 3}, ("trunk", 6), epochs=5)
    assert rates == pytest.approx(EXPECTED["trunk"][6:])


def test_edits_that_are_refused(runs):
    for line in LINES.values():
        with pytest.raises(ScheduleError, match="none was restored"):
            runs.train("other", line)
        with pytest.raises(ScheduleError, match="ended at rate 0.*an earlier checkpoint"):
            runs.train("other", line, ("trunk", 9), epochs=4)
        with pytest.raises(ScheduleError, match="build the optimizer as that run did"):
            runs.train("other", line, ("trunk", 4), peak=0.25)
    for line, repair in [
        ({"type": "cooldown"}, "give steps"),
        ({"type": "cooldown", "steps": 2, "at": 10}, "ended at rate 0 by update 9"),
        ({"type": "cooldown", "steps": 2, "end": 10}, "end=10 is a rate, and lies above"),
        ({"type": "cooldown", "steps": 0}, "a longer cool-down"),
        ({"type": "extend", "total": "200%"}, "give updates"),
    ]:
        with pytest.raises(ScheduleError, match=repair):
            runs.train("other", line, ("trunk", 4))


@BOTH
def test_a_cooldown_from_the_last_checkpoint_of_a_run_without_an_end(tmp_path, kind):
    runs = kind(tmp_path)
    runs.train("trunk", {"type": "warmup_constant", "warmup": 2})
    assert runs.train("branch", LINES["linear"], ("trunk", 9)) == [1, 0.75, 0.5, 0.25]
    assert runs.train("longer", LINES["extension"], ("trunk", 9), epochs=4) == [1] * 3


@BOTH
def test_a_live_cooldown_stops_the_trainer_and_saves(tmp_path, kind):
    def order(steps):
        return lambda step, scheduler: step == 3 and scheduler.cooldown(steps)

    runs = kind(tmp_path, saves=False)
    assert runs.train("live", TRUNK, after_update=order(2)) == [0, 0.5, 1, 1, 0.5]
    [saved] = runs.saved("live")
    assert lrsched.from_config(saved).total == 5
    with pytest.raises(ScheduleError, match="stops after 6 more updates.*has 7 to go"):
        runs.train("other", TRUNK, after_update=order(7))


@BOTH
def test_the_groups_settings_and_multiplier_of_the_checkpoint_go_on(tmp_path, kind):
    def halve(step, scheduler):
        if step == 2:
            scheduler.rescale(0.5)

    runs, betas = kind(tmp_path), []
    trunk = {"lr": lrsched.constant(runs.peak), "beta1": lrsched.ramp(0.9, 0, 9)}
    runs.train("trunk", trunk, after_update=halve)

    def read(step, scheduler):
        betas.append(scheduler.optimizer.param_groups[0]["betas"][0])

    rates = runs.train("branch", LINES["linear"], ("trunk", 4), after_update=read)
    assert (rates, betas) == ([0.5, 0.375, 0.25, 0.125], approx([0.4, 0.3, 0.2, 0.1]))


# transformers


WSD_ARGUMENTS = {
    "lr_scheduler_type": "warmup_stable_decay",
    "lr_scheduler_kwargs": {"num_decay_steps": 3, "decay_type": "linear"},
}


@pytest.mark.parametrize(
    ("settings", "height", "extended"),
    [
        ({"lr_scheduler_type": "linear"}, 5 / 7, [5 / 7 * (1 - k / 8) for k in range(8)]),
        ({"lr_scheduler_type": "inverse_sqrt"}, 0.5**0.5, [(2 / k) ** 0.5 for k in range(4, 12)]),
        (WSD_ARGUMENTS, 1, [1] * 6 + [2 / 3, 1 / 3]),
    ],
)
def test_edits_of_a_stock_trainers_checkpoint(tmp_path, settings, height, extended):
    settings = {**settings, "warmup_steps": 2}
    train(tiny_trainer(tmp_path, **settings))
    checkpoint = tmp_path / "checkpoint-4"
    branch = attached(tmp_path / "a", "cooldown", steps=2, settings=settings)
    assert train(branch, checkpoint) == approx([height, height / 2])
    longer = attached(tmp_path / "b", "extend", settings=settings | {"num_train_epochs": 4})
    assert train(longer, checkpoint) == approx(extended)


def test_a_stock_checkpoint_whose_arguments_did_not_run(tmp_path):
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters(), PEAK)
    both = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)
    tiny_trainer(tmp_path, options={"model": model, "optimizers": both}).train()
    options = {"model": model, "optimizers": (torch.optim.AdamW(model.parameters(), PEAK), None)}
    with pytest.raises(ScheduleError, match="followed another schedule.*from_torch"):
        train(attached(tmp_path / "b", "extend", options=options), tmp_path / "checkpoint-4")


def test_a_branch_does_not_overwrite_its_trunk(tmp_path):
    train(attached(tmp_path))
    with pytest.raises(ScheduleError, match="an output_dir of its own"):
        train(attached(tmp_path, "cooldown", steps=4), tmp_path / "checkpoint-4")
    copy = shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "kept/checkpoint-4")
    with pytest.raises(ScheduleError, match="an output_dir of its own"):
        train(attached(tmp_path, "cooldown", steps=4), copy)
    rotating = attached(copy.parent, "cooldown", steps=4, settings={"save_total_limit": 1})
    with pytest.raises(ScheduleError, match="an output_dir of its own"):
        train(rotating, copy)
    assert lrsched.from_config(tmp_path / "checkpoint-8").total == 9
    assert lrsched.from_config(copy).total == 9


@pytest.mark.parametrize("save_strategy", ["steps", "best"])
def test_a_branch_ends_on_its_own_weights_and_is_saved(tmp_path, save_strategy):
    def build(folder, schedule, save_strategy="steps", **arguments):
        options = {"eval_dataset": tiny_data(2), "compute_metrics": lambda _: {"score": 1}}
        settings = {"eval_strategy": "steps", "eval_steps": 4, "metric_for_best_model": "score"}
        settings |= {"load_best_model_at_end": True, "save_strategy": save_strategy}
        return attached(folder, schedule, options=options, settings=settings, **arguments)

    train(build(tmp_path, TRUNK))
    branch = build(tmp_path / "b", "cooldown", save_strategy, steps=5)
    train(branch, tmp_path / "checkpoint-4")
    assert branch.state.best_global_step == 8
    assert (tmp_path / "b/checkpoint-9/scheduler.pt").exists()


def test_a_checkpoint_of_the_weights_alone_cannot_be_edited(tmp_path):
    train(attached(tmp_path))
    checkpoint = shutil.copytree(tmp_path / "checkpoint-4", tmp_path / "copy")
    (checkpoint / "optimizer.pt").unlink()
    with pytest.raises(ScheduleError, match="none was restored"):
        train(attached(tmp_path / "b", "extend"), checkpoint)


def test_a_stream_goes_on_past_max_steps(tmp_path):
    seen = []

    class Reading(transformers.Trainer):
        def training_step(self, model, inputs, *rest):
            seen.append(inputs["input_ids"][0].tolist())
            return super().training_step(model, inputs, *rest)

    def run(folder, resume=None, **line):
        settings = {"max_steps": 4, "gradient_accumulation_steps": 1}
        built = tiny_trainer(folder, Reading, {"train_dataset": Stream()}, **settings)
        lrsched.attach(built, line)
        return train(built, resume)

    run(tmp_path, type="warmup_constant", warmup=0)
    assert run(tmp_path / "b", tmp_path / "checkpoint-4", type="cooldown", steps=2) == [1, 0.5]
    assert seen == [row["input_ids"].tolist() for row in Stream()][:6]


def test_a_cooldown_makes_up_for_an_update_that_was_skipped(tmp_path, monkeypatch):
    train(attached(tmp_path))
    branch = attached(tmp_path / "b", "cooldown", steps=2)
    step = branch.accelerator.prepare(torch.optim.SGD([torch.ones(1)])).__class__.step
    with monkeypatch.context() as patch:  # As float16 does when the gradients overflow.
        patch.setattr(
            "accelerate.optimizer.AcceleratedOptimizer.step",
            lambda optimizer: branch.state.global_step == 4 or step(optimizer),
        )
        assert train(branch, tmp_path / "checkpoint-4") == [1, 0.5]
    assert branch.state.global_step == 7


# Lightning


class StockPerEpoch(Bare):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def test_edits_of_a_stock_lightning_checkpoint(tmp_path):
    def branch(folder, module, checkpoint, schedule="cooldown", **arguments):
        limits = {"max_epochs": 4, "accumulate_grad_batches": 4}
        later = trainer(tmp_path / folder, limits=limits)
        return fit(later, module, schedule, tmp_path / f"{checkpoint}.ckpt", **arguments)

    fit(trainer(tmp_path), Stock(), None)
    assert branch("a", Stock(), "step=4", steps=2) == approx([COSINE[4], COSINE[4] / 2])
    assert branch("b", Stock(), "a/step=5", steps=2) == approx([COSINE[4] / 2])
    longer = branch("b", Stock(), "step=3", "extend")
    assert longer == approx([COSINE[3] * x for x in COSINE])
    with pytest.raises(ScheduleError, match="return the one scheduler that the run had"):
        branch("b", Bare(), "step=4", steps=2)

    fit(trainer(tmp_path / "c"), StockPerEpoch(), None)
    assert branch("b", StockPerEpoch(), "c/step=4", steps=2) == [0.5, 0.25]
    assert (
        branch("b", StockPerEpoch(), "c/step=4", "extend") == [0.5] * 2 + [0.25] * 3 + [1 / 8] * 3
    )


def warm_up_then_cosine(optimizer):
    stock = torch.optim.lr_scheduler
    members = [stock.LinearLR(optimizer, 0.5, total_iters=2), stock.CosineAnnealingLR(optimizer, 7)]
    return stock.SequentialLR(optimizer, members, [2])


FALLING = [(1 + math.cos(math.pi * k / 10)) / 2 for k in range(10)]


@pytest.mark.parametrize(
    ("make", "extended"),
    [
        (warm_up_then_cosine, FALLING),
        (lambda one: transformers.get_cosine_schedule_with_warmup(one, 2, 9), FALLING),
        (lambda one: torch.optim.lr_scheduler.LambdaLR(one, lambda k: 3 / (k + 1)), None),
    ],
)
def test_stock_cosines_do_not_climb_back_and_a_lambda_can_only_cool_down(tmp_path, make, extended):
    class Scheduled(Bare):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [{"scheduler": make(optimizer), "interval": "step"}]

    def edited(schedule, **arguments):
        later = trainer(tmp_path / "b", limits={"max_epochs": 4, "accumulate_grad_batches": 4})
        return fit(later, Scheduled(), schedule, tmp_path / "step=2.ckpt", **arguments)

    fit(trainer(tmp_path), Scheduled(), None)
    assert edited("cooldown", steps=2) == approx([1, 0.5])
    if extended:
        assert edited("extend") == approx(extended)
    else:
        with pytest.raises(ScheduleError, match="no formula whose end could be moved"):
            edited("extend")


def test_a_branch_with_several_optimizers_and_limits_that_come_back(tmp_path):
    limits = THREE_BY_THREE | {"min_epochs": 3, "max_steps": 18}
    fit(trainer(tmp_path, limits=limits), Two())
    branch = trainer(tmp_path / "b", limits=limits)
    assert fit(branch, Two(), "cooldown", tmp_path / "step=8.ckpt", steps=2) == in_turn([1, 0.5])
    assert (branch.max_epochs, branch.max_steps) == (3, 18)
    longer = fit(
        branch := trainer(tmp_path / "c", limits=limits),
        Two(),
        "cooldown",
        tmp_path / "step=8.ckpt",
        steps=20,
    )
    assert longer == in_turn([1 - k / 20 for k in range(20)])
    assert (branch.max_epochs, branch.max_steps) == (3, 18)


@pytest.mark.parametrize("module", [Bare, Stuck])
@pytest.mark.parametrize(
    "limits", [{"max_epochs": 2}, {"max_steps": 6}, {"max_epochs": 2, "max_steps": 6}]
)
def test_a_cooldown_from_a_finished_runs_last_checkpoint(tmp_path, module, limits):
    limits = limits | {"limit_train_batches": 3}
    trunk = trainer(tmp_path, ModelCheckpoint(tmp_path, "end"), limits=limits)
    fit(trunk, module(), "warmup_constant", warmup=0)
    trunk.save_checkpoint(tmp_path / "after.ckpt")
    for name in ("end", "after", "step=6"):
        branch, saved = trainer(tmp_path / name, limits=limits), tmp_path / f"{name}.ckpt"
        assert fit(branch, module(), "cooldown", saved, steps=8) == [1 - k / 8 for k in range(8)]


def test_a_lightning_branch_keeps_out_of_its_trunks_folder(tmp_path):
    fit(trainer(tmp_path))
    with pytest.raises(ScheduleError, match="a dirpath of its own"):
        fit(trainer(tmp_path), None, "cooldown", tmp_path / "step=4.ckpt", steps=2)


def test_a_cooldown_that_is_stopped_early_says_so(tmp_path):
    fit(trainer(tmp_path))
    stopping = lightning.pytorch.callbacks.EarlyStopping("val_loss", patience=1)
    branch = trainer(tmp_path / "b", stopping)
    with one_warning("stopped 3 updates before the end of the cool-down"):
        fit(branch, Stuck(), "cooldown", tmp_path / "step=4.ckpt", steps=8)


def test_a_backbone_that_is_unfrozen_within_a_branch(tmp_path):
    fit(trainer(tmp_path, Unfreezing(), limits=THREE_BY_THREE), Headed())

    def branch(folder, checkpoint):
        later = trainer(tmp_path / folder, Unfreezing(), limits=THREE_BY_THREE)
        lrsched.attach(later, "cooldown", steps=4)
        with all_rates() as applied:
            later.fit(Headed(), ckpt_path=tmp_path / checkpoint)
        return applied

    expected = [[1], [0.75], approx([0.5, 0.05]), approx([0.25, 0.025])]
    assert branch("b", "step=4.ckpt") == expected
    assert branch("c", "b/step=7.ckpt") == expected[3:]


def test_weight_averaging_would_take_over_a_cooldown(tmp_path):
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.1)
    with pytest.raises(ScheduleError, match="take the rate over"):
        fit(trainer(tmp_path, averaging), schedule="cooldown", steps=2)
