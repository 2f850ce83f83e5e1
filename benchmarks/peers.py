"""Ours beside the libraries that people use today."""

import functools
import importlib.util
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import optax
import torch
from jax.extend.core import subjaxprs
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import get_cosine_schedule_with_warmup

import lrsched
from benchmarks.device import PEAK, TOTAL, WARMUP, adamw_update, optaxs, ours
from benchmarks.timing import HEADER, compare, interleaved
from lrsched.backends.optax import sweep


def sgd(groups=1):
    weights = [torch.zeros(1, requires_grad=True) for _ in range(groups)]
    for weight in weights:
        weight.grad = torch.ones(1)
    return torch.optim.SGD([{"params": [weight]} for weight in weights], PEAK)


def lambda_lr(optimizer):
    scheduler = get_cosine_schedule_with_warmup(optimizer, WARMUP, TOTAL)
    optimizer.step()
    return scheduler


def from_timm(module):
    """One of timm's modules. Its packages would import torchvision, so they are left empty."""
    for package in ("timm", "timm.optim"):
        spec = None if package in sys.modules else importlib.util.find_spec(package)
        if spec:
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(f"timm.{module}")


def timm_step(optimizer):
    scheduler = from_timm("scheduler").CosineLRScheduler(
        optimizer, TOTAL, warmup_t=WARMUP, t_in_epochs=False
    )
    return lambda: scheduler.step_update(5_000)


