"""TensorBoard event files, read by TensorBoard's own reader."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lrsched.analysis.logs import columns, limits
from lrsched.analysis.logs.log import Log
from lrsched.analysis.logs.rows import Metrics, Rows
from lrsched.errors import ScheduleError, require, within


class _File(NamedTuple):
    started: float
    folder: Path
    metrics: Metrics


def begins_with_an_event(data: bytes) -> bool:
    """A record begins with its length in eight bytes, and the first one is short."""
    return any(data[:2]) and data[2:8] == bytes(6)


def read_events(file: Path, data: bytes, column: str | None) -> Log:
    return _joined([_read(file, data, column)], column)


def read_run(folder: Path, paths: list[Path], column: str | None) -> Log:
    """A run has a file for each time it was started."""
    limits.check_bytes(sum(path.stat().st_size for path in paths))
    files = []
    for path in paths:
        with within(path.relative_to(folder)):
            files.append(_read(path, limits.read_bytes(path), column))
    files.sort(key=lambda file: file.started)
    with_rates = [file for file in files if any(file.metrics.values())]
    for (_, place, earlier), (_, next_place, later) in itertools.pairwise(with_rates):
        # A Trainer opens another folder in runs/ each time that it starts.
        is_trainers = place.parent == next_place.parent and place.absolute().parent.name == "runs"
        if place != next_place and not (is_trainers and _resumes(earlier, later)):
            runs = columns.listed(sorted({str(file.folder) for file in with_rates}))
            raise ScheduleError(f"holds several runs: {runs}; give the folder of one")
    return _joined(files, column)


def _resumes(earlier: Metrics, later: Metrics) -> bool:
    """Whether the later steps begin among the earlier ones or just after them, and not afresh."""
    before, after = (next(filter(None, file.values())).steps for file in (earlier, later))
    pairs = itertools.chain(itertools.pairwise(before), itertools.pairwise(after))
    interval = max((second - first for first, second in pairs), default=before[0])
    return interval < after[0] <= before[-1] + interval


def _joined(files: list[_File], column: str | None) -> Log:
    tag = columns.choose_rate(dict.fromkeys(tag for file in files for tag in file.metrics), column)
    joined = Rows(tag, "step")
    for rows in filter(None, (file.metrics.get(tag) for file in files)):
        joined.steps += rows.steps
        joined.rates += rows.rates
    limits.check_rows(len(joined.steps))
    return joined.log()


def _read(file: Path, data: bytes, column: str | None) -> _File:
    started, metrics = 0.0, Metrics(column, "step")
    for count, (event, values) in enumerate(_events(file, data), start=1):
        limits.check_rows(count)
        started = started or event.wall_time
        for tag, value in values:
            if rows := metrics[tag]:
                rows.steps.append(event.step)
                rows.rates.append(value)
    return _File(started, file.parent, metrics)


def _events(file: Path, data: bytes) -> Iterator[tuple[Any, list[tuple[str, float]]]]:
    """Each event with its scalars. TensorBoard's loader would take damage for the file's end."""
    stub = require("tensorboard.compat.tensorflow_stub", "tensorboard")
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    def scalars(summary: Any) -> Iterator[tuple[str, float]]:
        for one in summary.value:
            if one.HasField("simple_value"):
                yield one.tag, one.simple_value
            elif one.tensor.dtype in (1, 2) and all(
                x.size == 1 for x in one.tensor.tensor_shape.dim
            ):
                yield one.tag, make_ndarray(one.tensor).item()  # It is a float or a double.

    # The reader's own checksum is a loop in Python, which takes minutes over a run's images.
    records: Any = stub.pywrap_tensorflow
    own_checksum, records.crc32c = records.crc32c, require("google_crc32c", "tensorboard").value
    try:
        reader = records.PyRecordReader_New(str(file.absolute()))
        reader.file_handle = io.BytesIO(data)  # It has been read, and may be a pipe.
        while True:
            reader.GetNext()
            if not reader.record():
                raise ValueError("an empty record is no event")
            event = Event.FromString(reader.record())
            yield event, list(scalars(event.summary))
    except stub.errors.OutOfRangeError:
        return
    except Exception as error:  # Its reader, protobuf and NumPy each have their own.
        if "has truncated record" not in str(error):  # A live run's last one may be incomplete.
            raise ScheduleError(
                "is damaged or cannot be read; copy it again, or export the rates as CSV"
            ) from None
    finally:
        records.crc32c = own_checksum
