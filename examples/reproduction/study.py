"""One model and one schedule file, trained in torch, in JAX, and half in each.

Run it with: python examples/reproduction/study.py
"""

import sys
import tempfile
from pathlib import Path

import checkpoint
import numpy as np
import problem
import train_jax
import train_torch

import lrsched

TOLERANCE = 1e-12


def hand_over(schedule, before, after):
    """Train the first half in one framework, and the rest in the other from a saved checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "halfway"
        checkpoint.save(before.train(schedule, schedule.total // 2), folder)
        return after.train(schedule, schedule.total, checkpoint.load(folder))


def largest_gap(run, reference):
    return np.max([abs(run.weights[name] - w).max() for name, w in reference.weights.items()])


def main():
    schedule = lrsched.load(Path(__file__).with_name("schedule.yaml"))
    reference = train_torch.train(schedule, schedule.total)
    unseen = problem.batch(schedule.total)
    first, last = (
        problem.loss(weights, *unseen, np.tanh)
        for weights in (problem.initial_weights(), reference.weights)
    )
    print(f"torch, {schedule.total} updates: the loss falls from {first:.3f} to {last:.3f}")

    gaps = {
        "JAX": largest_gap(train_jax.train(schedule, schedule.total), reference),
        "torch, then JAX": largest_gap(hand_over(schedule, train_torch, train_jax), reference),
        "JAX, then torch": largest_gap(hand_over(schedule, train_jax, train_torch), reference),
    }
    # A comparison that cannot fail shows nothing, so one run has a common porting mistake.
    mistake = largest_gap(train_jax.train(lrsched.shift(schedule, 1), schedule.total), reference)
    print("Largest gap to its weights:")
    for name, gap in {**gaps, "JAX, schedule off by one": mistake}.items():
        print(f"  {name:<26}{gap:.1e}  {'agrees' if gap <= TOLERANCE else 'differs'}")
    return 0 if all(gap <= TOLERANCE for gap in gaps.values()) and mistake > TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
