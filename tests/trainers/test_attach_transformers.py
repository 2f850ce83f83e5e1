import copy
import dataclasses
import json
import math
import pickle
import shutil

import pytest
import torch
import transformers
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

import lrsched
from lrsched import ScheduleError
from tests.backends.test_torch_clock import one_warning
from tests.trainers.jobs import all_rates, launch
from tests.trainers.tiny_trainer import tiny_arguments, tiny_data, tiny_model, tiny_trainer

PEAK = 2**-7
WSD = {"type": "wsd", "warmup": "22%", "decay": "1 epoch"}
SHARES = [0, 1 / 2, 1, 1, 1, 1, 1, 2 / 3, 1 / 3]
COSINE = [0, 1 / 2, *((1 + math.cos(math.pi * k / 7)) / 2 for k in range(7))]
STOCK = {"lr_scheduler_type": "cosine", "warmup_steps": 2}


def approx(shares):
    return pytest.approx(shares, rel=1e-12)


def train(trainer, resume=None, peak=PEAK):
    """The shares of the peak that the optimizer applied."""
    with all_rates() as applied:
        trainer.train(resume and str(resume))
    assert all(len(set(groups)) == 1 for groups in applied)
    return [groups[0] / peak for groups in applied]


def attached(folder, schedule=WSD, *, settings=(), options=(), **arguments):
    trainer = tiny_trainer(folder, options=options, **dict(settings))
    lrsched.attach(trainer, schedule, **arguments)
    return trainer


def weights(trainer):
    return torch.cat([weight.flatten() for weight in trainer.model.parameters()])


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    trainer = tiny_trainer(folder, **STOCK)
    assert train(trainer) == approx(COSINE)
    return trainer, folder / "checkpoint-4"


def test_epochs_with_a_partial_window_the_log_and_a_resume(tmp_path):
    whole = attached(tmp_path)
    assert train(whole) == approx(SHARES)
    logged = [row["learning_rate"] / PEAK for row in whole.state.log_history[:-1]]
    assert logged == approx(SHARES)

    resumed = attached(tmp_path / "resumed")
    assert train(resumed, tmp_path / "checkpoint-4") == approx(SHARES[4:])
    assert torch.equal(weights(resumed), weights(whole))
    with pytest.raises(ScheduleError, match="has changed, first at update 1"):
        train(attached(tmp_path, settings={"learning_rate": 1e-4}), tmp_path / "checkpoint-4")
    longer = attached(tmp_path / "longer", warmup=2, settings={"num_train_epochs": 4})
    assert train(longer, tmp_path / "checkpoint-4") == approx([1] * 3 + SHARES[4:])


def test_a_refused_resume_that_is_tried_again_on_the_same_trainer(tmp_path):
    train(attached(tmp_path))
    halved = attached(tmp_path / "halved", settings={"learning_rate": PEAK / 2})
    for _ in range(2):
        with pytest.raises(ScheduleError, match="has changed"):
            train(halved, tmp_path / "checkpoint-4")
    lrsched.attach(halved, WSD, allow_change=True)
    assert train(halved, tmp_path / "checkpoint-4", PEAK / 2) == approx(SHARES[4:])


def test_lengths_in_samples_and_tokens(tmp_path):
    sizes = {"tokens_per_update": 16}
    trainer = attached(tmp_path, warmup="8 samples", decay="48 tokens", sizes=sizes)
    assert train(trainer) == approx(SHARES)


@pytest.mark.parametrize("options", [{}, {"model": None, "model_init": tiny_model}])
def test_each_train_gets_its_own_schedule(tmp_path, options):
    trainer = attached(tmp_path, options=options)
    assert train(trainer) == approx(SHARES)
    assert train(trainer) == approx(SHARES)
    trainer.args.max_steps = 5
    assert train(trainer) == approx([0, 1, 1, 2 / 3, 1 / 3])


def test_model_init_takes_each_trials_rate(tmp_path):
    trainer = attached(tmp_path, options={"model": None, "model_init": tiny_model})
    for rate in (1e-3, 1e-4):
        trainer.args.learning_rate = rate
        assert train(trainer, peak=rate) == approx(SHARES)


def test_attaching_after_a_stock_run_and_attaching_again(tmp_path):
    trainer = tiny_trainer(tmp_path)
    trainer.train()
    lrsched.attach(trainer, "warmup_cosine")
    lrsched.attach(trainer, WSD)
    assert train(trainer) == approx(SHARES)


