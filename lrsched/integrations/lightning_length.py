"""The length of a Lightning run: the updates so far, and those that are left.

Lightning's `estimated_stepping_batches` will not do. It takes all epochs to be like the present
one, and overlooks that `max_steps` counts the steps of each optimizer separately. What cannot be
foreseen, such as an epoch that ends early, shows as the length is worked out after each batch.
"""

import importlib
import itertools
import math
from collections import Counter
from dataclasses import replace
from typing import Any

from lrsched.errors import ScheduleError
from lrsched.integrations.attached import Attachment, is_far, wrong_length
from lrsched.run.open_recipe import Run
from lrsched.units import Sizes

_NO_LENGTH = "set the trainer's max_steps, or give the recipe a total"


class LengthEstimate:
    """The run as foreseen when training begins. `limits` replace `max_steps` and `max_epochs`."""

    def __init__(self, trainer: Any, attachment: Attachment, limits: tuple[int, int] | None):
        self._attachment, self._limits = attachment, limits
        self._accumulation = callback_of(trainer, "GradientAccumulationScheduler")
        self._averaging = callback_of(trainer, "StochasticWeightAveraging")
        if self._accumulation:  # A resume within an epoch leaves this hook out.
            self._accumulation.on_train_epoch_start(trainer)
        done = _restored_batches(trainer)
        # Neither count is the scheduler's position, which float16 would set apart on each resume.
        self._by_steps = trainer.global_step // len(trainer.optimizers)
        is_automatic = trainer.lightning_module.automatic_optimization
        self._by_epochs = trainer.global_step if is_automatic else batches_so_far(trainer)
        self._stream: float = math.inf  # The batches that data without a length has had.
        self._made = 0  # The updates of this fit.
        self._sees_a_first_epoch, self._length_matters = not done, True
        self.run = Run(self._total(trainer, done), self._sizes(trainer), repair=_NO_LENGTH)

    def after_batch(self, trainer: Any, updates: int, done: int) -> ScheduleError | None:
        """The error, if the run's length has changed enough to call for another schedule."""
        self._made += updates
        planned = self.run.total
        found = self._total(trainer, done) if planned and self._length_matters else None
        if not (planned and found is not None and is_far(planned, found)):
            return None
        self._length_matters = self._attachment.differs_between(
            self.run, replace(self.run, total=found)
        )
        return wrong_length(planned, found) if self._length_matters else None

    def after_epoch(self, trainer: Any) -> ScheduleError | None:
        planned, found = self.run.sizes.updates_per_epoch, self._made
        self._stream = trainer.fit_loop.epoch_loop.batch_progress.current.processed
        is_first, self._sees_a_first_epoch = self._sees_a_first_epoch, False
        if is_first and planned and found and is_far(planned, found):
            sizes = replace(self.run.sizes, updates_per_epoch=found)
            if self._attachment.differs_between(self.run, replace(self.run, sizes=sizes)):
                return ScheduleError(
                    f"an epoch has had {found} updates, and the schedule was made for {planned}. "
                    f"Pass attach sizes={{'updates_per_epoch': {found}}} and num_training_steps"
                )
        return self.after_batch(trainer, 0, 0)

    def _total(self, trainer: Any, done: float) -> int | None:
        """The run's length, when `done` batches of the present epoch have run."""
        max_steps, max_epochs = self._limits or (trainer.max_steps, trainer.max_epochs)
        if self._averaging:  # It may have added an epoch without updates, for batch norm.
            max_epochs = self._averaging.swa_end + 1
        batches = trainer.num_training_batches
        batches = self._stream if batches == math.inf else batches
        epoch = trainer.fit_loop.epoch_progress.current.processed
        has_epochs = 0 < batches < math.inf and max_epochs != -1
        epochs = range(epoch, max(max_epochs, 1, epoch) if has_epochs else epoch)
        done = min(done, batches) if epochs else 0
        if trainer.strategy.handles_gradient_accumulation:
            left = len(epochs) * batches - done if has_epochs else math.inf
            return _under_deepspeed(trainer, max_steps, batches_so_far(trainer) + left)
        totals = []
        if max_steps > 0:
            left = math.ceil((max_steps - trainer.global_step) / len(trainer.optimizers))
            totals.append(self._by_steps + self._made + left)
        if has_epochs:
            windows = self._windows(trainer, epochs)
            left = sum(count * math.ceil(batches / size) for size, count in windows.items())
            size = next(iter(windows), 1)
            left -= math.ceil(done / size) if done == batches else done // size
            totals.append(self._by_epochs + self._made + int(left))
        return min(totals, default=None)

    def _windows(self, trainer: Any, epochs: range) -> Counter[int]:
        """How many of these epochs have each number of batches in an update, the first's first."""
        if not self._accumulation:
            return Counter({trainer.accumulate_grad_batches: len(epochs)})
        edges = {epochs.start, *(one for one in self._accumulation.epochs if one in epochs)}
        found: Counter[int] = Counter()
        for start, stop in itertools.pairwise([*sorted(edges), epochs.stop]):
            found[self._accumulation.get_accumulate_grad_batches(start)] += stop - start
        return found

    def _sizes(self, trainer: Any) -> Sizes:
        """The sizes, as far as they are the same throughout the run."""
        epochs = trainer.max_epochs if trainer.max_epochs > 0 else 2**62
        size, *others = self._windows(trainer, range(epochs))
        if others:
            return Sizes()
        batches, batch_size = (
            trainer.num_training_batches,
            getattr(trainer.train_dataloader, "batch_size", None),
        )
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        spills = trainer.strategy.handles_gradient_accumulation and batches % size
        return Sizes(
            updates_per_epoch=math.ceil(batches / size)
            if 0 < batches < math.inf and not spills
            else None,
            samples_per_update=batch_size * size * replicas if batch_size else None,
        )


def _under_deepspeed(trainer: Any, max_steps: int, batches: float) -> int | None:
    """Its windows run on across epochs, while `global_step` counts those that fit into one."""
    size, epoch = trainer.accumulate_grad_batches, trainer.num_training_batches
    if max_steps > 0 and epoch >= size:
        epochs, rest = (
            divmod(max_steps - 1, epoch // size) if epoch < math.inf else (0, max_steps - 1)
        )
        batches = min(batches, (epochs and epochs * epoch) + (rest + 1) * size)
    return int(batches // size) if batches < math.inf else None


def _restored_batches(trainer: Any) -> int:
    """How many batches of its first epoch a resumed run will leave out."""
    loop, batches = trainer.fit_loop.epoch_loop, trainer.num_training_batches
    done: int = loop.batch_progress.current.processed if loop.restarting else 0
    if done < batches:
        return done
    if loop.restarted_on_train_batch_end:
        return 0  # Lightning has moved on to the next epoch.
    # It takes the epoch to be at its end, and unless a validation is due there, runs one batch.
    return int(batches) - (not loop._should_check_val_fx(trainer.fit_loop._data_fetcher))


def batches_so_far(trainer: Any) -> int:
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def callback_of(trainer: Any, name: str) -> Any:
    """The trainer's callback of this class of Lightning's, or None."""
    kind = getattr(module_of(trainer, "callbacks"), name)
    return next((one for one in trainer.callbacks if isinstance(one, kind)), None)


def module_of(trainer: Any, name: str) -> Any:
    """A module of the Lightning package that this trainer is from."""
    package = type(trainer.fit_loop).__module__.partition(".loops.")[0]
    return importlib.import_module(f"{package}.{name}")
