"""TensorBoard event files, read without TensorBoard: only a few protobuf fields matter."""

import itertools
import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lrsched.analysis.logs import columns, limits, tfrecords
from lrsched.analysis.logs.log import Log
from lrsched.errors import ScheduleError, within

# A protobuf key is a field's number times 8, plus how its value is stored.
_VARINT, _EIGHT_BYTES, _SIZED, _FOUR_BYTES = 0, 1, 2, 5
_EVENT_TIME, _EVENT_STEP, _EVENT_SUMMARY = 1 * 8 + _EIGHT_BYTES, 2 * 8 + _VARINT, 5 * 8 + _SIZED
_SUMMARY_VALUE = 1 * 8 + _SIZED
_VALUE_TAG, _VALUE_SIMPLE, _VALUE_TENSOR = 1 * 8 + _SIZED, 2 * 8 + _FOUR_BYTES, 8 * 8 + _SIZED
_TENSOR_DTYPE = 1 * 8 + _VARINT
# The raw content, then the lists of floats and of doubles, packed or not.
_TENSOR_DATA = (4 * 8 + _SIZED, 5 * 8 + _SIZED, 5 * 8 + _FOUR_BYTES, 6 * 8 + _SIZED, 6 * 8 + 1)
_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")
_BY_DTYPE = {1: _FLOAT, 2: _DOUBLE}


@dataclass
class _Scalars:
    """One file's tags, with the steps and values of those that may be the rate."""

    started: float = 0.0
    tags: list[str] = field(default_factory=list)
    series: dict[str, tuple["array[float]", "array[float]"]] = field(default_factory=dict)


def read_events(data: bytes, column: str | None) -> Log:
    return _joined([_scalars(data, column)], column)


def read_run(folder: Path, files: list[Path], column: str | None) -> Log:
    """A run has a file for each time it was started."""
    limits.check_bytes(sum(file.stat().st_size for file in files))
    found = {}
    for file in files:
        with within(file.relative_to(folder)):
            found[file] = _scalars(limits.read_bytes(file), column)
    found = dict(sorted(found.items(), key=lambda item: item[1].started))
    with_rates = [(file.parent, scalars) for file, scalars in found.items() if scalars.series]
    for (place, earlier), (next_place, later) in itertools.pairwise(with_rates):
        # A Trainer opens another folder in runs/ each time that it starts.
        is_trainers = place.parent == next_place.parent and place.absolute().parent.name == "runs"
        if place != next_place and not (is_trainers and _resumes(earlier, later)):
            runs = columns.listed(sorted({str(place) for place, _ in with_rates}))
            raise ScheduleError(f"holds several runs: {runs}; give the folder of one")
    return _joined(list(found.values()), column)


def _resumes(earlier: _Scalars, later: _Scalars) -> bool:
    """Whether the later steps begin among the earlier ones or just after them, and not afresh."""
    before, after = (next(iter(file.series.values()))[0] for file in (earlier, later))
    pairs = itertools.chain(itertools.pairwise(before), itertools.pairwise(after))
    interval = max((second - first for first, second in pairs), default=before[0])
    return interval < after[0] <= before[-1] + interval


def _joined(files: list[_Scalars], column: str | None) -> Log:
    tag = columns.choose_rate(dict.fromkeys(tag for file in files for tag in file.tags), column)
    steps, rates = array("d"), array("d")
    for file in files:
        if tag in file.series:
            steps += file.series[tag][0]
            rates += file.series[tag][1]
    limits.check_rows(len(steps))
    return Log(steps, rates, column=tag)


def _scalars(data: bytes, column: str | None) -> _Scalars:
    tfrecords.check_count(data)
    found = _Scalars()
    names: dict[bytes, str] = {}
    begins, ends = array("q"), array("q")
    for begin, end in tfrecords.spans(data):
        begins.append(begin)
        ends.append(end)
        try:
            event = dict(_fields(data[begin:end]))
            if not event:
                raise ValueError
            found.started = found.started or _DOUBLE.unpack(event.get(_EVENT_TIME, bytes(8)))[0]
            values = list(_tagged_values(event.get(_EVENT_SUMMARY, b"")))
        except (IndexError, ValueError):
            raise tfrecords.damaged(begin) from None
        for tag, value in values:
            if tag not in names:
                names[tag] = name = tag.decode(errors="replace")
                limits.check_columns(len(names))
                if columns.is_rate(name, column):
                    found.series.setdefault(name, (array("d"), array("d")))
            if series := found.series.get(names[tag]):
                series[0].append(event.get(_EVENT_STEP, 0))
                series[1].append(value)
    tfrecords.verify(data, begins, ends)
    found.tags = list(names.values())
    return found


def _tagged_values(summary: bytes) -> Iterator[tuple[bytes, float]]:
    for key, member in _fields(summary):
        value = dict(_fields(member)) if key == _SUMMARY_VALUE else {}
        if _VALUE_SIMPLE in value:
            yield value.get(_VALUE_TAG, b""), _FLOAT.unpack(value[_VALUE_SIMPLE])[0]
        elif _VALUE_TENSOR in value:
            tensor = dict(_fields(value[_VALUE_TENSOR]))
            layout = _BY_DTYPE.get(tensor.get(_TENSOR_DTYPE, 0))
            content = b"".join(tensor.get(key, b"") for key in _TENSOR_DATA)
            if layout and len(content) == layout.size:
                yield value.get(_VALUE_TAG, b""), layout.unpack(content)[0]


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's key, with its integer or its bytes."""
    at, end = 0, len(message)
    while at < end:
        key, at = _varint(message, at)
        storage = key & 7
        if storage == _VARINT:
            number, at = _varint(message, at)
            yield key, number
            continue
        if storage == _SIZED:
            size, at = _varint(message, at)
        elif storage in (_EIGHT_BYTES, _FOUR_BYTES):
            size = 8 if storage == _EIGHT_BYTES else 4
        else:
            raise ValueError
        if at + size > end:
            raise ValueError
        yield key, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    if message[at] < 0x80:
        return message[at], at + 1
    number = 0
    for i in range(10):
        number |= (message[at + i] & 0x7F) << 7 * i
        if message[at + i] < 0x80:
            return number, at + i + 1
    raise ValueError