def test_a_hand_written_create_scheduler_is_told_of_a_second_train(tmp_path):
    class HandWritten(transformers.Trainer):
        def create_scheduler(self, num_training_steps, optimizer=None):
            if self.lr_scheduler is None:
                s = lrsched.wsd(PEAK, num_training_steps, 2, decay=3)
                self.lr_scheduler = lrsched.to_torch(s, optimizer or self.optimizer)
            return self.lr_scheduler

    trainer = tiny_trainer(tmp_path, HandWritten)
    assert train(trainer) == approx(SHARES)
    with one_warning("has ended at rate 0 after 9 updates"):
        assert train(trainer) == [0] * 9


def test_a_stock_checkpoint_is_taken_over_with_adams_state(tmp_path, stock):
    original, checkpoint = stock
    trainer = attached(tmp_path, "warmup_cosine", warmup=2, settings=STOCK)
    assert train(trainer, checkpoint) == approx(COSINE[4:])
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {9}
    torch.testing.assert_close(weights(trainer), weights(original), rtol=0, atol=1e-8)
    again = attached(tmp_path / "again", "warmup_cosine", warmup=2)
    assert train(again, tmp_path / "checkpoint-8") == approx(COSINE[8:])


def test_a_stock_checkpoint_whose_rate_would_jump(tmp_path, stock):
    jump = f"at update 4 the rate of group 0 jumps from {PEAK * COSINE[4]:.7g} to {PEAK:.7g}"
    with pytest.raises(ScheduleError, match=jump):
        train(attached(tmp_path), stock[1])
    assert train(attached(tmp_path, allow_change=True), stock[1]) == approx(SHARES[4:])


def test_a_stock_run_that_skipped_an_update_goes_on_from_the_updates_applied(tmp_path, monkeypatch):
    original = tiny_trainer(tmp_path, **STOCK)
    with monkeypatch.context() as patch:
        skips = property(lambda _: original.state.global_step == 0)
        patch.setattr(type(original.accelerator), "optimizer_step_was_skipped", skips)
        expected = train(original)[4:]
    assert expected == approx(COSINE[3:8])
    trainer = attached(tmp_path / "ours", "warmup_cosine", warmup=2)
    assert train(trainer, tmp_path / "checkpoint-4") == approx(expected)


def test_a_checkpoint_without_a_scheduler(tmp_path, stock):
    checkpoint = shutil.copytree(stock[1], tmp_path / "copy")
    (checkpoint / "scheduler.pt").unlink()
    with pytest.raises(ScheduleError, match="restored no scheduler.*allow_change=True"):
        train(attached(tmp_path), checkpoint)
    assert train(attached(tmp_path, allow_change=True), checkpoint) == approx(SHARES[4:])


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(tiny_data(100))


def test_a_stream_has_a_length_and_no_epoch(tmp_path):
    stream = {"options": {"train_dataset": Stream()}, "settings": {"max_steps": 9}}
    assert train(attached(tmp_path, decay=3, **stream)) == approx(SHARES)
    with pytest.raises(ScheduleError, match="decay='1 epoch'.*sizes with updates_per_epoch"):
        train(attached(tmp_path, **stream))
    with pytest.raises(ValueError, match="max_steps has to be specified"):
        attached(tmp_path, options=stream["options"])


def test_what_the_trainer_was_told_and_the_schedule_does_not_do(tmp_path):
    with one_warning("run has 9 updates and the schedule has 12.*pass num_training_steps=12"):
        longer = train(attached(tmp_path, total=12))
    assert longer == approx([0, 1 / 3, 2 / 3, 1, 1, 1, 1, 1, 1])
    assert train(attached(tmp_path, num_training_steps=12)) == longer


@pytest.mark.parametrize("warmup_steps", [2, 0.2])
def test_the_warm_up_of_the_arguments_is_applied_or_refused(tmp_path, warmup_steps):
    settings = {"warmup_steps": warmup_steps}
    for schedule in ("warmup_cosine", {"lr": {"type": "warmup_cosine"}}):
        assert train(attached(tmp_path, schedule, settings=settings)) == approx(COSINE)
    assert train(attached(tmp_path, warmup=4, settings=settings))[:3] == [0, 0.25, 0.5]
    for schedule in (WSD | {"warmup": 0}, lrsched.warmup_cosine(PEAK, 9)):
        with pytest.raises(ScheduleError, match=f"warmup_steps={warmup_steps}, and the schedule"):
            train(attached(tmp_path, schedule, settings=settings))


