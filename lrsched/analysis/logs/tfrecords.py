"""The framing of an event file: each record's length and data, each followed by a checksum."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lrsched.analysis.logs import limits
from lrsched.errors import ScheduleError

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
# Longer records hold pictures and graphs, and would take seconds each to check.
_LONGEST_CHECKED = 1024


def begins_with_record(data: bytes) -> bool:
    return len(data) >= _HEADER.size and _first_damaged(data, [0], [8]) is None


def spans(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each record's data begins and ends. A live run's last record may be incomplete."""
    at, size, unpack = 0, len(data), _HEADER.unpack_from
    while at + _HEADER.size <= size:
        end = at + _HEADER.size + unpack(data, at)[0]
        if end + _CHECKSUM_BYTES > size:
            verify(data, [at], [at + 8])  # A damaged length must not pass for the end of the file.
            return
        yield at + _HEADER.size, end
        at = end + _CHECKSUM_BYTES


def check_count(data: bytes) -> None:
    """Refuse too many records before any is parsed."""
    framing = _HEADER.size + _CHECKSUM_BYTES
    at, records, last, unpack = 0, 0, len(data) - framing, struct.Struct("<Q").unpack_from
    if len(data) > framing * limits.MAX_ROWS:
        for records in range(limits.MAX_ROWS + 2):  # noqa: B007
            if at > last:
                break
            at += framing + unpack(data, at)[0]
    limits.check_rows(records)


def verify(data: bytes, begins: Sequence[int], ends: Sequence[int]) -> None:
    if (at := _first_damaged(data, begins, ends)) is not None:
        raise damaged(at)


def damaged(at: int) -> ScheduleError:
    return ScheduleError(f"is damaged near byte {at:,}; copy it again, or export the rates as CSV")


def _first_damaged(data: bytes, begins: Sequence[int], ends: Sequence[int]) -> int | None:
    """Where a span begins that does not match the masked CRC-32C after it, or None.

    A loop over every byte is too slow in Python. So NumPy advances all spans' checksums together,
    one byte at a time, and the spans are sorted by length so that the unfinished ones are a slice.
    """
    octets, table = np.frombuffer(data, dtype=np.uint8), _crc_table()
    starts = np.asarray(begins, dtype=np.int64)
    lengths = np.asarray(ends, dtype=np.int64) - starts
    order = np.argsort(lengths, kind="stable")[: np.count_nonzero(lengths <= _LONGEST_CHECKED)]
    starts, lengths = starts[order], lengths[order]
    crc = np.full(len(order), 0xFFFFFFFF, dtype=np.uint32)
    for i in range(lengths.max(initial=0)):
        longer = slice(np.searchsorted(lengths, i, side="right"), None)
        crc[longer] = table[(crc[longer] ^ octets[starts[longer] + i]) & 0xFF] ^ (crc[longer] >> 8)
    masked = (~crc >> 15 | ~crc << 17) + np.uint32(0xA282EAD8)
    for i in range(_CHECKSUM_BYTES):
        if (wrong := (masked >> 8 * i) & 0xFF != octets[starts + lengths + i]).any():
            return int(starts[wrong].min())
    return None


def _crc_table() -> NDArray[np.uint32]:
    table = np.arange(256, dtype=np.uint32)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * np.uint32(0x82F63B78)
    return table
