"""Logs past a limit are refused, under a 2 GB cap on memory."""

import pytest

from lrsched import ScheduleError
from lrsched.analysis.logs import limits, read_log
from tests.analysis.test_logs_events import event, write_events

READ_UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
from lrsched import ScheduleError
from lrsched.analysis import read_log
for path in sys.argv[1:]:
    try:
        read_log(path)
    except ScheduleError as error:
        print(error)
"""


def test_real_limits(tmp_path, python):
    cases = {
        "bytes": (b"", "size limit of 512 MiB"),
        "rows": (b"step,lr\n" + b"1,1\n" * 10_000_001, "limit of 10,000,000 rows"),
        "entries": (b"[" + b"{}," * 10_000_002, "limit of 10,000,000 rows"),
        "line": (b"step,lr\n1,1\n" + b"1" * 2**21, "line over the limit of 1 MiB"),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_bytes(content)
    with (tmp_path / "bytes").open("wb") as file:
        file.truncate(512 * 2**20 + 1)
    paths = [tmp_path / name for name in cases]
    done = python("-c", READ_UNDER_A_CAP, *paths, env={"OPENBLAS_NUM_THREADS": "1"})
    for path, refusal in zip(paths, done.stdout.splitlines(), strict=True):
        assert refusal.startswith(f"{path}: ")
        assert cases[path.name][1] in refusal
        path.unlink()


def test_limits_are_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 60)
    monkeypatch.setattr(limits, "MAX_COLUMNS", 2)
    path = tmp_path / "log"
    path.write_text("step,lr\n1,1\n2,1\n3," + "1".zfill(58) + "\n")
    assert len(read_log(path)) == 3
    assert len(read_log(write_events(path, [event(k) for k in range(3)]))) == 3
    with pytest.raises(ScheduleError, match="limit of 3 rows"):
        read_log(write_events(path, [event(k, "loss") for k in range(4)]))
    for content, limit in [
        ("step,lr\n3," + "1".zfill(59) + "\n", "line over the limit"),
        ("step,lr\n" + "1,1\n" * 4, "limit of 3 rows"),
        ("step 1 lr 1\nstep 2 lr 1" + " " * 60 + "\n", "line over the limit"),
        ("".join(f"step {k} lr 1\n" for k in range(5)), "limit of 3 rows"),
        ('{"a": 1, "b": 1, "c": 1}', "limit of 2 columns"),
    ]:
        path.write_text(content)
        with pytest.raises(ScheduleError, match=limit):
            read_log(path)