@pytest.mark.peers
def test_a_schedule_free_optimizer_warms_up_once(tmp_path):
    settings = {"optim": "schedule_free_adamw", "warmup_steps": 4, "max_steps": 6}

    def applied(trainer):
        rates = []

        class Reader(transformers.TrainerCallback):
            def on_optimizer_step(self, *_, optimizer, **__):
                rates.append(optimizer.param_groups[0]["scheduled_lr"] / PEAK)

        trainer.add_callback(Reader())
        trainer.train()
        return rates

    ours = applied(attached(tmp_path, "warmup_constant", settings=settings))
    assert ours == [0, 0.25, 0.5, 0.75, 1, 1]
    its_own = [0.25, 0.5, 0.75, 1, 1, 1]
    assert applied(attached(tmp_path, lrsched.constant(PEAK), settings=settings)) == its_own
    stock = tiny_trainer(tmp_path, lr_scheduler_type="constant", **settings)
    assert (
        applied(stock) == its_own == [lrsched.from_config(stock.args)(k) / PEAK for k in range(6)]
    )
    for quirk in ({"lr_scheduler_type": "linear"}, {"warmup_steps": 0.5}):
        stock = tiny_trainer(tmp_path, **{"lr_scheduler_type": "constant"} | settings | quirk)
        with one_warning("on top of the scheduler's"):
            s = lrsched.from_config(stock.args)
        assert applied(stock) == approx([s(k) / PEAK for k in range(6)])


def test_the_model_card_and_the_logged_config_name_the_schedule(tmp_path):
    logged = []

    class Logger(transformers.TrainerCallback):
        def on_train_begin(self, args, *_, **__):
            logged.append(json.loads(args.to_json_string()))

    trainer = attached(tmp_path, options={"callbacks": [Logger()]})
    given = trainer.args
    trainer.train()
    trainer.create_model_card()
    assert "lr_scheduler_type: lrsched sequence(ramp(" in (tmp_path / "README.md").read_text()
    saved = torch.load(tmp_path / "checkpoint-4/training_args.bin", weights_only=False)
    assert type(saved) is transformers.TrainingArguments
    assert b"lrsched." not in pickle.dumps(trainer.args)  # It opens without this library.
    for config in (trainer.args, logged[0], saved):
        assert [lrsched.from_config(config)(k) / PEAK for k in range(9)] == approx(SHARES)
    # The user's own object still serves a stock trainer.
    for arguments in (given, dataclasses.replace(trainer.args)):
        stock = transformers.Trainer(tiny_model(), arguments, train_dataset=tiny_data())
        assert train(stock) == approx([1 - k / 9 for k in range(9)])


def test_the_arguments_of_a_finished_run_keep_their_warm_up(tmp_path):
    trainer = attached(tmp_path, "warmup_cosine", settings={"warmup_steps": 1})
    trainer.train()
    trainer.args.warmup_steps *= 2
    assert train(trainer) == approx(COSINE)
    again = transformers.Trainer(
        tiny_model(), copy.deepcopy(trainer.args), train_dataset=tiny_data()
    )
    lrsched.attach(again, "warmup_cosine")
    assert train(again) == approx(COSINE)


def test_epochs_that_end_before_their_length_stop_the_run_and_save_it(tmp_path):
    class Overstated(Stream):
        def __len__(self):
            return 200

    def build(folder, schedule, **arguments):
        options, settings = {"train_dataset": Overstated()}, {"gradient_accumulation_steps": 50}
        return attached(folder, schedule, options=options, settings=settings, **arguments)

    with pytest.raises(ScheduleError, match="made for 12 updates.*true num_training_steps"):
        train(build(tmp_path, "warmup_linear"))
    assert lrsched.from_config(tmp_path / "checkpoint-2").total == 12
    told = train(build(tmp_path, "warmup_linear", num_training_steps=6))
    assert told == approx([1 - k / 6 for k in range(6)])
    assert train(build(tmp_path, "warmup_constant", warmup=1)) == [0] + [1] * 5


@pytest.mark.peers
def test_a_max_steps_that_is_only_a_ceiling(tmp_path):
    """TRL's own trainer needs a vLLM server, so its callback stops a plain Trainer here."""
    from trl.trainer.async_grpo_trainer import _EpochStopCallback

    def build(**arguments):
        trainer = attached(tmp_path, "warmup_linear", settings={"max_steps": 99}, **arguments)
        trainer._groups_before_resume, trainer._dropped_groups = 0, set()
        trainer._trained_groups = groups = set()

        class Counter(transformers.TrainerCallback):
            def on_step_begin(self, args, state, *_, **__):
                groups.add(state.global_step)

        trainer.add_callback(Counter())
        trainer.add_callback(_EpochStopCallback(trainer, 4))
        return trainer

    with pytest.raises(ScheduleError, match="only a ceiling.*num_training_steps"):
        build().train()
    assert train(build(num_training_steps=4)) == approx([1, 0.75, 0.5, 0.25])


