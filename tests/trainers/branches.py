"""branches.py FOLDER MODE: a WSD run with two cool-down branches and an extension.

Each of those is killed once, and resumed with the same line. An epoch has 3 updates. As a script,
it runs on several processes.
"""

import contextlib
import sys
import warnings
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import lrsched
from tests.trainers.jobs import all_rates, report
from tests.trainers.tiny_module import Bare
from tests.trainers.tiny_trainer import tiny_data, tiny_trainer

TRUNK = {"type": "wsd", "warmup": 2, "decay": "1 epoch"}
LINES = {
    "linear": {"type": "cooldown", "steps": 4},
    "root": {"type": "cooldown", "steps": 7, "shape": "1-sqrt"},
    "extension": {"type": "extend"},
}
EXPECTED = {
    "trunk": [0, 1 / 2, 1, 1, 1, 1, 1, 2 / 3, 1 / 3],
    "linear": [1, 3 / 4, 1 / 2, 1 / 4],
    "root": [1 - (k / 7) ** 0.5 for k in range(7)],  # It outlasts the trainer's own 9 updates.
    "extension": [1] * 6 + [2 / 3, 1 / 3],
}


class KilledError(Exception):
    pass


def kill(step, scheduler):
    if step == 7:
        raise KilledError


def study(runs):
    """The shares of the peak that each run applied, up to its checkpoint and after the resume."""
    result = {"trunk": runs.train("trunk", TRUNK)}
    for name, line in LINES.items():
        epochs = 4 if name == "extension" else 3
        before = runs.train(name, line, ("trunk", 4), epochs, after_update=kill)
        result[name] = before[:2] + runs.train(name, line, (name, 6), epochs)
        assert lrsched.from_config(runs.checkpoint(name, 6)).total == 4 + len(result[name])
    return result


class Runs:
    def __init__(self, folder, saves=True, processes=1, **options):
        self.folder, self.saves, self.processes, self.options = folder, saves, processes, options

    def train(self, name, line, resume=None, epochs=3, peak=None, after_update=lambda *_: None):
        trainer, start = self.build(self.folder / name, epochs, peak or self.peak, after_update)
        lrsched.attach(trainer, line)
        with all_rates() as self.applied, contextlib.suppress(KilledError):
            start(resume and str(self.checkpoint(*resume)))
        if self.processes > 1:
            torch.distributed.barrier()
        return [groups[0] / self.peak for groups in self.applied]


class InTrainer(Runs):
    peak = 2**-7

    def build(self, folder, epochs, peak, after_update):
        class Hook(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, lr_scheduler, **_):
                after_update(state.global_step, lr_scheduler)

        trainer = tiny_trainer(
            folder,
            options={"train_dataset": tiny_data(10 * self.processes), "callbacks": [Hook()]},
            num_train_epochs=epochs,
            learning_rate=peak,
            save_steps=1,
            save_strategy="steps" if self.saves else "no",
            **self.options,
        )
        return trainer, trainer.train

    def checkpoint(self, name, step):
        return self.folder / name / f"checkpoint-{step}"

    def saved(self, name):
        return list((self.folder / name).glob("checkpoint-*"))


class Sharded(Bare):
    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])


class InLightning(Runs):
    peak = 1

    def build(self, folder, epochs, peak, after_update):
        runs = self

        class Hook(lightning.Callback):
            step = None

            def on_train_start(self, *_):
                runs.applied.clear()  # To load a sharded checkpoint, torch makes a dummy step.

            def on_train_batch_start(self, trainer, *_):
                self.step = trainer.global_step

            def on_train_batch_end(self, trainer, module, *_):
                if trainer.global_step != self.step:
                    after_update(trainer.global_step, module.lr_schedulers())

        saving = lightning.pytorch.callbacks.ModelCheckpoint(
            folder, "{step}", every_n_train_steps=1, save_top_k=-1
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=self.processes,
            strategy=self.options.get("strategy", lambda: "auto")(),
            max_epochs=epochs,
            accumulate_grad_batches=4,
            callbacks=[Hook(), *[saving] * self.saves],
            enable_checkpointing=self.saves,
            default_root_dir=folder,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        data = torch.utils.data.DataLoader(torch.ones(10 * self.processes))
        return trainer, lambda resume: trainer.fit(Sharded(peak), data, ckpt_path=resume)

    def checkpoint(self, name, step):
        return self.folder / name / f"step={step}.ckpt"

    def saved(self, name):
        return list((self.folder / name).glob("*.ckpt"))


if __name__ == "__main__":
    warnings.simplefilter("error", lrsched.ScheduleWarning)
    folder, mode = Path(sys.argv[1]), sys.argv[2]
    torch.distributed.init_process_group("gloo")
    if mode == "trainer":
        runs = InTrainer(folder, processes=2, ddp_backend="gloo")
    else:
        fsdp2 = {"data_parallel_size": 2, "tensor_parallel_size": 1}
        strategy = lambda: "ddp" if mode == "ddp" else ModelParallelStrategy(**fsdp2)  # noqa: E731
        runs = InLightning(folder, processes=2, strategy=strategy)
    report(study(runs))
