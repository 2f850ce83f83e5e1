"""Only `ScheduleError` may come out. `make fuzz` makes the run longer."""

import random

import numpy as np
import pytest
from hypothesis import settings

import lrsched
from lrsched.analysis import Log, audit, read_log, recover
from tests.analysis.test_logs_events import event, write_events
from tests.analysis.test_logs_text import SAME

pytestmark = [
    pytest.mark.fuzz,
    pytest.mark.filterwarnings("ignore::lrsched.ScheduleWarning"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]
ROUNDS = 10 * settings().max_examples
SPLINTERS = [
    *(bytes([byte]) for byte in b'\0\n\r\t ",;.[]{}:-0eE#\\\xff'),
    *(b"nan", b"null", b"1e999", b"1e-320", b"9" * 400, b"step", b"lr", b"\\ud800", b"\xff\xfe"),
    *("\N{SUPERSCRIPT TWO}".encode(), "\N{NO-BREAK SPACE}".encode(), b"\x1c"),
]


def mutated(rng, data):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        new = rng.choice([b"", rng.randbytes(1), rng.choice(SPLINTERS), data[at // 2 : at]])
        data = data[:at] + new + data[at + rng.choice([0, 1, 1, 5]) :]
    return data


def test_mutated_files(tmp_path):
    rng, path, outcomes = random.Random(0), tmp_path / "log", set()
    texts = [text if isinstance(text, bytes) else text.encode() for text in SAME.values()]
    records = [event(1), event(300, dtype="DT_DOUBLE", double_val=[0.1])]
    for _ in range(ROUNDS):
        if rng.random() < 0.2:  # Mutated under a valid checksum, which lets it reach the parser.
            write_events(path, [mutated(rng, record) for record in records])
        else:
            path.write_bytes(mutated(rng, rng.choice(texts)))
        try:
            log = read_log(path)
        except lrsched.ScheduleError as error:
            assert str(error).startswith(str(path))
            outcomes.add("refused")
        else:
            assert np.isfinite(log.rates).all() and (log.tolerances > 0).all()
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def test_wild_numbers_give_a_report():
    rng = random.Random(1)
    schedules = [
        lrsched.constant(0),
        lrsched.warmup_cosine(1, 2**50, 10),
        lrsched.cyclic(1, 7),
        lrsched.exponential(1, 0.5),
        lrsched.multistep(1, [3, 50]),
    ]
    for _ in range(min(ROUNDS // 100, 1000)):
        size, top = rng.choice([1, 2, 7, 40]), rng.choice([3, 100, 2**44])
        steps = sorted(rng.randrange(top) for _ in range(size))
        pool = [0, 1, 0.1, -1, 1e30, 1e-300, rng.random(), rng.random()]
        pool = rng.sample(pool, rng.randint(1, 4))
        by_step = {step: rng.choice(pool) for step in steps}
        log, schedule = Log(steps, [by_step[step] for step in steps]), rng.choice(schedules)
        report = audit(log, schedule, first_step=0)
        follows = (abs(schedule.values(log.steps) - log.rates) <= log.tolerances).all()
        assert bool(report.findings) != follows, (steps, by_step, schedule)
        found = recover(log)
        assert found.recipe or found.notes
