"""The harness passes what is right, and catches planted faults at the right update."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lrsched
from lrsched import ScheduleError
from lrsched.backends.torch import TorchScheduler
from lrsched.parity import assert_parity, check, harness
from lrsched.parity.catalogue import catalogue
from tests.parity.support import S, first_differences

CHECKS = {"curves", "step semantics", "resume", "steering", "weights"}


@pytest.mark.parametrize("name", catalogue())
def test_catalogue(name):
    """On a GPU, `lrsched parity` itself is this test."""
    report = check({name: catalogue()[name]})
    assert (report.failures, report.errors, report.ties) == ([], [], [])
    assert {result.check for result in report.results} == CHECKS


def test_off_by_one(device):
    found = first_differences(
        check(S, device=device, to_optax=lambda s: lambda k: lrsched.to_optax(s)(k + 1))
    )
    assert found["curves", "optax"] == found["curves", "optax, vectorised"] == 6
    assert found["step semantics", "optax, accumulation"] == 6
    assert found["resume", "torch to optax"] == 50
    assert ("curves", "torch") not in found


def test_double_speed(device):
    class Hasty(TorchScheduler):
        def step(self):
            self.seek(self.position + 2)

    found = first_differences(check(S, device=device, to_torch=Hasty))
    assert found["curves", "torch"] == found["step semantics", "torch, compiled"] == 4
    assert ("curves", "optax") not in found


def test_counting_calls_instead_of_updates(device):
    report = check(S, device=device, to_torch=functools.partial(lrsched.to_torch, clock="calls"))
    assert {run.run: "count of updates" in run.error for run in report.errors} == {
        "torch to optax": True,
        "torch to optax, adamw, tensor rate": True,
    }
    assert {(run.check, run.run): run.difference.update for run in report.failures} == {
        ("step semantics", "torch, accumulation"): 1,
        ("step semantics", "torch, skipped updates"): 4,
        ("step semantics", "torch adamw, foreach, fp16 GradScaler"): 4,
        ("step semantics", "torch adamw, fused, fp16 GradScaler"): 4,
    }


def test_position_doubled_on_resume(device):
    class Doubling(TorchScheduler):
        def load_state_dict(self, state):
            super().load_state_dict(state)
            self.seek(2 * self.position)

    found = first_differences(check(S, device=device, to_torch=Doubling))
    assert found == {
        ("resume", f"{source} to torch{kind}"): 50
        for source in ("torch", "optax")
        for kind in ("", ", adamw, tensor rate")
    }


def test_float32_arithmetic(device):
    """Products of two float32 numbers round the same everywhere, so the update is known."""
    s, slope = lrsched.ramp(0, 0.3, 100_000), np.float32(0.3 / 100_000)
    wrong = next(
        k for k in range(100_000) if np.float32(k) * slope != np.float32(0.3 * k / 100_000)
    )
    report = check(s, device=device, to_optax=lambda s: lambda k: jnp.minimum(k, 100_000) * slope)
    assert first_differences(report)["curves", "optax, vectorised"] == wrong > 1


def test_one_ulp_at_one_update_of_a_long_run(device):
    def bumped(s):
        rate = lrsched.to_optax(s)
        return lambda k: jnp.where(k == 777_777, jnp.nextafter(rate(k), 1), rate(k))

    report = check(lrsched.warmup_cosine(0.1, 10**6), device=device, to_optax=bumped)
    assert first_differences(report) == {("curves", "optax, vectorised"): 777_777}


@pytest.fixture
def broken(monkeypatch):
    right = lrsched.to_optax
    monkeypatch.setattr(
        harness.lrsched, "to_optax", lambda s: lambda k: jnp.where(k == 9, jnp.nan, right(s)(k))
    )


def test_assert_parity(broken):
    with pytest.raises(AssertionError, match="mine: curves, optax: update 9 applied nan"):
        assert_parity({"mine": S})


@pytest.fixture
def file(tmp_path):
    lrsched.save(S, tmp_path / "[red]s.yaml")
    return tmp_path / "[red]s.yaml"


def test_the_command(cli, file, tmp_path):
    done = cli("parity", file, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.code, report["ok"], report["versions"]["torch"]) == (0, True, torch.__version__)
    assert "[red]s.yaml" in done.out
    assert "no differing update in 37 runs" in done.out


def test_the_command_on_a_difference(cli, file, broken):
    done = cli("parity", file)
    assert done.code == 1
    assert "differs at 9" in done.out
    report = json.loads(cli("parity", file, "--json", "-").out, parse_constant=pytest.fail)
    assert report["results"][1]["difference"]["update"] == 9


def test_a_run_that_raises_fails_and_the_others_go_on(cli, file, monkeypatch):
    def missing(*args, **kwargs):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(torch, "_fused_adamw_", missing)
    done = cli("parity", file)
    assert done.code == 1
    assert "torch adamw, fused: stopped by RuntimeError: no such kernel" in done.out
    assert "0 of 37 runs differ, and 6 could not be finished" in done.out
    with pytest.raises(AssertionError, match="no such kernel"):
        assert_parity(S)


def test_the_command_on_bad_input(cli, file):
    for arguments in (["--device", "tpu"], ["--json", file], ["--json", file / "x"], [file / "x"]):
        done = cli("parity", file, *arguments)
        assert (done.code, done.out, done.err[:7]) == (2, "", "error: ")
    assert cli("parity", "--json", file).code == 2
    assert lrsched.load(file) == S
    with pytest.raises(ScheduleError, match="schedules is empty"):
        check({})


def test_a_missing_gpu_is_never_the_cpu(python, file):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    done = python("-m", "lrsched", "parity", file, "--device", "gpu", code=2, env=hidden)
    assert "no GPU was found by torch or jax" in done.stderr
    assert "Traceback" not in done.stderr


def test_gpu_tests_fail_when_a_gpu_is_asked_for(python):
    hidden = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    one = f"{__file__}::test_off_by_one[gpu]"
    done = python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", one, "--device", "gpu", code=1, env=hidden
    )
    assert "no GPU was found" in done.stdout
