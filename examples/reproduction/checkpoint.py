"""A checkpoint that belongs to neither framework: NumPy arrays and JSON."""

import json
from typing import NamedTuple

import numpy as np

GROUPS = ("weights", "first_moments", "second_moments")


class Checkpoint(NamedTuple):
    weights: dict
    first_moments: dict
    second_moments: dict
    adam_steps: int
    schedule_state: dict


def save(checkpoint, folder):
    folder.mkdir(parents=True)
    for group in GROUPS:
        np.savez(folder / f"{group}.npz", **getattr(checkpoint, group))
    counters = {"adam_steps": checkpoint.adam_steps, "schedule_state": checkpoint.schedule_state}
    (folder / "counters.json").write_text(json.dumps(counters))


def load(folder):
    groups = {}
    for group in GROUPS:
        with np.load(folder / f"{group}.npz") as arrays:
            groups[group] = dict(arrays)
    return Checkpoint(**groups, **json.loads((folder / "counters.json").read_text()))
