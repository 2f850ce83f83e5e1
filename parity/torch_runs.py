"""Real torch updates. The weight starts each at 0 with gradient -1, so it ends at the rate."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lrsched.ir.schedule import Schedule


class TorchRun:
    """Each way of running yields one rate per update, from the position that was last set."""

    def __init__(
        self, schedule: Schedule, to_torch: Callable[..., Any], device: torch.device
    ) -> None:
        self._schedule, self._to_torch, self._device = schedule, to_torch, device

    def plain(self, updates: range) -> list[float]:
        self._start(updates.start)
        return self.go_on(len(updates))

    def go_on(self, updates: int, step: Callable[[], object] | None = None) -> list[float]:
        rates = []
        for _ in range(updates):
            self._weight.grad = torch.full_like(self._weight, -1)
            (step or self._optimizer.step)()
            self._scheduler.step()
            rates.append(self._take())
        return rates

    def accumulated(self, updates: range, micro_batches: int) -> list[float]:
        """The scheduler is called after every micro-batch, as careless loops do."""
        self._start(updates.start)
        rates = []
        for i in range(1, len(updates) * micro_batches + 1):
            (-self._weight / micro_batches).backward()  # type: ignore[no-untyped-call]
            if i % micro_batches == 0:
                self._optimizer.step()
                rates.append(self._take())
            self._scheduler.step()
        return rates

    def skipping(self, updates: range, overflows: list[bool]) -> list[float]:
        self._start(updates.start, torch.float32)
        scaler = torch.amp.GradScaler(self._device.type)
        rates = []
        for overflow in overflows:
            loss = -self._weight * (torch.inf if overflow else 1)
            scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            scaler.step(self._optimizer)
            scaler.update()
            self._scheduler.step()
            if (rate := self._take()) or not overflow:
                rates.append(rate)
        return rates

    def compiled(self, updates: range) -> list[float]:
        self._weight, self._optimizer, step = _compiled_optimizer(self._device)
        self._scheduler = self._to_torch(self._schedule, self._optimizer, position=updates.start)
        return self.go_on(len(updates), step)

    def save(self, folder: Path) -> dict[str, Any]:
        """Write a checkpoint, and return the scheduler's part of it."""
        state: dict[str, Any] = self._scheduler.state_dict()
        torch.save(
            {"optimizer": self._optimizer.state_dict(), "scheduler": state}, folder / "torch.pt"
        )
        return state

    def restore(self, folder: Path) -> None:
        saved = torch.load(folder / "torch.pt", weights_only=True)
        self.load(saved["scheduler"])
        self._optimizer.load_state_dict(saved["optimizer"])

    def load(self, state: dict[str, Any]) -> None:
        self._start(0)
        self._scheduler.load_state_dict(state)

    def _start(self, position: int, dtype: torch.dtype = torch.float64) -> None:
        self._weight = torch.zeros(1, dtype=dtype, device=self._device, requires_grad=True)
        self._optimizer = torch.optim.SGD([self._weight])
        self._scheduler = self._to_torch(self._schedule, self._optimizer, position=position)

    def _take(self) -> float:
        rate = self._weight.item()
        self._weight.detach().zero_()
        self._weight.grad = None
        return rate


@functools.cache  # One compilation serves every schedule.
def _compiled_optimizer(
    device: torch.device,
) -> tuple[torch.Tensor, torch.optim.SGD, Callable[[], object]]:
    weight = torch.zeros(1, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=torch.tensor(1.0, device=device), foreach=False)
    # Tracing any optimizer logs a remark about the profiler, which would only clutter the report.
    for module in ("torch", "ctx_manager"):
        logging.getLogger(f"torch._dynamo.variables.{module}").addFilter(
            lambda record: "Profiler" not in record.getMessage()
        )
    # What can go wrong for a scheduler is in tracing, and this back end needs no C++ compiler.
    return weight, optimizer, torch.compile(optimizer.step, backend="aot_eager")
