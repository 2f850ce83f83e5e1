"""The cost of audit and recover follows the size of the log: python benchmarks/log_scaling.py"""

import functools
import json
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import lrsched
from lrsched.analysis import audit, recover


def plan(rows):
    return lrsched.warmup_cosine(peak=3e-4, total=rows, warmup="2%", end="10%")


def on_schedule(k, rows):
    return k


def with_skips(k, rows):
    return k - 20 * k // rows


def doubled_then_restarted(k, rows):
    return np.select([k < rows // 4, k < rows // 2], [k, k + rows // 4], k - rows // 2)


def text(header, line, positions=on_schedule):
    def write(path, rows):
        rates = plan(rows).values(positions(np.arange(rows + 1), rows)).tolist()
        path.write_text(header + "".join(map(line.format, range(rows + 1), rates)))

    return write


def write_keys(path, rows):
    """Each row has a key that no other has."""
    rates = enumerate(plan(rows).values(range(rows)).tolist())
    records = ({"step": k, "lr": rate, f"sample/{k}": 1} for k, rate in rates)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_events(path, rows):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("wb") as file:
        writer = RecordWriter(file)
        for k, rate in enumerate(plan(rows).values(range(rows)).tolist()):
            event = Event(step=k, summary={"value": [{"tag": "lr", "simple_value": rate}]})
            writer.write(event.SerializeToString())


def finds_nothing(path, rows):
    assert not audit(path, plan(rows)).findings


def finds_two_faults(path, rows):
    assert [finding.kind for finding in audit(path, plan(rows)).findings] == ["jump", "restart"]


def recovers(path, rows):
    assert recover(path).schedule == plan(rows)


CSV, ROUNDED = ("step,loss,lr\n", "{},2.5,{!r}\n"), ("step,loss,lr\n", "{},2.5,{:.2e}\n")
JSON = "", '{{"step": {}, "loss": 2.5, "lr": {!r}}}\n'
ROWS, KEYS = (100_000, 1_000_000), (5_000, 20_000)
CASES = [
    (finds_nothing, "CSV", text(*CSV), ROWS),
    (finds_two_faults, "CSV, two faults", text(*CSV, doubled_then_restarted), ROWS),
    (finds_two_faults, "CSV, 3 digits, two faults", text(*ROUNDED, doubled_then_restarted), ROWS),
    (finds_nothing, "JSON Lines", text(*JSON), ROWS),
    (finds_nothing, "JSON Lines, a new key in each row", write_keys, KEYS),
    (finds_nothing, "TensorBoard events", write_events, (20_000, 200_000)),
    (recovers, "CSV", text(*CSV), ROWS),
    (recovers, "CSV, 3 digits", text(*ROUNDED), ROWS),
    (recovers, "CSV, skipped updates", text(*CSV, with_skips), ROWS),
    (recovers, "JSON Lines, a new key in each row", write_keys, KEYS),
]


def cost(work):
    """CPU seconds and peak megabytes, from runs of their own, as tracing slows a run down."""
    seconds = []
    for _ in range(2):
        began = time.process_time()
        work()
        seconds.append(time.process_time() - began)
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(seconds), peak / 1e6


def main():
    print("| Work | Rows | CPU seconds | Ratio | Peak MB | Ratio |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log")
        for work, name, write, sizes in CASES:
            costs = []
            for rows in sizes:
                write(path, rows)
                costs.append(cost(functools.partial(work, path, rows)))
            cells = (f"{a:.3g} and {b:.3g} | {b / a:.1f} |" for a, b in zip(*costs, strict=True))
            command = "recover" if work is recovers else "audit"
            print(f"| `{command}`: {name} | {sizes[0]:,} and {sizes[1]:,} |", *cells, flush=True)


if __name__ == "__main__":
    main()
