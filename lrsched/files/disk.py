"""Reading text as people save it, and writing files whole or not at all."""

import errno
import json
import math
import os
import stat
from pathlib import Path
from typing import TypeAlias

from lrsched.errors import ScheduleError, shown

PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ScheduleError(f"path={shown(path)} is not a file name; give text or a Path")
    return Path(path)


def read_bytes(path: Path, limit: int, repair: str = "keep only what is needed") -> bytes:
    """A file's content. Errors leave naming the file to the caller."""
    try:
        with path.open("rb") as file:
            # A pipe reports size 0, so the read is bounded as well.
            size = os.fstat(file.fileno()).st_size
            data = None if size > limit else file.read(size or limit + 1)
    except (OSError, ValueError) as error:
        raise ScheduleError(f"cannot be read ({_reason(error)}); check the path") from None
    if data is None or len(data) > limit:
        raise ScheduleError(f"is over the size limit of {limit // 2**20} MiB; {repair}")
    return data


def read_text(path: Path, limit: int) -> str:
    """A file's text with plain line ends."""
    text = _decoded(read_bytes(path, limit))
    if "\0" in text:
        raise ScheduleError("is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decoded(data: bytes) -> str:
    from charset_normalizer import from_bytes

    # Left to guess from the look of the text, the library misreads short files, so its sample is
    # one character. The first of these encodings in which the whole file is valid then wins;
    # cp437 takes any byte, so that a comment in an unknown encoding does no harm.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252", "cp437"]
    matches = from_bytes(
        data,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=encodings,
        preemptive_behaviour=False,
    )
    return str(matches.best())


def write_atomically(path: Path, data: bytes) -> None:
    """Replace the file in one step, so that a crash leaves the old one or the new one."""
    try:
        target = Path(os.path.realpath(path))
        if path.exists() and not path.is_file() and not path.is_dir():
            path.write_bytes(data)  # A pipe or device, such as /dev/stdout, cannot be replaced.
            return
        # A rename would replace even a read-only file. `access` lets root write to any file, so the
        # mode is checked as well.
        if target.exists() and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
            raise PermissionError(errno.EACCES, "the file is read-only")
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
            f"{path}: cannot be written ({_reason(error)}); check the file, its folder and the disk"
        ) from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