def test_the_users_own_optimizer_and_one_for_each_layer(tmp_path):
    model = tiny_model()
    own = torch.optim.SGD(model.parameters(), 0.5)
    trainer = attached(tmp_path, options={"model": model, "optimizers": (own, None)})
    assert train(trainer, peak=0.5) == approx(SHARES)

    # As GaLore's layer-wise optimizers are: they step in the backward pass, behind a stand-in.
    model = tiny_model()
    each = {weight: torch.optim.SGD([weight], PEAK) for weight in model.parameters()}
    applied = []
    for weight, optimizer in each.items():
        weight.register_post_accumulate_grad_hook(lambda _, one=optimizer: one.step())
    optimizer.register_step_pre_hook(lambda o, *_: applied.append(o.param_groups[0]["lr"] / PEAK))
    options = {"model": model, "optimizers": (LayerWiseDummyOptimizer(each, lr=PEAK), None)}
    settings = {"gradient_accumulation_steps": 1, "max_steps": 9}
    attached(tmp_path, decay=3, options=options, settings=settings).train()
    assert applied == approx(SHARES)


def test_errors(tmp_path):
    model = tiny_model()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    both = (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    with pytest.raises(
        ScheduleError, match=r"already, a StepLR; pass optimizers=\(optimizer, None"
    ):
        attached(tmp_path, options={"model": model, "optimizers": both})
    with pytest.raises(ScheduleError, match="no key 'warmpu'.*did you mean 'warmup'"):
        attached(tmp_path, warmpu=3)
    with pytest.raises(ScheduleError, match="write lengths in epochs"):
        attached(tmp_path, clock="calls")
    with pytest.raises(ScheduleError, match="takes no position"):
        attached(tmp_path, position=3)
    with pytest.raises(ScheduleError, match="not a Trainer of transformers or Lightning"):
        lrsched.attach(optimizer, WSD)

    class Bypassing(transformers.Trainer):
        def create_optimizer(self, model=None):
            self.lr_scheduler = torch.optim.lr_scheduler.StepLR(super().create_optimizer(model), 1)

    trainer = tiny_trainer(tmp_path, Bypassing)
    lrsched.attach(trainer, WSD)
    with pytest.raises(ScheduleError, match="a scheduler of its own, a StepLR"):
        trainer.train()


PLATEAU = {"plateau": lrsched.Plateau("max", factor=0.5, patience=1, start=2), "metric": "score"}
# An evaluation follows each update, and its score never improves on that after the second.
CUT = [x * m for x, m in zip(SHARES, [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.125], strict=True)]


def evaluating(folder, data=None, settings=(), **arguments):
    options = {"eval_dataset": data or tiny_data(2), "compute_metrics": lambda _: {"score": 1}}
    settings = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1, **dict(settings)}
    return attached(folder, options=options, settings=settings, **PLATEAU | arguments)


def test_a_plateau_and_a_resume_between_two_bad_evaluations(tmp_path):
    trainer = evaluating(tmp_path)
    assert train(trainer) == approx(CUT)
    trainer.evaluate()
    assert trainer.lr_scheduler.base_lrs[0] == PEAK / 8
    for step in (4, 5):
        resumed = evaluating(tmp_path / str(step), settings={"eval_on_start": True})
        assert train(resumed, tmp_path / f"checkpoint-{step}") == approx(CUT[step:])


def test_a_checkpoint_that_was_saved_just_before_an_epochs_evaluation(tmp_path):
    def run(folder, resume=None, **settings):
        rule = lrsched.Plateau("max", factor=0.5, patience=0)
        return train(
            evaluating(folder, None, {"eval_strategy": "epoch", **settings}, plateau=rule), resume
        )

    halved = approx([x / 2 for x in SHARES[6:]])
    assert run(tmp_path)[6:] == halved
    assert run(tmp_path / "a", tmp_path / "checkpoint-6") == halved
    assert run(tmp_path / "a", tmp_path / "checkpoint-6", eval_on_start=True) == halved
    assert run(tmp_path / "a", tmp_path / "checkpoint-6", save_strategy="epoch") == halved
    # This one is saved after its evaluation, which must not count twice.
    run(tmp_path / "b", save_strategy="epoch")
    assert run(tmp_path / "a", tmp_path / "b/checkpoint-6") == halved
    # No evaluation is due after the first epoch, so the second is the best, and nothing is cut.
    run(tmp_path / "c", eval_delay=2)
    assert run(tmp_path / "a", tmp_path / "c/checkpoint-3", eval_delay=2) == approx(SHARES[3:])


