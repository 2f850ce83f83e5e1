"""The size limits of a log, and the checks that refuse one before it is parsed."""

from pathlib import Path

from lrsched.errors import ScheduleError
from lrsched.files import disk

MAX_BYTES = 512 * 2**20
MAX_ROWS = 10_000_000
MAX_LINE_BYTES = 2**20
# Far more than any run has. The names are kept so that an error can list them.
MAX_COLUMNS = 100_000

_REPAIR = "export only the step and the rate, or fewer rows"


def read_bytes(path: Path) -> bytes:
    data = disk.read_bytes(path, MAX_BYTES, _REPAIR)
    if data.startswith(b"version https://git-lfs.github.com/spec/"):
        raise ScheduleError("is a Git LFS pointer, and not the log; fetch that with `git lfs pull`")
    return data


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ScheduleError(f"is over the size limit of {MAX_BYTES // 2**20} MiB; {_REPAIR}")


def check_rows(rows: int) -> None:
    if rows > MAX_ROWS:
        raise ScheduleError(f"is over the limit of {MAX_ROWS:,} rows; {_REPAIR}")


def check_columns(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ScheduleError(f"is over the limit of {MAX_COLUMNS:,} columns; {_REPAIR}")


def check_lines(data: bytes) -> None:
    """Hold text to the limits on rows and line length, without visiting each line."""
    check_rows(max(data.count(b"\n"), data.count(b"\r")) - 1)  # One line may be a header.
    at = 0
    while at + MAX_LINE_BYTES < len(data):
        at = 1 + max(data.rfind(end, at, at + MAX_LINE_BYTES + 1) for end in (b"\n", b"\r"))
        if not at:
            raise ScheduleError(
                f"has a line over the limit of {MAX_LINE_BYTES // 2**20} MiB; {_REPAIR}"
            )
