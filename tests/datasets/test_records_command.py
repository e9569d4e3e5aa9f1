"""``python -m mxbridge.records``, run where importing MXNet fails."""

import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import mxnet as mx
import pytest
from image_support import encode, noise, write_bytes, write_images
from mxnet.gluon.data.vision import ImageFolderDataset, ImageRecordDataset

from mxbridge import ImageRecords, RecordFile

START = (
    "import runpy, sys; sys.modules['mxnet'] = None\n"
    "runpy.run_module('mxbridge.records', run_name='__main__')"
)
JPEG, PNG = encode(noise()), encode(noise(), "PNG")


def command(*args):
    return [sys.executable, "-c", START, *map(str, args)]


def run(*args):
    done = subprocess.run(command(*args), capture_output=True, text=True)
    return done.returncode, done.stdout.splitlines(), done.stderr.splitlines()


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def files_in(folder):
    paths = filter(Path.is_file, folder.rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_pack_and_extract_keep_the_bytes_and_gluons_labels(tmp_path):
    images = {f"{n}/a.png": encode(noise(4, 4, n), "PNG") for n in range(12)}
    source, packed = fill(tmp_path / "source", images), tmp_path / "a.rec"
    status, classes, _ = run("pack", source, packed)
    assert (status, classes[:3]) == (0, ["0\t0\t1", "1\t1\t1", "2\t10\t1"])
    ours, theirs = ImageRecordDataset(str(packed)), ImageFolderDataset(str(source))
    assert [(ours[row][0].asnumpy().tolist(), ours[row][1]) for row in range(len(ours))] == [
        (image.asnumpy().tolist(), label) for image, label in theirs
    ]
    assert run("extract", packed, tmp_path / "back")[0] == 0
    assert (tmp_path / "back/00000002/00000002.png").read_bytes() == images["10/a.png"]
    assert run("pack", tmp_path / "back", tmp_path / "b.rec")[0] == 0
    assert (tmp_path / "b.rec").read_bytes() == packed.read_bytes()


def test_pack_goes_by_content_and_names_all_that_it_skips(tmp_path):
    packed = {"a cat/1.JPEG": JPEG, "a cat/deeper/é": PNG, "dog/1.jpg": encode(noise(), "BMP")}
    skipped = {
        "README": b"text",
        "a cat/._1.JPEG": JPEG,
        "bird/BMW.txt": b"BMW and other cars, in no order.",
        "dog/empty.jpg": b"",
        "dog/gif.jpg": encode(noise(), "GIF"),
    }
    source = fill(tmp_path / "source", {**packed, **skipped, ".checkpoints/1.jpg": JPEG})
    (source / "dog/loop").symlink_to(source)
    os.mkfifo(source / "dog/pipe.jpg")
    status, classes, said = run("pack", source, tmp_path / "a.rec")
    assert (status, classes) == (0, ["0\ta cat\t2", "1\tbird\t0", "2\tdog\t1"])
    assert [record[24:] for record in RecordFile(tmp_path / "a.rec")] == list(packed.values())
    assert ImageRecords(tmp_path / "a.rec").labels.tolist() == [0, 0, 2]
    names = [*skipped, ".checkpoints", "dog/loop", "dog/pipe.jpg"]
    assert {line.split(": ")[0] for line in said[:-1]} == {f"Skipped {source / n}" for n in names}


def test_pack_prints_a_class_whose_name_is_not_utf_8(tmp_path):
    source = fill(tmp_path / "source", {os.fsdecode(b"caf\xe9/1.jpg"): JPEG})
    assert run("pack", source, tmp_path / "a.rec")[:2] == (0, ["0\tcaf\\xe9\t1"])


def test_a_terminal_shows_progress(tmp_path):
    screen, terminal = (open(end, "r+b", 0) for end in os.openpty())  # noqa: SIM115
    with screen, terminal:
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        subprocess.run(command("info", write_images(tmp_path, [JPEG] * 3)), stderr=terminal)
        terminal.write(b"end")
        assert b"0/3" in screen.read(4096)


def test_info_and_extract_report_each_damaged_record_and_go_on(tmp_path):
    path = write_images(tmp_path, [JPEG, JPEG[:700], PNG, b"", JPEG], [0, 0, 7, 7, 7])
    status, lines, said = run("info", path)
    assert status == 1
    assert lines == [
        "Records  5",
        "Kind     images with classes",
        "Classes  2 (0: 2, 7: 2)",
        "Damaged  2",
    ]
    assert ["key 1 at" in said[0], "key 3 at" in said[1], len(said)] == [True, True, 2]
    status, _, said = run("extract", path, tmp_path / "out")
    assert (status, said[-1]) == (1, f"Extracted 4 of 5 images into {tmp_path / 'out'}")


def test_info_knows_the_kinds_of_set(tmp_path):
    def kind(*contents):
        records = [mx.recordio.pack((0, label, 0, 0), data) for label, data in contents]
        status, lines, _ = run("info", write_bytes(tmp_path, records))
        return status, lines[0][9:], lines[1][9:]

    assert kind((1, b"text"), (2, b"")) == (0, "2", "bytes, not images")
    assert kind((1, JPEG), (0.5, JPEG)) == (0, "2", "images with other labels")
    assert kind(([2, 3], b""), ([4, 1], JPEG), ([1, 2], b"")) == (0, "1", "insightface images")


def test_extract_keeps_labels_that_are_no_classes_and_takes_parts(tmp_path):
    path = write_images(tmp_path, [JPEG, PNG], [[2, 0.1], -1])
    (tmp_path / "out").mkdir()
    assert run("extract", path, path, tmp_path / "out")[0] == 0
    files = files_in(tmp_path / "out")
    assert files.pop("labels.lst").decode().splitlines()[2:] == [
        "2\t2.0\t0.1\tother/00000002.jpg",
        "3\t-1.0\tother/00000003.png",
    ]
    assert [files[name] for name in sorted(files)] == [JPEG, PNG] * 2


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("info absent.rec", "No such file"),
        ("info source", "Is a directory"),
        ("info data.idx", "magic number"),
        ("info cut.rec", "key 0 at offset 0"),
        ("pack absent new.rec", "No such file"),
        ("pack source/cat new.rec", "no images in class folders"),
        ("pack source data.rec", "exists already"),
        ("extract data.rec source", "isn't empty"),
        ("extract data.rec cut.rec", "File exists"),
        ("extract text/data.rec new", "holds no image records"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path, args, words):
    data = Path(write_images(tmp_path, [JPEG])).read_bytes()
    fill(tmp_path, {"source/cat/1.jpg": JPEG, "cut.rec": data[:99], "text/other": b""})
    write_bytes(tmp_path / "text", [b"text"])
    before, (name, *paths) = files_in(tmp_path), args.split()
    status, _, (error,) = run(name, *(tmp_path / path for path in paths))
    assert status == 1 and words in error
    assert files_in(tmp_path) == before


def test_a_terminated_pack_leaves_nothing(tmp_path):
    # The notices of skipped files fill the unread pipe, which holds the command in mid-run.
    fill(tmp_path, {f"source/cat/{n:0200}": b"" for n in range(500)})
    args = command("pack", tmp_path / "source", tmp_path / "a.rec")
    with subprocess.Popen(args, stderr=subprocess.PIPE) as process:
        assert process.stderr.read(7) == b"Skipped"
        process.send_signal(signal.SIGTERM)
        assert process.stderr.read().endswith(b"Interrupted.\n")
    assert os.listdir(tmp_path) == ["source"]
