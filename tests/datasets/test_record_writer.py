"""RecordWriter writes MXNet's bytes, and shows a file only once it is whole."""

import os
import resource
import struct
import subprocess
import sys

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_support import write_bytes

from mxbridge import RecordFile, RecordWriter

MAGIC = struct.pack("<I", 0xCED7230A)
DATA = st.lists(st.one_of(st.just(MAGIC), st.binary(max_size=9)), max_size=6).map(b"".join)
NUMBERS = st.one_of(
    st.integers(-1, 2**24), st.floats(-1e9, 1e9), st.just(struct.unpack("<f", MAGIC)[0])
)
LABELS = st.one_of(st.none(), NUMBERS, st.lists(NUMBERS, max_size=4))


@given(st.lists(st.tuples(DATA, LABELS), max_size=6))
def test_both_files_have_mxnets_bytes(tmp_path_factory, samples):
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    with RecordWriter(ours / "data.rec") as writer:
        for data, label in samples:
            writer.write(data, label)
    records = [
        data if label is None else mx.recordio.pack((0, label, key, 0), data)
        for key, (data, label) in enumerate(samples)
    ]
    write_bytes(theirs, records)
    assert contents(ours) == contents(theirs)


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mode) for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("data", "label"), [("text", None), (3, None), (b"x", "3"), (b"x", 2**24 + 1), (b"x", [None])]
)
def test_a_bad_record_is_refused_and_loses_no_other(tmp_path, data, label):
    with RecordWriter(tmp_path / "a.rec") as writer:
        writer.write(bytearray(b"one"))
        with pytest.raises((TypeError, ValueError), match=r"bytes-like|a label must be"):
            writer.write(data, label)
        writer.write(np.frombuffer(b"two!", "i2"))
        writer.close()
    assert list(RecordFile(tmp_path / "a.rec")) == [b"one", b"two!"]


def test_an_exception_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), RecordWriter(tmp_path / "a.rec") as writer:
        writer.write(b"one")
        raise KeyboardInterrupt
    assert not os.listdir(tmp_path)


def test_a_failed_write_leaves_nothing_even_if_the_program_goes_on(tmp_path):
    limits, writer = resource.getrlimit(resource.RLIMIT_FSIZE), RecordWriter(tmp_path / "a.rec")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            writer.write(bytes(3 << 20))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"more")
    writer.close()
    assert not os.listdir(tmp_path)


def test_a_killed_writer_leaves_no_record_file_and_blocks_no_other(tmp_path):
    code = (
        f"import os, mxbridge; writer = mxbridge.RecordWriter({str(tmp_path / 'a.rec')!r})\n"
        "writer.write(bytes(3 << 20)); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    assert not list(tmp_path.rglob("*.rec"))
    RecordWriter(tmp_path / "a.rec").close()
    assert len(RecordFile(tmp_path / "a.rec")) == 0


@pytest.mark.parametrize("name", ["a.rec", "a.idx"])
def test_no_file_is_overwritten_even_if_it_appears_meanwhile(tmp_path, name):
    writer = RecordWriter(tmp_path / "a.rec")
    (tmp_path / name).write_text("mine")
    for action in writer.close, lambda: RecordWriter(tmp_path / "a.rec"):
        with pytest.raises(FileExistsError, match=f"{name} exists already"):
            action()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("name", ["a.idx", "absent/a.rec"])
def test_a_bad_path_is_refused_before_any_work(tmp_path, name):
    with pytest.raises(ValueError, match=r"must name a \.rec file in an existing folder"):
        RecordWriter(tmp_path / name)
