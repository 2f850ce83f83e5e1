"""Logs as dashboards and trainers export them, from a small training loop with one fault.

Shares nothing with `logged_runs`, so that a blind spot there is not repeated here.
"""

import json
import math
import random

import numpy as np

import lrsched

SHAPES = ("cosine", "linear", "wsd", "root")
FAULTS = {
    "clean": None,
    "repeated": None,
    "offset": "offset",
    "growing lag": "offset",
    "fast": "speed",
    "slow": "speed",
    "doubled": "jump",
    "restart": "restart",
    "frozen": "frozen",
    "scale": "scale",
    "shape": "mismatch",
}


class Export:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.fault = list(FAULTS)[seed % len(FAULTS)]
        self.shape = SHAPES[seed % len(SHAPES)]
        self.every = rng.choice([1, 10, 50, 500])
        self.total = {1: 2000, 10: 6000, 50: 20_000, 500: 50_000}[self.every]
        self.warmup = self.total * rng.choice([3, 5, 10]) // 100
        self.peak = rng.choice([2e-5, 2.5e-4, 6e-4, 3e-3])
        self.first, self.digits = rng.choice([0, 1]), rng.choice([3, 4, 6, 9, 17])
        self.layout = rng.choice([self._wandb, self._tensorboard, self._lines, self._state])
        self.checkpoint = self.total * rng.choice([20, 30, 40]) // 100
        self.amount = rng.choice(
            {
                "offset": [-5, -4, -3, -2, 2, 3, 4, 5],
                "fast": [2, 4, 8],
                "slow": [0.5],
                "scale": [0.1, 0.5, 2, 8],
            }.get(self.fault, [None])
        )
        self.skips = sorted(rng.sample(range(self.total), 12))

    def __repr__(self):
        shown = {key: value for key, value in vars(self).items() if key not in ("rng", "layout")}
        return f"{self.layout.__name__} {shown}"

    def recipe(self):
        common = {"lrsched": 1, "peak": self.peak, "warmup": self.warmup}
        if self.shape == "root":
            return common | {"type": "inverse_sqrt"}
        if self.shape == "wsd":
            decay = {"decay": self.total // 5, "shape": "linear"}
            return common | {"type": "wsd", "total": self.total, **decay}
        return common | {"type": f"warmup_{self.shape}", "total": self.total}

    def schedule(self):
        return lrsched.from_dict(self.recipe())

    def planned(self, position, shape=None):
        shape, position = shape or self.shape, max(position, 0)
        if position < self.warmup:
            return self.peak * (position / self.warmup)
        if shape == "root":
            return self.peak / math.sqrt(position / self.warmup)
        span = self.total // 5 if shape == "wsd" else self.total - self.warmup
        left = min(max(self.total - position, 0) / span, 1)
        return self.peak * (math.sin(math.pi / 2 * left) ** 2 if shape == "cosine" else left)

    def applied(self, update):
        fault, resumed = self.fault, update >= self.checkpoint
        if fault == "scale":
            return self.amount * self.planned(update)
        if fault == "shape":
            return self.planned(update, "linear" if self.shape == "cosine" else "cosine")
        if fault == "offset":
            update += self.amount
        elif fault == "growing lag":
            update -= sum(skip < update for skip in self.skips)
        elif fault in ("fast", "slow"):
            update = int(update * self.amount)
        elif resumed and fault in ("doubled", "restart"):
            update += self.checkpoint if fault == "doubled" else -self.checkpoint
        elif resumed and fault == "frozen":
            update = self.checkpoint
        return self.planned(update)

    def steps(self):
        steps = list(range(self.every * self.first, self.total + self.first, self.every))
        if self.fault != "repeated":
            return steps
        lost = [step for step in steps if step < self.checkpoint + self.total // 12]
        return lost + [step for step in steps if step >= self.checkpoint + self.first]

    def write(self, path, steps=None):
        rows = [(step, self.applied(step - self.first)) for step in steps or self.steps()]
        path.write_text(self.layout(rows))
        return path

    def _text(self, rate):
        return f"{rate:.{self.digits}g}"

    def _wandb(self, rows):
        name = "lr3e-4-bs64 - train/learning_rate"
        lines = [["Step", name, f"{name}__MIN", f"{name}__MAX"]]
        lines += [[step, *[self._text(rate)] * 3] for step, rate in rows]
        return "\n".join(",".join(f'"{cell}"' for cell in line) for line in lines)

    def _tensorboard(self, rows):
        lines = (f"{1.7e9 + 0.37 * step},{step},{float(np.float32(rate))}" for step, rate in rows)
        return "\r\n".join(["Wall time,Step,Value", *lines, ""])

    def _entries(self, rows):
        for i, (step, rate) in enumerate(rows):
            yield {"loss": 2.5, "learning_rate": float(self._text(rate)), "step": step}
            if i % 7 == 6:
                yield {"eval_loss": 2.6, "step": step}

    def _lines(self, rows):
        return "".join(json.dumps(entry) + "\n" for entry in self._entries(rows))

    def _state(self, rows):
        history = [*self._entries(rows), {"train_runtime": 9.5, "step": self.total}]
        return json.dumps({"log_history": history, "max_steps": self.total}, indent=2)

    def onset(self):
        """The steps between which the fault can be dated: its cause, and its first clear sign."""
        began = {"growing lag": self.skips[0], "shape": self.warmup}.get(self.fault, 0)
        began = self.checkpoint if self.fault in ("doubled", "restart", "frozen") else began
        # A float32 value, or the last digit kept, hides a smaller gap.
        share = 0 if self.layout == self._tensorboard else 10.0 ** (1 - self.digits)
        for step in self.steps():
            ran, planned = self.applied(step - self.first), self.planned(step - self.first)
            # A gap of one update may be the other numbering.
            other = self.planned(step - 1 + self.first)
            hidden = share * max(ran, planned) + 1e-6 * self.peak
            if step >= began and min(abs(ran - planned), abs(ran - other)) > hidden:
                return began, step
        return None
