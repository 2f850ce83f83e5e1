"""Schedules for Keras 3. Import this module before loading a model that was saved with one."""

import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np

from lrsched.errors import ScheduleError, require
from lrsched.files.decode import from_dict
from lrsched.ir.encode import to_dict
from lrsched.ir.schedule import Schedule, as_schedule, check_limits

require("keras", "keras")

import keras  # noqa: E402

__all__ = ["KerasSchedule"]


class KerasSchedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A Keras 3 `LearningRateSchedule` that counts updates, as `to_keras` returns it.

    Import `lrsched.backends.keras` before you load a model that was saved with one.

    Args:
        schedule: One schedule, with its lengths in updates.
        precision: As in `to_optax`. Only the JAX back end uses it.
    """

    def __init__(self, schedule: Schedule, precision: Any = "auto") -> None:
        self.schedule, self.precision = as_schedule("schedule", schedule), precision
        check_limits(schedule)
        self._rate: Callable[[Any], Any]
        if keras.backend.backend() == "jax":
            from lrsched.backends.optax import to_optax

            traced = to_optax(schedule, precision=precision)
            self._rate = lambda step: traced(_updates(step))
        elif keras.backend.backend() == "torch":
            import torch

            # If torch.compile traced this, the position would become a constant of the graph.
            self._rate = torch.compiler.disable(self._on_the_host)  # type: ignore[no-untyped-call]
        else:
            raise ScheduleError(
                f"to_keras does not run on Keras' {keras.backend.backend()} back end; set the "
                "environment variable KERAS_BACKEND to jax or torch before importing keras. To "
                "load a model only for inference, pass compile=False"
            )

    def __call__(self, step: Any) -> Any:
        return self._rate(step)

    def get_config(self) -> dict[str, Any]:
        """The schedule and the precision as plain data, which Keras saves with the model."""
        return {"schedule": to_dict(self.schedule), "precision": self.precision}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "KerasSchedule":
        """Rebuild a saved schedule. Keras calls this when it loads a model.

        Args:
            config: What `get_config` returned.
        """
        return cls(from_dict(config["schedule"]), config["precision"])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.schedule, self.precision)

    def _on_the_host(self, step: Any) -> Any:
        counts = keras.ops.convert_to_numpy(_updates(step))
        rates = self.schedule.values(counts) if counts.ndim else self.schedule(counts.item())
        dtype = "float64" if keras.config.floatx() == "float64" else "float32"
        return keras.ops.convert_to_tensor(np.asarray(rates, dtype), dtype)


keras.saving.register_keras_serializable("lrsched")(KerasSchedule)


def _updates(step: Any) -> Any:
    """The number of updates that `step` stands for.

    A Keras optimizer hands its schedule its own counter, which counts batches under gradient
    accumulation. It does not say how many batches make an update, so the optimizer is looked for
    on the call stack. If the user had to pass that number and forgot, the schedule would run too
    fast unnoticed.
    """
    value = step.value if isinstance(step, keras.Variable) else step
    for optimizer in _calling_optimizers():
        if accumulation := optimizer.gradient_accumulation_steps:
            if any(step is own for own in optimizer.variables):
                return value // accumulation
            raise ScheduleError(
                "the optimizer accumulates gradients, and its counter has reached this schedule "
                "through other code, so it may count batches or updates. Give the optimizer "
                "to_keras(schedule) itself, and compose schedules with lrsched"
            )
    return value


def _calling_optimizers() -> Iterator[Any]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        # Reading a frame's locals keeps them alive, so only those of Keras' optimizers are read.
        if str(frame.f_globals.get("__name__")).startswith("keras.src.optimizers."):
            caller = frame.f_locals.get("self")
            if isinstance(caller, keras.Optimizer):
                yield caller
        frame = frame.f_back
