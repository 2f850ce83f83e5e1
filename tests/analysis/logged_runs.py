"""Seeded random runs for audit and recover. The rates come from textbook formulas."""

import bisect
import math
import random
import struct

from lrsched.analysis import Log

FAMILIES = ("warmup_cosine", "warmup_linear", "warmup_polynomial", "wsd", "inverse_sqrt")
DECAYS = {
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "1-sqrt": lambda p: 1 - math.sqrt(p),
}
FORMATS = {
    "float64": repr,
    "float32": lambda rate: repr(struct.unpack("f", struct.pack("f", rate))[0]),
    "6 digits": "{:g}".format,
    "4 digits": "{:.3e}".format,
    "3 digits": "{:.2e}".format,
    "8 decimals": "{:.8f}".format,
}
COARSE_FORMATS = {"6 decimals": "{:.6f}".format, "2 digits": "{:.1e}".format}


def random_recipe(rng, families=FAMILIES):
    total = rng.choice([600, 1000, 2400, 5000, 10_000, 36_000, 100_000])
    peak = rng.choice([5e-5, 1e-4, 3e-4, 6e-4, 1.5e-3, 0.01, 0.1])
    recipe = {"type": rng.choice(families), "peak": peak}
    recipe["warmup"] = total * rng.choice([4, 5, 10, 15]) // 100
    if recipe["type"] == "inverse_sqrt":
        return recipe, total
    recipe |= {"total": total, "end": float(f"{peak * rng.choice([0, 0, 0.1, 0.01]):g}")}
    if recipe["type"] == "warmup_polynomial":
        recipe["power"] = rng.choice([0.5, 2, 3])
    if recipe["type"] == "wsd":
        recipe |= {"decay": total * rng.choice([2, 3, 4]) // 10, "shape": rng.choice(list(DECAYS))}
    return recipe, total


def rate(recipe, k):
    peak, warmup, k = recipe["peak"], recipe["warmup"], max(k, 0)
    if k < warmup:
        return peak * k / warmup
    if recipe["type"] == "inverse_sqrt":
        return peak * math.sqrt(warmup / k)
    length = recipe.get("decay", recipe["total"] - warmup)
    progress = min(max((k - recipe["total"] + length) / length, 0), 1)
    if "power" in recipe:
        left = (1 - progress) ** recipe["power"]
    else:
        left = DECAYS[recipe.get("shape", recipe["type"].removeprefix("warmup_"))](progress)
    return recipe["end"] + (peak - recipe["end"]) * left


def logged(applied, steps, first_step=0, form="float64"):
    printed = [(FORMATS | COARSE_FORMATS)[form](applied(step - first_step)) for step in steps]
    return Log(steps, [float(text) for text in printed], printed=printed)


class Run:
    """A random recipe, and a random way to log it."""

    def __init__(self, seed, families=FAMILIES, forms=tuple(FORMATS)):
        self.rng = rng = random.Random(seed)
        self.recipe, self.total = random_recipe(rng, families)
        self.first_step, self.form = rng.choice([0, 1]), rng.choice(forms)
        self.every = max(self.total // rng.choice([100, 200, 1000]), 1)
        self.steps = list(range(self.every * self.first_step, self.total + 1, self.every))

    def rate(self, k):
        return rate(self.recipe, k)

    def log(self, applied=None, share=1.0):
        steps = self.steps[: round(share * len(self.steps))]
        return logged(applied or self.rate, steps, self.first_step, self.form)

    def __repr__(self):
        return f"{self.recipe}, every {self.every} from {self.first_step}, {self.form}"


class OddRun(Run):
    """A run that may have a length that is not round, and a log with very few digits."""

    def __init__(self, seed):
        super().__init__(seed, forms=tuple(FORMATS | COARSE_FORMATS))
        if seed % 2 and "total" in self.recipe:
            self.total = self.recipe["total"] = self.total + self.rng.randrange(self.total // 10)
            self.steps = list(range(self.steps[0], self.total + 1, self.every))


class SkippingRun(Run):
    """A run under fp16: a burst of skipped updates at its start, and more now and then."""

    def __init__(self, seed, **options):
        super().__init__(seed, **options)
        burst = range(1, 1 + self.rng.choice([0, 2, 5, 16]))
        later = self.rng.randint(1, 3 + self.total // 1000)
        self.skips = sorted({*burst, *self.rng.sample(range(self.total), later)})

    def rate(self, k):
        return super().rate(k - bisect.bisect_left(self.skips, k))
