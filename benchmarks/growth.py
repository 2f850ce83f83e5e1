"""Cost follows the number of parts, and never the number of updates."""

import gc
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import torch

import lrsched
from benchmarks.timing import duration, interleaved
from lrsched.analysis import diff

SIZES = [(1_000, 10**6), (1_000, 10**9), (10_000, 10**6), (10_000, 10**9)]


def build(parts, updates, height=1):
    ends = [height / (i + 1) for i in range(parts + 1)]
    s = lrsched.sequence(
        *(lrsched.ramp(*ends[i : i + 2], updates // parts, "cosine") for i in range(parts))
    )
    s(0)  # The first value brings the normal form, which belongs to the cost of building.
    return s


def works(parts, updates, folder):
    s, other, path = (
        build(parts, updates),
        build(parts, updates, 0.5),
        folder / f"{parts}-{updates}.json",
    )
    scheduler = lrsched.to_torch(
        s, torch.optim.SGD([torch.zeros(1)], s.peak), position=updates // 2
    )
    state = scheduler.state_dict()
    return {
        "build": lambda: build(parts, updates),
        "`save`": lambda: lrsched.save(s, path),
        "`load`": lambda: lrsched.load(path),
        "`load_state_dict`": lambda: scheduler.load_state_dict(state),
        "`diff`": lambda: diff(s, other),
    }


def megabytes(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def main():
    gc.freeze()  # Or full collections would walk all of torch's and JAX's objects, at odd moments.
    print(
        "| Time, peak memory |", *(f"{p:,} parts, 10^{len(str(u)) - 1} updates |" for p, u in SIZES)
    )
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        columns = {size: works(*size, Path(folder)) for size in SIZES}
        for work in columns[SIZES[0]]:
            rivals = {size: column[work] for size, column in columns.items()}
            seconds = interleaved(rivals, 3)
            cells = (
                f"{duration(seconds[size])}, {megabytes(rivals[size]):.1f} MB |" for size in SIZES
            )
            print(f"| {work} |", *cells, flush=True)
    show = [
        sys.executable,
        "-m",
        "lrsched",
        "show",
        Path(__file__).parent.parent / "examples/schedule.yaml",
    ]
    seconds = interleaved({"show": lambda: subprocess.check_output(show)}, 5)
    print(f"\n`lrsched show` answers in {duration(seconds['show'])}, Python's start included.")
