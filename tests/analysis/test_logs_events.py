"""Event files and run folders, written with TensorBoard's own classes."""

import os
import sys

import pytest
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub import pywrap_tensorflow
from tensorboard.summary.writer.record_writer import RecordWriter

from lrsched import ScheduleError
from lrsched.analysis import read_log


def event(step, tag="lr", rate=0.5, time=1.0, **tensor):
    value = {"tensor": tensor} if tensor else {"simple_value": rate}
    message = Event(wall_time=time, step=step, summary={"value": [{"tag": tag, **value}]})
    return message.SerializeToString()


def write_events(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = RecordWriter(path.open("wb"))
    for record in records:
        writer.write(record)
    writer.close()
    return path


def test_tensor_content_as_tensorflow_writes_it(tmp_path):
    scalar = event(2**33, dtype="DT_FLOAT", tensor_content=b"\x00\x00\x80\x3e")
    vector = event(5, dtype="DT_FLOAT", float_val=[1, 2], tensor_shape={"dim": [{"size": 2}]})
    log = read_log(write_events(tmp_path / "renamed", [vector, scalar]))
    assert (log.steps.tolist(), log.rates.tolist()) == ([2**33], [0.25])


def test_files_of_a_run_are_joined_by_their_start_time(tmp_path):
    write_events(tmp_path / "train/a.tfevents", [event(k, time=9.0) for k in range(3, 9)])
    write_events(tmp_path / "train/b.tfevents", [event(k, time=2.0) for k in range(5)])
    write_events(tmp_path / "validation/c.tfevents", [event(1, "loss")])
    assert read_log(tmp_path).steps.tolist() == [*range(5), *range(3, 9)]


def test_several_runs_or_tags_need_a_choice(tmp_path):
    for run in "ab":
        write_events(tmp_path / run / "x.tfevents", [event(1, "lr/0"), event(1, "lr/1", 0.25)])
    with pytest.raises(ScheduleError, match="holds several runs"):
        read_log(tmp_path)
    with pytest.raises(ScheduleError, match="several rate columns: 'lr/0', 'lr/1'"):
        read_log(tmp_path / "a")
    with pytest.raises(ScheduleError, match="step_column='n' does not apply"):
        read_log(tmp_path / "a", step_column="n")
    assert read_log(tmp_path / "a", column="lr/1").rates.tolist() == [0.25]


@pytest.mark.parametrize(
    ("first", "is_resumed"), [(60, True), (80, True), (10, False), (90, False)]
)
def test_folders_of_a_resumed_trainer_are_one_run(tmp_path, first, is_resumed):
    before, after = range(10, 71, 10), range(first, 121, 10)
    write_events(tmp_path / "runs/Nov30/x.tfevents", [event(k, time=2.0) for k in before])
    write_events(tmp_path / "runs/Dec01/x.tfevents", [event(k, time=9.0) for k in after])
    if is_resumed:
        assert read_log(tmp_path).steps.tolist() == [*before, *after]
    else:
        with pytest.raises(ScheduleError, match="holds several runs"):
            read_log(tmp_path)


def test_paths_without_a_log(tmp_path):
    with pytest.raises(ScheduleError, match="holds no TensorBoard event file"):
        read_log(tmp_path)
    with pytest.raises(ScheduleError, match="absent: cannot be read"):
        read_log(tmp_path / "absent")


def test_live_run_may_end_anywhere_in_a_record(tmp_path):
    first = len(write_events(tmp_path / "log", [event(1)]).read_bytes())
    data = write_events(tmp_path / "log", [event(1), event(2)]).read_bytes()
    for size in range(first, len(data)):
        (tmp_path / "log").write_bytes(data[:size])
        assert read_log(tmp_path / "log").steps.tolist() == [1]


def test_a_file_is_read_once_and_so_may_be_a_pipe(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, write_events(tmp_path / "log", [event(1), event(2)]).read_bytes())
    os.close(writing)
    with os.fdopen(reading):
        assert read_log(f"/dev/fd/{reading}").steps.tolist() == [1, 2]


def test_the_fast_checksum_comes_with_the_extra_and_is_only_lent(tmp_path, monkeypatch):
    path, own = write_events(tmp_path / "log", [event(1)]), pywrap_tensorflow.crc32c
    assert len(read_log(path)) == 1
    assert pywrap_tensorflow.crc32c is own
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    with pytest.raises(ScheduleError, match=r"needs google_crc32c.*tensorboard"):
        read_log(path)


def test_no_flipped_bit_changes_the_rows_in_silence(tmp_path):
    path = write_events(tmp_path / "log", [event(1), event(2), event(3)])
    data = path.read_bytes()
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        try:
            log = read_log(path)
        except ScheduleError:
            continue
        assert (log.steps.tolist(), log.rates.tolist()) == ([1, 2, 3], [0.5] * 3), at


@pytest.mark.parametrize("record", [b"\x10" + b"\xff" * 11, b"\x0b", b"\x2a\x05a", b"\x10", b""])
def test_record_that_is_no_event(tmp_path, record):
    with pytest.raises(ScheduleError, match="is damaged"):
        read_log(write_events(tmp_path / "log", [event(1), record]))
