"""Logs written by a real Trainer, real Accelerate processes and a real TensorBoard writer."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import lrsched
from lrsched.analysis import audit, read_log, recover

COSINE = lrsched.warmup_cosine(peak=1e-3, total=100, warmup=10)
LINEAR = lrsched.warmup_linear(peak=1e-3, total=100, warmup=10)


def faults(log, schedule):
    return [(f.kind, f.step, f.amount) for f in audit(log, schedule).findings]


def train(folder, resume_from=None, advance_again=False):
    import torch
    import transformers
    from torch.utils.tensorboard import SummaryWriter
    from transformers.integrations import TensorBoardCallback

    class AdvanceAgain(transformers.TrainerCallback):
        """What a trainer does that fast-forwards a scheduler whose state it has just loaded."""

        def on_train_begin(self, args, state, control, lr_scheduler, **_):
            for _ in range(state.global_step * advance_again):
                lr_scheduler.step()

    config = transformers.GPT2Config(
        vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    arguments = transformers.TrainingArguments(
        output_dir=str(folder),
        use_cpu=True,
        max_steps=100,
        warmup_steps=10,
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        logging_steps=2,
        save_steps=30,
        report_to=[],
        disable_tqdm=True,
    )
    tokens = torch.arange(4)
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64,
        callbacks=[AdvanceAgain(), TensorBoardCallback(SummaryWriter(folder / "events"))],
    )
    trainer.train(resume_from_checkpoint=resume_from and str(resume_from))
    trainer.save_state()
    return folder


@pytest.fixture(scope="module")
def clean_run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("clean"))


@pytest.mark.parametrize("log", ["trainer_state.json", "events", "checkpoint-60"])
def test_clean_trainer_run(clean_run, log):
    report = audit(clean_run / log, COSINE)
    assert (report.findings, report.first_step) == ((), 1)
    assert recover(clean_run / log).schedule == COSINE


def test_trainer_run_against_its_own_config(clean_run, tmp_path, cli):
    config = {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "warmup_steps": 10}
    (tmp_path / "args.json").write_text(json.dumps(config))
    options = ("--trainer", "transformers", "--total", 100, "--json")
    done = cli("audit", clean_run / "trainer_state.json", tmp_path / "args.json", *options)
    assert (done.code, json.loads(done.out)) == (0, {"findings": []})


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("doubled", [False, True])
def test_resumed_trainer_run(clean_run, tmp_path, doubled):
    (tmp_path / "events").mkdir()
    for file in (clean_run / "events").iterdir():
        (tmp_path / "events" / f"z{file.name}").write_bytes(file.read_bytes())
    train(tmp_path, clean_run / "checkpoint-30", advance_again=doubled)
    assert len(read_log(tmp_path / "events")) == 50 + 35
    for log in ("trainer_state.json", "events"):
        assert faults(tmp_path / log, COSINE) == [("jump", 31, 30)] * doubled


def test_accelerate_steps_a_stock_scheduler_once_per_process(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, Path(__file__).with_name("accelerated_run.py"), tmp_path]
    processes = [
        subprocess.Popen(command, env={**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    # The stock cosine climbs back once it has run out, which is a symptom and not a second fault.
    for name, schedule in (("linear", LINEAR), ("cosine", COSINE)):
        assert faults(tmp_path / name / "0", schedule) == [("speed", 0, 2)]


@pytest.mark.parametrize(
    "style", [{}, {"new_style": True}, {"new_style": True, "double_precision": True}]
)
def test_torch_recurrence_in_each_kind_of_tensorboard_scalar(tmp_path, style):
    import torch
    from torch.utils.tensorboard import SummaryWriter

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 300, eta_min=0.001)
    with SummaryWriter(tmp_path) as writer:
        writer.add_text("lr notes", "not a scalar")
        writer.add_histogram("lr spread", torch.arange(9.0))
        for step in range(300):
            writer.add_scalar("loss", 1 / (1 + step), step, **style)
            writer.add_scalar("LearningRate", scheduler.get_last_lr()[0], step, **style)
            optimizer.step()
            scheduler.step()
    schedule = lrsched.warmup_cosine(peak=0.1, total=300, end=0.001)
    log = read_log(next(tmp_path.iterdir()))
    assert log.precision == ("float64" if "double_precision" in style else "float32")
    assert log.steps.tolist() == list(range(300))
    assert faults(log, schedule) == []
    assert recover(log).schedule == schedule
