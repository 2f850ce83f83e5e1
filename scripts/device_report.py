"""Everything that is to be measured on a GPU, in one command and one report.

It runs from a plain checkout: python -m scripts.device_report. Each stage is a process of its own,
so that a crash or a hang costs only that stage. The report is rewritten after each.
"""

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from lrsched import ScheduleError
from lrsched.files.disk import write_atomically
from scripts.check_wheel import ROOT

_MOST_WORKERS = 6  # Each holds a CUDA context for both frameworks.
_MACHINE = """
import sys
from lrsched.parity.devices import find_devices
found = find_devices(sys.argv[1])
print(*(f"{name} on {card}" for name, card in found.names.items()), sep="\\n")
print(*(f"{name} {version}" for name, version in found.versions.items()), sep=", ")
"""


class Stage(NamedTuple):
    title: str
    command: list[str]
    deadline: float  # It is stopped so many seconds after the whole command began.


def stages(device: str) -> list[list[Stage]]:
    """The stages in rounds. Those of one round run at once, so the timings come alone."""
    python = sys.executable
    tests = [python, "-m", "pytest", "-q", "-m", device, "--device", device, "--tb=short"]
    tests += ["-p", "no:cacheprovider", "--disable-warnings"]
    tests += ["tests/backends", "tests/parity", "tests/port"]
    if importlib.util.find_spec("xdist"):
        tests += ["-n", str(min(os.cpu_count() or 1, _MOST_WORKERS)), "--dist", "worksteal"]
    checks = [
        Stage("Machine", [python, "-c", _MACHINE, device], 400),
        Stage("Parity", [python, "-m", "lrsched", "parity", "--device", device], 400),
        Stage("Tests", tests, 400),
    ]
    if device == "gpu":
        facts = "--query-gpu=name,driver_version,memory.total"
        checks.insert(0, Stage("Card", ["nvidia-smi", facts, "--format=csv"], 400))
    return [checks, [Stage("Timings", [python, "-m", "benchmarks.device", device], 470)]]


def run(rounds: list[list[Stage]], report: Path, heading: str) -> bool:
    """Run every stage whatever becomes of the others, and return whether all passed."""
    began = time.monotonic()
    found = {stage.title: ("not finished", "") for each in rounds for stage in each}

    def write() -> None:
        lines = [f"# {heading}", f"It has taken {time.monotonic() - began:.0f} s."]
        for title, (outcome, output) in found.items():
            lines += [f"## {title}: {outcome}", f"````\n{output.rstrip()}\n````"]
        write_atomically(report, ("\n\n".join(lines) + "\n").encode())

    write()
    for each in rounds:
        with contextlib.ExitStack() as stack:
            for title, finish in [(s.title, _start(s, began, stack)) for s in each]:
                found[title] = finish()
                print(f"{title}: {found[title][0]}", flush=True)
                write()
    return all(outcome == "passed" for outcome, _ in found.values())


def _start(
    stage: Stage, began: float, stack: contextlib.ExitStack
) -> Callable[[], tuple[str, str]]:
    """Start a stage, and return a function that waits for its outcome and output."""
    log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    try:
        process = subprocess.Popen(
            stage.command, stdout=log, stderr=log, cwd=ROOT, env=environment, start_new_session=True
        )
    except OSError as error:
        failure = ("failed to start", str(error))
        return lambda: failure

    def stop() -> None:
        # Its workers too, or they would disturb the timings.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    stack.callback(stop)

    def finish() -> tuple[str, str]:
        try:
            status = process.wait(max(began + stage.deadline - time.monotonic(), 0))
            outcome = f"failed with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            stop()
            outcome = "stopped at its time limit"
        log.seek(0)
        return outcome, log.read().decode(errors="replace")

    return finish


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="cpu rehearses")
    parser.add_argument("--output", type=Path, default=Path("device-report.md"))
    options = parser.parse_args()
    heading = f"lrsched on the {options.device.upper()}, {time.strftime('%Y-%m-%d')}"
    try:
        passed = run(stages(options.device), options.output, heading)
    except ScheduleError as error:
        parser.error(str(error))
    print(f"The report is in {options.output}.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