@pytest.mark.parametrize("start", ["1 epoch", "33%"])
def test_a_plateau_that_starts_after_a_part_of_the_run(tmp_path, start):
    rule = lrsched.Plateau("max", factor=0.5, patience=1, start=start)
    cuts = [1, 1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]
    rates = train(evaluating(tmp_path, plateau=rule))
    assert rates == approx([x * cut for x, cut in zip(SHARES, cuts, strict=True)])
    with pytest.raises(ScheduleError, match=f"start='{start}'"):
        lrsched.to_torch(lrsched.constant(1), torch.optim.SGD([torch.ones(1)], 1), plateau=rule)


def test_an_evaluation_under_another_prefix_is_no_missing_metric(tmp_path):
    trainer = evaluating(tmp_path, settings={"eval_steps": 4})

    class OnTrainingData(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            trainer.evaluate(metric_key_prefix="train")

    trainer.add_callback(OnTrainingData())
    assert train(trainer) == approx(SHARES)


def test_a_plateau_whose_evaluations_come_from_a_callback(tmp_path):
    class EachStep(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_evaluate = True

    trainer = evaluating(tmp_path, settings={"eval_steps": 10**9})
    trainer.add_callback(EachStep())
    assert train(trainer) == approx(CUT)


def test_the_metric_of_a_plateau(tmp_path):
    several = {"a": tiny_data(2), "b": tiny_data(2)}
    assert train(evaluating(tmp_path, several, metric="eval_b_score")) == approx(CUT)
    with pytest.raises(ScheduleError, match="no metric='score'.*eval_a_score, .*eval_b_score"):
        train(evaluating(tmp_path, several))
    with pytest.raises(ScheduleError, match="never evaluates.*eval_steps beyond the run"):
        train(evaluating(tmp_path, settings={"eval_strategy": "no"}))
    with pytest.raises(ScheduleError, match="plateau and metric go together"):
        evaluating(tmp_path, metric=None)


def check_job(ranks):
    for rank in ranks:
        assert rank["whole"] == approx(SHARES)
        assert rank["resumed"] == approx(SHARES[4:])
        assert rank["taken over"] == approx(COSINE[4:])
        assert rank["adam's count"] == 9
        assert rank["cuts"] == [1, 0.5, 0.25]


def test_two_processes(tmp_path):
    check_job(launch("trainer_job.py", tmp_path, "ddp", processes=2))


@pytest.mark.peers
@pytest.mark.parametrize("mode", ["zero2", "zero3", "its own optimizer"])
def test_deepspeed(tmp_path, mode):
    check_job(launch("trainer_job.py", tmp_path, mode, processes=2, env={"DS_ACCELERATOR": "cpu"}))


@pytest.mark.peers
def test_deepspeed_with_a_scheduler_of_its_own(tmp_path):
    launch("trainer_job.py", tmp_path, "its own scheduler", code=1, env={"DS_ACCELERATOR": "cpu"})
    last = (tmp_path / "rank-0.log").read_text()
    assert 'ScheduleError: the DeepSpeed config has a "scheduler" of its own' in last


@pytest.mark.peers
def test_trl_with_lora(tmp_path):
    import datasets
    import peft
    import tokenizers
    import trl

    def build(folder):
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<end>": 0}, "<end>"))
        trainer = trl.SFTTrainer(
            tiny_model(),
            tiny_arguments(folder, trl.SFTConfig, bf16=False),
            train_dataset=datasets.Dataset.from_list(
                [{"input_ids": row["input_ids"].tolist()} for row in tiny_data()]
            ),
            processing_class=transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="<end>"
            ),
            peft_config=peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True),
        )
        lrsched.attach(trainer, "wsd", warmup="22%", decay="1 epoch")
        return trainer

    whole = build(tmp_path)
    assert train(whole) == approx(SHARES)
    assert len(whole.optimizer.state) == 2  # Only LoRA's two matrices.
    assert train(build(tmp_path / "resumed"), tmp_path / "checkpoint-4") == approx(SHARES[4:])


def test_from_config_reads_training_arguments(tmp_path):
    s = lrsched.from_config(tiny_arguments(tmp_path, **STOCK), total=9)
    assert [s(k) / PEAK for k in range(9)] == approx(COSINE)
