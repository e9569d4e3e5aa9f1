"""RecordFile reads what MXNet wrote, and says where a file is damaged."""

import multiprocessing
import os
import random
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from image_support import write_bytes

from mxbridge import RecordFile

MAGIC = struct.pack("<I", 0xCED7230A)
PIECES = st.one_of(st.just(MAGIC), st.binary(max_size=9), st.just(b"long" * 5000))
RECORDS = st.lists(st.lists(PIECES, max_size=5).map(b"".join), max_size=12)
SOME = [b"zero", b"one" * 7, b"two." + MAGIC + b"split", b"", b"four" * 5000 + b"!", b"five"]


def index_of(path):
    return Path(path).with_suffix(".idx")


def offsets_of(path):
    return [int(line.split()[1]) for line in index_of(path).read_text().splitlines()]


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


@given(RECORDS)
def test_what_mxnet_wrote_reads_back_equal_with_or_without_an_index(tmp_path_factory, records):
    path = write_bytes(tmp_path_factory.mktemp("records"), records)
    assert list(RecordFile(path)) == records
    index_of(path).unlink()
    assert list(RecordFile(path)) == records


def test_a_record_that_holds_the_magic_number_uncut_stays_whole(tmp_path):
    record = b"abcd" + MAGIC + bytes(8)
    (tmp_path / "data.pr").write_bytes((MAGIC + struct.pack("<I", len(record)) + record) * 3)
    assert list(RecordFile(tmp_path / "data.pr")) == [record] * 3


def test_it_is_a_sequence(tmp_path):
    records = RecordFile(write_bytes(tmp_path, SOME))
    assert (records[-1], records[np.int64(2)], records[4:0:-2]) == (SOME[-1], SOME[2], SOME[4:0:-2])
    for row in 6, -7, 2**70:
        with pytest.raises(IndexError, match="has 6 records"):
            records[row]
    for row in "0", 1.0, (0,):
        with pytest.raises(TypeError, match="row number"):
            records[row]


