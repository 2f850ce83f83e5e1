"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import os
import stat
from pathlib import Path
from typing import TypeAlias

from lrsched.errors import ScheduleError, shown

PathLike: TypeAlias = str | os.PathLike[str]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ScheduleError(f"path={shown(path)} is not a file name; give text or a Path")
    return Path(path)


def encoding_of(head: bytes) -> str:
    """The encoding that a file's first bytes show. UTF-8 unless they say otherwise."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if len(head) >= 2 and head[:2].count(0) == 1:  # UTF-16 without a mark
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def read_text(path: Path, limit: int) -> str:
    """A file's text with plain line ends. Errors leave naming the file to the caller."""
    try:
        with path.open("rb") as file:
            # A pipe reports size 0, so the read is bounded as well.
            size = os.fstat(file.fileno()).st_size
            data = None if size > limit else file.read(-1 if size else limit + 1)
    except (OSError, ValueError) as error:
        raise ScheduleError(f"cannot be read ({_reason(error)}); check the path") from None
    if data is None or len(data) > limit:
        raise ScheduleError(f"is over the size limit of {limit // 2**20} MiB for its kind of file")
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        if encoding != "utf-8-sig":
            raise ScheduleError(f"is not valid {encoding} text; save it as UTF-8") from None
        text = data.decode("cp1252", errors="replace")  # Keys and numbers are ASCII either way.
    if "\0" in text:
        raise ScheduleError("is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that a crash leaves the old one or the new one."""
    try:
        target = Path(os.path.realpath(path))
        if path.exists() and not path.is_file() and not path.is_dir():
            path.write_bytes(data)  # A pipe or device, such as /dev/stdout, cannot be replaced.
            return
        temporary = target.with_name(f".lrsched-{os.urandom(6).hex()}.tmp")
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            os.replace(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise ScheduleError(
            f"{path}: cannot be written ({_reason(error)}); check its folder and the disk"
        ) from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
