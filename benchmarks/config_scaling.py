"""Importing a config costs in proportion to its keys, and a script to its lines.

Input past a limit should be refused within 2 s, and a very long run imported within 1 s.
"""

import gc
import json
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import lrsched
from benchmarks.growth import megabytes
from benchmarks.timing import duration, interleaved
from tests.dialects.support import quietly
from tests.dialects.test_bad_input import LONG_TEXTS, TOO_MUCH
from tests.dialects.test_trainer_rules import LONG_RUNS

RUN = {"learning_rate": 1e-3, "lr_scheduler_type": "cosine", "max_steps": 1000}


def settings(keys):
    return RUN | {f"some_option_{i}": f"value{i}" for i in range(keys)}


def lines(count, form):
    return "".join(form.format(key, json.dumps(value)) for key, value in settings(count).items())


def script(count):
    forms = ("A{0}=$((A + {0}))", "if [ -f x ]; then B{0}=$A; fi", "mkdir out/{0}", "# Note")
    body = "\n".join(forms[i % len(forms)].format(i) for i in range(count))
    return f"A=1\n{body}\npython pretrain_gpt.py --lr 1e-3 --train-iters 1000\n"


# Each source, with the smaller of its two sizes. The larger is near the limit for its kind.
SOURCES = {
    "YAML": (".yaml", 9_000, partial(lines, form="{}: {}\n")),
    "JSON": (".json", 9_000, lambda count: json.dumps(settings(count))),
    "TOML": (".toml", 3_000, partial(lines, form="{} = {}\n")),
    "Script": (".sh", 400, script),
}


def imports(path, times):
    for _ in range(times):
        lrsched.from_config(path)


def cpu_seconds(source):
    began = time.process_time()
    with suppress(lrsched.ScheduleError):  # The tests check which of these are refused.
        quietly(source)
    return time.process_time() - began


def print_worst_cases(folder):
    for name, text in TOO_MUCH.items():
        Path(folder, name).write_text(text())
    kinds = {
        "Past a limit": {name: Path(folder, name) for name in TOO_MUCH},
        "Long text": {f"{a!r} + {b!r} * 300,000": a + b * 300_000 for a, b in LONG_TEXTS},
        "A very long run": LONG_RUNS,
    }
    print("\n| `from_config` | Inputs | The slowest | Its CPU time |\n" + "|---" * 4 + "|")
    for kind, sources in kinds.items():
        seconds, name = max((cpu_seconds(source), name) for name, source in sources.items())
        print(f"| {kind} | {len(sources)} | `{name}` | {duration(seconds)} |", flush=True)


def main():
    gc.freeze()  # Or full collections would walk all of torch's objects, at odd moments.
    print("| `from_config` | Keys or lines | Time, peak memory | Ten times as many | Growth |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name, (suffix, count, text) in SOURCES.items():
            paths = [Path(folder, f"{size}{suffix}") for size in (count, 10 * count)]
            for path in paths:
                path.write_text(text(int(path.stem)))
            # The small one runs ten times, so that a slow moment is as likely to hit either.
            rivals = {10: partial(imports, paths[0], 10), 1: partial(imports, paths[1], 1)}
            seconds = [spent / times for times, spent in interleaved(rivals, 3).items()]
            memory = [megabytes(partial(imports, path, 1)) for path in paths]
            small, large = (f"{duration(seconds[i])}, {memory[i]:.1f} MB" for i in (0, 1))
            growth = f"{seconds[1] / seconds[0]:.1f}x, {memory[1] / memory[0]:.1f}x"
            print(f"| {name} | {count:,} | {small} | {large} | {growth} |", flush=True)
        print_worst_cases(folder)