def scheduler_step(groups):
    rivals = {
        "ours": lrsched.to_torch(ours(), sgd(groups), clock="calls").step,
        "LambdaLR": lambda_lr(sgd(groups)).step,
        "timm": timm_step(sgd(groups)),
    }
    work = f'`scheduler.step()`, {groups} group{"s" * (groups > 1)}, `clock="calls"`'
    compare(work, interleaved(rivals, 41, max(5_000 // groups, 200)))


def reading(groups):
    scheduler = lrsched.to_torch(ours(), sgd(groups), position=5_000)
    theirs = lambda_lr(sgd(groups))
    theirs._get_lr_called_within_step = True  # Or its time would include a warning.
    for method in ("get_lr", "state_dict"):
        rivals = {"ours": getattr(scheduler, method), "LambdaLR": getattr(theirs, method)}
        compare(f"`scheduler.{method}()`, {groups} groups", interleaved(rivals, 41, 200))


class CallCounter(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls += 1
        return operation(*args, **(kwargs or {}))


def tensor_rates(groups):
    """Returns how many torch operations one step of each makes."""

    def build():
        optimizer = sgd(groups)
        for i, group in enumerate(optimizer.param_groups):
            group["lr"] = torch.tensor(PEAK / (1, 2, 4)[i % 3])
        return optimizer

    rivals = {
        "ours": lrsched.to_torch(ours(), build(), clock="calls").step,
        "LambdaLR": lambda_lr(build()).step,
    }
    work = f'`scheduler.step()`, {groups} tensor rates with 3 values, `clock="calls"`'
    compare(work, interleaved(rivals, 21, 20))
    calls = []
    for step in rivals.values():
        with CallCounter() as counter:
            step()
        calls.append(counter.calls)
    return calls


def both_steps(groups):
    def stepping(make):
        optimizer = sgd(groups)
        scheduler = make(optimizer)
        return lambda: (optimizer.step(), scheduler.step())

    rivals = {
        "ours": stepping(lambda o: lrsched.to_torch(ours(), o)),
        "LambdaLR": stepping(lambda_lr),
    }
    work = f"`optimizer.step()` and `scheduler.step()`, {groups} group{'s' * (groups > 1)}"
    compare(f"{work}, default clock", interleaved(rivals, 101, max(500 // groups, 10)))


def host_rate():
    s, theirs = ours(), optaxs()
    rivals = {"ours": lambda: s(5_000), "eager Optax": lambda: float(theirs(5_000))}
    compare("One rate on the host", interleaved(rivals, 21, 300))


def compiling(work, make_ours, make_theirs, rounds):
    """From nothing: the schedule is built anew, and JAX's caches are empty."""

    def compiled(make):
        jax.clear_caches()
        jax.jit(make()).lower(np.int32(0)).compile()

    makers = {"ours": lambda: lrsched.to_optax(make_ours()), "Optax": make_theirs}
    compare(
        work, interleaved({name: lambda m=m: compiled(m) for name, m in makers.items()}, rounds)
    )


def joined(parts):
    return lrsched.sequence(
        *(lrsched.ramp(1 / (i + 1), 1 / (i + 2), 100 + i) for i in range(parts))
    )


def optax_joined(parts):
    lines = [optax.linear_schedule(1 / (i + 1), 1 / (i + 2), 100 + i) for i in range(parts)]
    return optax.join_schedules(lines, np.cumsum(100 + np.arange(parts - 1)).tolist())


def sweeping(members):
    """Warm-ups with a line or a cosine after them. Each has its own peak and lengths."""
    grid = [(1e-4 * (i + 1), 100 + i, 10_000 + 7 * i, i % 2) for i in range(members)]

    def ours():
        recipes = lrsched.warmup_linear, lrsched.warmup_cosine
        member = sweep(recipes[kind](peak, total, warmup) for peak, warmup, total, kind in grid)
        return lambda i, k: member(i)(k)

    def optaxs(peak, warmup, total, kind):
        if kind:
            return optax.warmup_cosine_decay_schedule(0, peak, warmup, total)
        up, down = (
            optax.linear_schedule(0, peak, warmup),
            optax.linear_schedule(peak, 0, total - warmup),
        )
        return optax.join_schedules([up, down], [warmup])

    def switched():
        schedules = [optaxs(*point) for point in grid]
        return lambda i, k: jax.lax.switch(i, schedules, k)

    def compiled(make):
        jax.clear_caches()
        rates = jax.jit(jax.vmap(make(), (0, None)))
        rates.lower(np.arange(members, dtype=np.int32), np.int32(0)).compile()

    rivals = {"ours": lambda: compiled(ours), "`lax.switch`": lambda: compiled(switched)}
    compare(f"Build, trace and compile a sweep of {members} under vmap", interleaved(rivals, 3))


def after_rescales(count):
    """Against the same scheduler after one."""

    def steered(rescales):
        scheduler = lrsched.to_torch(ours(), sgd(), clock="calls")
        for i in range(rescales):
            scheduler.rescale(2 if i % 2 else 0.5 - 1e-6)
        return scheduler

    for method in ("step", "state_dict"):
        rivals = {"ours": getattr(steered(count), method), "after one": getattr(steered(1), method)}
        compare(f"`scheduler.{method}()` after {count:,} rescales", interleaved(rivals, 41, 2_000))


def equations(jaxpr):
    return len(jaxpr.eqns) + sum(map(equations, subjaxprs(jaxpr)))


def all_values():
    s, k = ours(), np.arange(TOTAL)

    def by_hand():
        return PEAK * np.where(
            k < WARMUP, k / WARMUP, (1 + np.cos(np.pi * (k - WARMUP) / (TOTAL - WARMUP))) / 2
        )

    rivals = {"ours": lambda: s.values(k), "one NumPy expression": by_hand}
    compare("`s.values` over 10,000,000 updates", interleaved(rivals, 7))
    tracemalloc.start()
    extra = -s.values(k).nbytes + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return extra


def importing():
    def seconds(module):
        code = (
            f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        )
        return float(subprocess.check_output([sys.executable, "-c", code]))

    times = np.median([[seconds("lrsched"), seconds("optax")] for _ in range(5)], axis=0)
    compare("`import lrsched`", {"ours": times[0], "Optax": times[1]})


def main():
    print(HEADER)
    scheduler_step(1)
    scheduler_step(300)
    calls = tensor_rates(300)
    reading(300)
    both_steps(1)
    both_steps(300)
    host_rate()
    compiling(
        "Build, trace and compile 500 parts", lambda: joined(500), lambda: optax_joined(500), 3
    )
    compiling("Build, trace and compile a warm-up and cosine", ours, optaxs, 21)
    sweeping(256)
    after_rescales(1_000)
    adamw_update("cpu")
    extra = all_values()
    importing()
    print(f"\n`s.values` takes {extra / 1e6:.2f} MB beside its result.")
    print(f"The tensor rates take {calls[0]} torch operations a step, and LambdaLR's {calls[1]:,}.")
    # What "auto" compiles on a CPU. Its own jaxpr is one primitive, which would say nothing.
    double = functools.partial(lrsched.to_optax, precision="double")
    for name, make in (("lrsched", lambda n: double(joined(n))), ("Optax", optax_joined)):
        counts = [equations(jax.make_jaxpr(make(n))(0).jaxpr) for n in (5, 500)]
        print(f"{name} traces {counts[0]:,} equations for 5 parts, and {counts[1]:,} for 500.")
