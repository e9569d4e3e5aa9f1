"""``python -m mxbridge.records``: describes, packs and extracts record files without MXNet."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import os
import re
import signal
import sys
import tempfile
from pathlib import Path
from typing import Callable, Iterator

import numpy as np
from tqdm import tqdm

from .datasets.recordio import FilePath, ImageRecords, Label, RecordFile, RecordWriter

# Matches the first bytes of an image. The group's name is the format's file extension.
_FORMAT = re.compile(
    rb"(?P<jpg>\xff\xd8\xff)|(?P<png>\x89PNG)|(?P<bmp>BM.{13}\0\0\0)"
    rb"|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)|(?P<tif>II\*\0|MM\0\*)",
    re.DOTALL,
).match
_HIDDEN = (".", "__MACOSX")
# Prints above the progress bar. An interrupt inside tqdm's lock would turn into another error.
_say = functools.partial(tqdm.write, file=sys.stderr, nolock=True)


def info(files: list[Path]) -> int:
    """Show the count, the kind of set, the classes and any damage."""
    images = ImageRecords(files)
    classes: collections.Counter[str] = collections.Counter()

    def check(row: int) -> None:
        data, label = images._read(row)
        classes[_class_of(label)] += 1
        images._decode(row, data)

    records = images if _holds_images(images) else RecordFile(files)
    damaged = _for_each(check if records is images else records.__getitem__, len(records))
    kind = "images with classes" if "other" not in classes else "images with other labels"
    if images._faces:
        kind = "insightface images"
    print(f"Records  {len(records):,}\nKind     {kind if classes else 'bytes, not images'}")
    if classes and "other" not in classes:
        sizes = [f"{int(name)}: {count:,}" for name, count in sorted(classes.items())]
        print(f"Classes  {len(sizes):,} ({', '.join(sizes[:20])}{', ...' * (len(sizes) > 20)})")
    print(f"Damaged  {damaged:,}")
    return damaged


def pack(folder: Path, file: Path) -> int:
    """Pack a folder that has a folder of images for each class."""
    entries = sorted(folder.iterdir())
    classes = {path: 0 for path in entries if path.is_dir() and not path.name.startswith(_HIDDEN)}
    with RecordWriter(file) as writer, tqdm(unit=" images", disable=None, leave=False) as progress:
        for label, home in enumerate(classes):
            for data in _images_in(home):
                writer.write(data, label)
                classes[home] += 1
                progress.update()
        if not any(classes.values()):
            raise ValueError(f"{folder} has no images in class folders, such as cat/1.jpg.")
    for path in sorted(set(entries).difference(classes)):
        _say(f"Skipped {path}: not a class folder")
    for label, (home, count) in enumerate(classes.items()):
        print(label, os.fsencode(home.name).decode(errors="backslashreplace"), count, sep="\t")
    _say(f"Packed {sum(classes.values()):,} images of {len(classes):,} classes into {file}")
    return 0


def extract(files: list[Path], folder: Path) -> int:
    """Write the images back as files, in a folder for each class."""
    images = ImageRecords(files)
    if not _holds_images(images):
        raise ValueError(f"{files[0]} holds no image records. Read its bytes with RecordFile.")
    folder.mkdir(exist_ok=True)
    if any(folder.iterdir()):
        raise FileExistsError(f"{folder} isn't empty. Name a new or an empty folder.")

    def save(row: int) -> None:
        data, label = images._read(row)
        name = Path(_class_of(label), f"{row:08}.{_format_of(data) or 'bin'}")
        (draft / name.parent).mkdir(exist_ok=True)
        (draft / name).write_bytes(data)
        print(row, *np.ravel(label).astype(np.float32), name, sep="\t", file=listing)

    # An interrupted run must leave nothing that looks like the whole set.
    with tempfile.TemporaryDirectory(".partial", dir=folder) as scratch:
        draft = Path(scratch)
        with open(draft / "labels.lst", "w") as listing:
            damaged = _for_each(save, len(images))
        for path in list(draft.iterdir()):
            path.rename(folder / path.name)
    _say(f"Extracted {len(images) - damaged:,} of {len(images):,} images into {folder}")
    return damaged


def _for_each(action: Callable[[int], object], rows: int) -> int:
    """Run ``action`` on each row, report the rows that are damaged, and return their number."""
    damaged = 0
    for row in tqdm(range(rows), unit=" records", disable=None, leave=False):
        try:
            action(row)
        except ValueError as error:
            damaged += 1
            _say(f"Damaged: {error}")
    return damaged


def _holds_images(images: ImageRecords) -> bool:
    for row in range(0, len(images), len(images) // 100 + 1):
        with contextlib.suppress(ValueError):
            if _format_of(images._read(row, whole=False)[0]):
                return True
    return False


def _images_in(folder: FilePath) -> Iterator[bytes]:
    """The bytes of each image below a folder, in a format that MXNet reads too."""
    for entry in sorted(os.scandir(folder), key=os.fspath):
        if entry.name.startswith(_HIDDEN):
            _say(f"Skipped {entry.path}: hidden")
        elif entry.is_file():
            with open(entry, "rb", buffering=0) as file:
                if _format_of(os.pread(file.fileno(), 32, 0)) in ("jpg", "png", "bmp"):
                    yield file.read()
                else:
                    _say(f"Skipped {entry.path}: not a JPEG, PNG or BMP image")
        elif entry.is_dir(follow_symlinks=False):
            yield from _images_in(entry)
        else:
            _say(f"Skipped {entry.path}: a link to a folder, a broken link or a special file")


def _format_of(data: bytes | memoryview) -> str | None:
    return match.lastgroup if (match := _FORMAT(data)) else None


def _class_of(label: Label) -> str:
    """The name of a label's folder. Leading zeros make the names sort as the classes do."""
    number = float(np.ravel(label)[0]) if np.size(label) == 1 else -1.0
    return f"{number:08.0f}" if 0 <= number < 1e8 and number.is_integer() else "other"


def _main() -> None:
    parser = argparse.ArgumentParser("python -m mxbridge.records")
    commands = parser.add_subparsers(required=True, dest="command")
    for run, usage in (info, "files"), (pack, "folder file"), (extract, "files folder"):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        for name in usage.split():
            command.add_argument(name, type=Path, nargs="+" if name == "files" else None)
    given = vars(parser.parse_args())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # To remove half-written files.
    try:
        sys.exit(1 if globals()[given.pop("command")](**given) else 0)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted.")


if __name__ == "__main__":
    _main()
