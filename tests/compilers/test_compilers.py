"""What XLA's real compilers for an H100 and a TPU v5e make of our schedules. Nothing is run."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.compilers

_NO_KERNEL = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


def compile_for(target):
    folder = ROOT / ".venv" / target
    assert folder.is_dir(), "`make test-compilers` installs the compilers"
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    if target == "h100":
        environment["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={folder / 'nvidia/cu13'}"
    offline = ["unshare", "--net", "--map-root-user"]
    command = [*offline, sys.executable, "-m", "tests.compilers.job", target]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    groups, adamw = json.loads(done.stdout)
    return SimpleNamespace(groups=groups, adamw=adamw)


@pytest.fixture(scope="module")
def h100():
    return compile_for("h100")


@pytest.fixture(scope="module")
def v5e():
    return compile_for("v5e")


def instructions(program):
    """The operation of each instruction in the entry computation."""
    entry = program.partition("\nENTRY ")[2].partition("\n}")[0].splitlines()[1:]
    assert entry
    return [re.search(r" = .*? ([a-z][\w-]*)\(", line)[1] for line in entry]


def kernels(program):
    return [operation for operation in instructions(program) if operation not in _NO_KERNEL]


def counted(target, count):
    return {
        group: {name: len(count(program)) for name, program in programs.items()}
        for group, programs in target.groups.items()
    }


def test_each_schedule_is_one_gpu_kernel(h100):
    for group, counts in counted(h100, kernels).items():
        assert counts == dict.fromkeys(counts, 1), group


def test_a_gpu_step_has_no_more_kernels_than_with_optaxs_schedule(h100):
    assert len(kernels(h100.adamw["ours"])) <= len(kernels(h100.adamw["Optax"]))


def test_a_gpu_does_not_compute_the_rate_again_for_each_weight(h100):
    in_float64 = [part for part in h100.adamw["ours"].split("\n\n%")[1:] if "sine(" in part]
    assert len(in_float64) == 1
    assert "[1024," not in in_float64[0].partition("\n}")[0]


def test_each_schedule_is_a_short_tpu_program(v5e):
    for group, counts in counted(v5e, instructions).items():
        assert max(counts.values()) <= 300, (group, counts)


def test_a_tpu_reads_one_entry_of_the_table(v5e):
    """Moving all 4 MB to faster memory at every update would cost far more than the formula."""
    program = v5e.groups["Each recipe, 1,000,000 updates"]["warmup_cosine"]
    assert re.findall(r" = \(?f32\[1000001\].*? ([a-z][\w-]*)\(", program) == ["constant"]


def test_the_benchmarks_page_has_these_figures(h100, v5e):
    def span(counts):
        return " to ".join(map(str, sorted({min(counts.values()), max(counts.values())})))

    gpu, tpu = counted(h100, kernels), counted(v5e, instructions)
    rows = [f"| {group} | {span(gpu[group])} | {span(tpu[group])} |" for group in gpu]
    steps = {"ours": "with our cosine", "Optax": "with Optax's cosine", "twin": "as a twin"}
    for name, how in steps.items():
        sizes = len(kernels(h100.adamw[name])), len(instructions(v5e.adamw[name]))
        rows.append(f"| AdamW on four matrices, {how} | {sizes[0]} | {sizes[1]} |")
    table = "\n".join(rows)
    assert table in (ROOT / "docs/benchmarks.md").read_text(), f"it should read:\n{table}"
