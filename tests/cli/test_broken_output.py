"""Status 1 means a difference or a finding, so output that fails must never give it."""

import os
import subprocess
import sys

import pytest

FULL = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")


def run(tmp_path, command, unbuffered="", stdout=None):
    (tmp_path / "a.json").write_text('{"lrsched": 1, "type": "constant", "value": 1, "steps": 9}')
    return subprocess.run(
        ["sh", "-c", f'"$0" -m lrsched {command}', sys.executable],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        cwd=tmp_path,
        env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
        timeout=600,
    )


@pytest.mark.parametrize(
    ("command", "unbuffered"),
    [
        pytest.param("diff a.json a.json >/dev/full", "", marks=FULL),
        pytest.param("show a.json >/dev/full", "1", marks=FULL),
        ("show a.json >&-", ""),
    ],
)
def test_full_or_closed_output_is_an_error(tmp_path, command, unbuffered):
    done = run(tmp_path, command, unbuffered)
    assert done.returncode == 2
    assert done.stderr.startswith("error: the output cannot be written")
    assert done.stderr.count("\n") == 1


@FULL
def test_with_nowhere_to_complain(tmp_path):
    assert run(tmp_path, "show a.json >/dev/full 2>&1").returncode == 2


def test_a_reader_that_left_is_not_a_difference(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    done = run(tmp_path, "diff a.json a.json", "1", writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (2, "")
