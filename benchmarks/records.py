"""Time reading, indexing and packing record files, and print the tables for the manual.

The files lie in the page cache. Every contender runs once in each round, and a ratio is the median
of the rounds' ratios. MXNet's im2rec imports OpenCV, so "pack" needs opencv-python-headless.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import race_on, show, speedup

from mxbridge import RecordFile, RecordWriter

# isort: split
import mxnet as mx
import numpy as np
import simplejpeg

# Run in a new process, whose peak memory is then that of the index.
OPEN_INDEX = """
import re, sys, time
from mxbridge import RecordFile

def memory(name):
    with open("/proc/self/status") as file:
        return 1024 * int(re.search(name + ":(.*)kB", file.read())[1])

before, start = memory("VmRSS"), time.process_time()
records = RecordFile(sys.argv[1])
print(time.process_time() - start, memory("VmRSS") - before, memory("VmHWM") - before)
"""


def write(path, records):
    with RecordWriter(path) as writer:
        for record in records:
            writer.write(record)
    return str(path)


def time_reads(folder, size, rounds):
    count, draw = min(50_000, (200 << 20) // size), np.random.RandomState(0)
    path = write(folder / "bytes.rec", (draw.bytes(size) for _ in range(count)))
    index = (folder / "bytes.idx").rename(folder / "elsewhere.idx")
    ours, theirs = RecordFile(path, index), mx.recordio.MXIndexedRecordIO(str(index), path, "r")
    rows = draw.permutation(count).tolist()

    def read(function):
        for row in rows:
            function(row)

    def read_loop():
        reader = mx.recordio.MXRecordIO(path, "r")
        while reader.read() is not None:
            pass

    contenders = {
        "ours": lambda: read(ours.__getitem__),
        "theirs": lambda: read(theirs.read_idx),
        "walk": lambda: RecordFile(path),
        "loop": read_loop,
    }
    [seconds] = race_on([time.process_time], contenders, rounds)
    ratios = speedup(seconds, "ours", "theirs"), speedup(seconds, "walk", "loop")
    return [f"{size:,} bytes", *(f"{ratio:.1f}x" for ratio in ratios)]


def time_large_index(folder, count, shuffled):
    path = folder / "empty.rec"
    path.write_bytes(Path(write(folder / "one.rec", [b""])).read_bytes() * count)
    keys = np.random.RandomState(0).permutation(count) if shuffled else np.arange(count)
    with open(path.with_suffix(".idx"), "w") as file:
        for part in np.array_split(keys, 100):
            file.writelines(f"{key}\t{8 * key}\n" for key in part.tolist())
    output = subprocess.check_output([sys.executable, "-c", OPEN_INDEX, path], text=True)
    seconds, held, peak = map(float, output.split())
    title = f"{count:,} lines, {'shuffled' if shuffled else 'in order'}"
    return [title, f"{seconds:.1f}", f"{held / count:.1f}", f"{peak / count:.1f}"]


def time_pack(folder, count, side, rounds):
    """Both as whole commands. im2rec gets its list of files beforehand, outside the timing."""
    jpeg = simplejpeg.encode_jpeg(
        np.random.RandomState(0).randint(0, 256, (side, side, 3), "uint8")
    )
    for number in range(count):
        (folder / f"images/{number % 100}").mkdir(parents=True, exist_ok=True)
        (folder / f"images/{number % 100}/{number}.jpg").write_bytes(jpeg)

    def run(*args):
        subprocess.run([sys.executable, "-m", *args], cwd=folder, check=True, capture_output=True)
        sizes.update(path.stat().st_size for path in folder.glob("set.rec"))
        for path in folder.glob("set.[ri]*"):
            path.unlink()

    # Through the launcher, since MXNet may not import unaided.
    im2rec, sizes = ["mxbridge", Path(mx.__file__).parent / "tools/im2rec.py"], set()
    run(*im2rec, "--list", "--recursive", "--no-shuffle", "set", "images")
    contenders = {
        "ours": lambda: run("mxbridge.records", "pack", "images", "set.rec"),
        "theirs": lambda: run(*im2rec, "--pass-through", "set", "images"),
        "our start": lambda: run("mxbridge.records", "--help"),
        "their start": lambda: run(*im2rec, "--help"),
    }
    clocks = [time.perf_counter, lambda: os.times().children_user + os.times().children_system]
    wall, seconds = race_on(clocks, contenders, rounds)
    assert len(sizes) == 1, sizes
    for name, start in ("ours", "our start"), ("theirs", "their start"):
        seconds[f"{name}, net"] = np.subtract(seconds[name], statistics.median(seconds[start]))
    ratios = [speedup(by, "ours", "theirs") for by in (wall, seconds)]
    ratios.append(speedup(seconds, "ours, net", "theirs, net"))
    return [f"{count:,} of {len(jpeg) / 1000:.0f} kB", *(f"{ratio:.1f}x" for ratio in ratios)]


def alone(function, *args):
    with tempfile.TemporaryDirectory() as folder:
        return function(Path(folder), *args)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["read", "index", "pack"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lines", type=int, default=20_000_000, help="of the large index")
    args = parser.parse_args()
    if args.table == "read":
        head = ["Record size", "Random reads, to MXIndexedRecordIO", "Indexing, to a read loop"]
        rows = [alone(time_reads, size, args.rounds) for size in (101, 5_001, 20_001, 100_001)]
    elif args.table == "index":
        head = ["Index", "CPU seconds to open", "Bytes a record, held", "At the peak"]
        rows = [alone(time_large_index, args.lines, shuffled) for shuffled in (False, True)]
    else:
        head = ["JPEGs", "To im2rec --pass-through", "By CPU time", "The same without start-up"]
        rows = [alone(time_pack, *case, args.rounds) for case in ((20_000, 32), (5_000, 256))]
    show([head, *rows])


if __name__ == "__main__":
    main()