FORMS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "spaces": lambda text: text.replace("\t", "  "),
    "padded": lambda text: text.replace("\t", " \t ").replace("\n", " \n "),
    "two tabs": lambda text: text.replace("\t", "\t\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n\n"),
    "no last newline": str.rstrip,
    "third column": lambda text: text.replace("\n", "\tcat.jpg\n"),
}
KEYS = {
    "numbers": [7, 3, 100, -1, 2**40, 0],
    "names": ["a.jpg", "b#1", "é", "1.5", "1.7", "9" * 30],
    "decimals": ["1.1", "1.2", "1.3", "1.4", "1.5", "1.6"],
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("form", FORMS)
def test_an_index_as_people_have_it_reads_like_a_clean_one(tmp_path, form, keys):
    path = write_bytes(tmp_path, SOME)
    lines = [f"{key}\t{offset}\n" for key, offset in zip(KEYS[keys], offsets_of(path))]
    order = [4, 0, 5, 2, 3]
    index_of(path).write_bytes(FORMS[form]("".join(lines[row] for row in order)).encode())
    assert list(RecordFile(path)) == [SOME[row] for row in order]


def test_a_key_may_hold_spaces_and_the_index_may_be_elsewhere(tmp_path):
    path = write_bytes(tmp_path, SOME[:2], ["1 0", "my cat"])
    index_of(path).rename(tmp_path / "other")
    index_of(path).write_text("not this one")
    assert list(RecordFile(path, tmp_path / "other")) == SOME[:2]
    with pytest.raises(FileNotFoundError):
        RecordFile(path, tmp_path / "missing.idx")


@pytest.mark.parametrize("keys", [[5, 1, 5, 2, 1, 9], ["cat", "dog"] * 3])
def test_a_repeated_key_gives_each_lines_own_record(tmp_path, keys):
    assert list(RecordFile(write_bytes(tmp_path, SOME, keys))) == SOME


def test_a_line_may_be_repeated(tmp_path):
    path = write_bytes(tmp_path, SOME)
    index_of(path).write_text(index_of(path).read_text() * 2)
    assert list(RecordFile(path)) == SOME * 2


def test_a_subset_may_repeat_lines(tmp_path):
    path, rows = write_bytes(tmp_path, SOME), [0, 1, 0, 3, 3]
    lines = index_of(path).read_text().splitlines(keepends=True)
    index_of(path).write_text("".join(lines[row] for row in rows))
    assert list(RecordFile(path)) == [SOME[row] for row in rows]


PARTS = st.lists(st.lists(st.binary(max_size=5), max_size=4), min_size=1, max_size=4)


@given(PARTS)
def test_parts_read_as_one_set_in_a_list_or_joined_with_cat(tmp_path_factory, parts):
    paths = [Path(write_bytes(tmp_path_factory.mktemp("part"), part)) for part in parts]
    expected, joined = [record for part in parts for record in part], paths[0].with_name("all.rec")
    joined.write_bytes(b"".join(path.read_bytes() for path in paths))
    index_of(joined).write_text("".join(index_of(path).read_text() for path in paths))
    for records in RecordFile(joined), RecordFile(paths), RecordFile(paths, map(index_of, paths)):
        assert list(records) == records[:] == expected
        assert [records[~row] for row in np.arange(len(expected))] == expected[::-1]
        with pytest.raises(IndexError, match=f"has {len(expected)} records"):
            records[len(expected)]


@pytest.mark.parametrize("rows", [[1, 0, 0, 1], [0, 1, 1], [0, 1, 0, 1, 0]])
def test_a_joined_index_that_cannot_be_mended_is_refused(tmp_path, rows):
    path = write_bytes(tmp_path, [b"same"] * 4)
    index_of(path).write_text("".join(f"{row}\t{12 * row}\n" for row in rows))
    with pytest.raises(ValueError, match="as if several indexes had been joined"):
        RecordFile(path)


@pytest.mark.parametrize(("path", "index"), [([], None), (["a", "b"], "a.idx"), ({"a"}, None)])
def test_parts_need_an_order_and_an_index_each(path, index):
    with pytest.raises(ValueError, match="must be a file name or a list"):
        RecordFile(path, index)


@pytest.mark.parametrize("line", ["7", "key\toffset", "7\t1.5", "7,0", "7\t" + "9" * 30])
def test_a_bad_line_is_shown_with_its_number(tmp_path, line):
    path = write_bytes(tmp_path, SOME)
    index_of(path).write_text("0\t0\n" * 70_000 + f"\n{line}\n")
    with pytest.raises(ValueError, match=r"line 70002 of .*data\.idx"):
        RecordFile(path)


def test_an_empty_index_and_a_file_of_another_kind_are_refused(tmp_path):
    path = write_bytes(tmp_path, SOME)
    with pytest.raises(ValueError, match="magic number"):
        RecordFile(index_of(path))
    index_of(path).write_text("\n")
    with pytest.raises(ValueError, match="lists no records"):
        RecordFile(path)


def test_a_file_cut_anywhere_is_refused_when_it_is_opened(tmp_path):
    path = write_bytes(tmp_path, SOME[:3], ["a", "b", "c"])
    edges = offsets_of(path)
    for size in reversed(range(4, os.path.getsize(path))):
        os.truncate(path, size)
        with pytest.raises(ValueError, match=r"key [abc] at offset \d+ of .*data\.rec"):
            RecordFile(path)
        (tmp_path / "alone.rec").write_bytes(Path(path).read_bytes())
        if size not in edges:
            with pytest.raises(ValueError, match=r"key \d at offset \d+ of .*alone\.rec"):
                RecordFile(tmp_path / "alone.rec")


def test_a_file_cut_after_it_was_opened_gives_no_short_record(tmp_path):
    path = write_bytes(tmp_path, SOME)
    records = RecordFile(path)
    for row, offset in reversed(list(enumerate(offsets_of(path)))):
        os.truncate(path, offset + 7 + len(SOME[row]) // 2)
        with pytest.raises(ValueError, match=f"key {row} at offset {offset}"):
            records[row]


def test_another_files_index_is_refused(tmp_path):
    (tmp_path / "other").mkdir()
    other = write_bytes(tmp_path / "other", [b"12345678"] * 4)
    with pytest.raises(ValueError, match=r"key 3 at offset 48.*another file's index"):
        RecordFile(write_bytes(tmp_path, SOME), index_of(other))


@pytest.mark.parametrize("skipping", [False, True])
@pytest.mark.parametrize("length", [0, 17, 19, 40, 4_000_000, 2**29 - 1, 2**29 + 20, 2**31 + 20])
def test_a_damaged_length_is_found_without_reading_that_much(tmp_path, length, skipping):
    path = write_bytes(tmp_path, [b"zero", b"x" * 20, b"y" * 5_000_000, b"last"])
    overwrite(path, 16, struct.pack("<I", length))
    if skipping:
        lines = index_of(path).read_text().splitlines(True)
        index_of(path).write_text("".join(lines[:2] + lines[3:]))
    records = RecordFile(path)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"key 1 at offset 12 of .*data\.rec"):
            records[1]
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
    assert (records[0], records[-1]) == (b"zero", b"last")


@settings(max_examples=300)
@given(st.data())
def test_fuzzed_framing_gives_the_right_record_or_an_error_that_places_it(tmp_path_factory, data):
    # With no padding, every wrong length can be told from the right one.
    records = [bytes([row + 1]) * 4 * data.draw(st.integers(0, 9)) for row in range(5)]
    path = write_bytes(tmp_path_factory.mktemp("fuzz"), records)
    offsets, row = offsets_of(path), data.draw(st.integers(0, 4))
    overwrite(
        path,
        offsets[row] + data.draw(st.integers(0, 7)),
        data.draw(st.binary(min_size=1, max_size=1)),
    )
    try:
        opened = RecordFile(path)
        assert opened[:row] + opened[row + 1 :] == records[:row] + records[row + 1 :]
        assert opened[row] == records[row]
    except ValueError as error:
        assert f"offset {offsets[row]}" in str(error) and path in str(error)


def test_fuzzed_files_and_indexes_raise_nothing_but_value_errors(tmp_path):
    path, draw = write_bytes(tmp_path, [SOME[2], *SOME[:4], MAGIC * 3]), random.Random(0)
    sound = {file: file.read_bytes() for file in (Path(path), index_of(path))}
    refused = 0
    for _ in range(800):
        for file, content in sound.items():
            start = draw.randrange(len(content))
            patch = draw.choice([b"", MAGIC, b"-", b"\n", b"9" * 20, bytes([draw.randrange(256)])])
            stop = start + draw.choice([0, len(patch), len(patch), 4, 999])
            file.write_bytes(draw.choice([content, content[:start] + patch + content[stop:]]))
        if draw.random() < 0.3:
            index_of(path).unlink()
        try:
            assert all(len(record) <= os.path.getsize(path) for record in RecordFile(path))
        except ValueError as error:
            assert str(tmp_path) in str(error)
            refused += 1
    assert 100 < refused < 700


def test_threads_get_their_own_records(tmp_path):
    written = [b"%d," % row * (row % 50) for row in range(500)]
    records, rows = RecordFile(write_bytes(tmp_path, written)), list(range(500)) * 8
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(records.__getitem__, rows)) == written * 8


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_other_processes_read_it_from_any_folder(tmp_path, monkeypatch, method):
    monkeypatch.chdir(tmp_path)
    write_bytes(tmp_path, SOME)
    records = RecordFile("data.rec")
    monkeypatch.chdir("/")
    with multiprocessing.get_context(method).Pool(2) as pool:
        assert pool.map(list, [records] * 2) == [SOME] * 2


def test_closing_or_dropping_it_frees_the_descriptor(tmp_path):
    def is_open():
        return path in [file.path for file in psutil.Process().open_files()]

    path = write_bytes(tmp_path, SOME)
    with RecordFile(path) as records:
        assert is_open()
    assert not is_open()
    with pytest.raises(ValueError, match="closed file"):
        records[0]
    RecordFile(path)
    assert not is_open()


@pytest.mark.slow
def test_a_large_shuffled_index_takes_under_32_bytes_a_record(tmp_path):
    count = 1_000_000
    frames = np.tile(np.array([0xCED7230A, 4, 0], "<u4"), (count, 1))
    frames[:, 2] = np.arange(count)
    frames.tofile(tmp_path / "large.rec")
    keys = np.random.permutation(count).tolist()
    (tmp_path / "large.idx").write_text("".join(f"{key}\t{12 * key}\n" for key in keys))
    tracemalloc.start()
    records = RecordFile(tmp_path / "large.rec")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 * count
    assert np.frombuffer(b"".join(records[::97]), "<u4").tolist() == keys[::97]
