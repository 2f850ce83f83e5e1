"""The example scripts learn, agree on the rates, and survive SIGKILL bit for bit."""

import re
import runpy
import signal
import sys

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.conftest import ROOT

KILLED_AT_270 = """
import os, runpy, signal, sys
def print_or_die(line):
    if line.startswith("update 270:"):
        os.kill(os.getpid(), signal.SIGKILL)
del sys.argv[0]
runpy.run_path(sys.argv[0], {"print": print_or_die})
"""


def torch_weights(folder):
    return [w.numpy().tobytes() for w in torch.load(folder / "checkpoint.pt")["model"].values()]


def jax_weights(folder):
    with np.load(folder / "checkpoint.npz") as saved:
        return [array.tobytes() for array in saved.values()]


@pytest.mark.parametrize(
    ("name", "weights"), [("torch", torch_weights), ("muon", torch_weights), ("jax", jax_weights)]
)
def test_a_killed_run_ends_with_the_same_weights(python, tmp_path, name, weights):
    script, whole, killed = (
        ROOT / f"examples/train_{name}.py",
        tmp_path / "whole",
        tmp_path / "killed",
    )
    lines = python(script, whole).stdout.splitlines()
    rates, losses = np.float64([re.findall(r"rate (.*), loss (.*)", line)[0] for line in lines]).T
    k = np.arange(0, 300, 10)
    expected = 0.02 * np.minimum(k / 15, 1 - np.sqrt(np.maximum(k - 240, 0) / 60))
    np.testing.assert_allclose(rates, expected, rtol=1e-5)
    assert losses[-1] < losses[0] / 50

    python("-c", KILLED_AT_270, script, killed, code=-signal.SIGKILL)
    assert weights(killed) != weights(whole)
    assert python(script, killed).stdout.splitlines() == lines[25:]
    assert weights(killed) == weights(whole)


def test_a_member_of_the_sweep_trains_as_it_would_alone(capsys):
    script = runpy.run_path(str(ROOT / "examples/sweep_jax.py"))
    losses = np.asarray(script["losses"])
    assert losses.min() < 1e-3 < losses.max()
    for i in (0, 20):
        assert script["final_loss"](i) == pytest.approx(losses[i], rel=1e-3)
    assert capsys.readouterr().out.startswith(f"loss {losses.min():.2g}: peak")


def test_what_muon_and_adamw_apply(tmp_path, monkeypatch):
    seen = {"Muon": [], "AdamW": []}

    def record(optimizer, *_):
        [group] = optimizer.param_groups
        settings = [group["lr"], group["weight_decay"], group.get("momentum", -1)]
        seen[type(optimizer).__name__].append(settings)

    monkeypatch.setattr(sys, "argv", ["", str(tmp_path)])
    with register_optimizer_step_pre_hook(record):
        runpy.run_path(str(ROOT / "examples/train_muon.py"))
    k = np.arange(300)
    share = np.minimum(k / 15, 1 - np.sqrt(np.maximum(k - 240, 0) / 60))
    muon = [0.02 * share, 0.1 * (1 - k / 300), np.minimum(0.85 + k / 1000, 0.95)]
    np.testing.assert_allclose(np.transpose(seen["Muon"]), muon, rtol=1e-12)
    np.testing.assert_allclose(np.transpose(seen["AdamW"]), [5e-3 * share, 0 * k, 0 * k - 1])
