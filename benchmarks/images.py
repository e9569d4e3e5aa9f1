"""Time image pipelines and record reading, and print the tables for the manual.

The images are windows of the two photographs that scikit-learn ships. Every contender runs once in
each round, and a ratio is the median of the rounds' ratios. PyTorch is timed if it is installed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from timing import race, speedup

from mxbridge import DataIterLoader, ImageRecords, RandomCrop, RecordFile
from mxbridge.datasets.recordio import decode
from mxbridge.fetch import images

# isort: split
import mxnet as mx
import numpy as np
import simplejpeg
from mxnet.gluon.data import ArrayDataset, DataLoader, vision
from mxnet.gluon.data.vision import transforms as T
from PIL import Image, ImageEnhance, ImageOps
from sklearn.datasets import load_sample_images

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BATCH = 128
# With a hue as well, MXNet's own operator crashes the process on some pixels.
JITTER = (0.4, 0.4, 0.4)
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


def windows(count, width, height):
    photos, draw = load_sample_images().images, np.random.RandomState(0)
    for number in range(count):
        photo = photos[number % 2]
        top, left = draw.randint(photo.shape[0] - height), draw.randint(photo.shape[1] - width)
        yield photo[top : top + height, left : left + width]


def write(path, records):
    writer = mx.recordio.MXIndexedRecordIO(str(path.with_suffix(".idx")), str(path), "w")
    for key, record in enumerate(records):
        writer.write_idx(key, record)
    writer.close()
    return str(path)


def packed(pictures):
    for number, picture in enumerate(pictures):
        file = io.BytesIO()
        Image.fromarray(picture).save(file, "JPEG", quality=90)
        yield mx.recordio.pack((0, number % 10, number, 0), file.getvalue())


class CropByHand(mx.gluon.Block):
    """The padded crop as a script writes it with MXNet's own functions."""

    def forward(self, x):
        return mx.image.random_crop(mx.image.copyMakeBorder(x, 4, 4, 4, 4), (32, 32))[0]


def pil_flip(image):
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def pil_random_resized_crop(image):
    while True:
        area, ratio = random.uniform(0.08, 1) * image.width * image.height, random.uniform(-1, 1)
        width, height = (round((area * (4 / 3) ** side) ** 0.5) for side in (ratio, -ratio))
        if width <= image.width and height <= image.height:
            break
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    window = image.crop((left, top, left + width, top + height))
    return pil_flip(window.resize((224, 224), Image.BILINEAR))


def pil_center_crop(image):
    return image.resize((256, 256), Image.BILINEAR).crop((16, 16, 240, 240))


def pil_padded_crop(image):
    left, top = random.randint(-4, 4), random.randint(-4, 4)
    return pil_flip(image.crop((left, top, left + 32, top + 32)))


def pil_jitter(image):
    image = pil_padded_crop(image)
    for kind in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = kind(image).enhance(random.uniform(0.6, 1.4))
    return image


def pytorch_loader(source, augment):
    """The usual PyTorch pipeline: Pillow decodes and augments, and PyTorch normalises."""
    import torch

    torch.set_num_threads(1)
    mean, std = (torch.tensor(values)[:, None, None] for values in (MEAN, STD))

    class Samples:
        def __len__(self):
            return len(source)

        def __getitem__(self, row):
            if isinstance(source, RecordFile):
                image = Image.open(io.BytesIO(source[row][24:])).convert("RGB")
            else:
                image = Image.fromarray(source[row])
            pixels = torch.from_numpy(np.array(augment(image))).permute(2, 0, 1).contiguous()
            return pixels.float().div_(255).sub_(mean).div_(std), row

    return torch.utils.data.DataLoader(Samples(), BATCH, shuffle=True)


def record_iter(path, side, **options):
    for colour, mean, std in zip("rgb", MEAN, STD):
        options.update({f"mean_{colour}": 255 * mean, f"std_{colour}": 255 * std})
    iterator = mx.io.ImageRecordIter(
        path_imgrec=path,
        path_imgidx=str(Path(path).with_suffix(".idx")),
        data_shape=(3, side, side),
        batch_size=BATCH,
        shuffle=True,
        preprocess_threads=2,
        inter_method=1,
        verbose=False,
        **options,
    )

    def run():
        iterator.reset()
        consume((batch.data[0],) for batch in iterator)

    return run


def consume(loader):
    for batch in loader:
        if isinstance(batch[0], mx.nd.NDArray):
            batch[0].wait_to_read()


@contextlib.contextmanager
def without_the_extra():
    with mock.patch.object(decode, "simplejpeg", None):  # noqa: SIM117
        with mock.patch.object(images, "_same_pixels", lambda *_: frozenset()):
            yield


def pipelines(folder):
    """Each pipeline's title, data, Gluon steps, Pillow function and ImageRecordIter."""
    large = write(folder / "large.rec", packed(windows(3 * BATCH, 500, 375)))
    faces = write(folder / "faces.rec", packed(windows(16 * BATCH, 112, 112)))
    small = np.stack(list(windows(16 * BATCH, 32, 32)))
    flip, padded = T.RandomFlipLeftRight(), RandomCrop(32, 4)
    ranges = {"min_random_area": 0.08, "min_aspect_ratio": 3 / 4, "max_aspect_ratio": 4 / 3}
    yield (
        "500 x 375 JPEG, RandomResizedCrop(224), flip",
        large,
        [T.RandomResizedCrop(224), flip],
        pil_random_resized_crop,
        record_iter(large, 224, random_resized_crop=True, rand_mirror=True, **ranges),
    )
    yield (
        "500 x 375 JPEG, Resize(256), CenterCrop(224)",
        large,
        [T.Resize(256), T.CenterCrop(224)],
        pil_center_crop,
        record_iter(large, 224, resize=256),
    )
    yield "112 x 112 JPEG, flip", faces, [flip], pil_flip, record_iter(faces, 112, rand_mirror=True)
    yield "32 x 32 arrays, padded crop, flip", small, [padded, flip], pil_padded_crop, None
    jitter = T.RandomColorJitter(*JITTER)
    yield "The same with colour jitter", small, [padded, flip, jitter], pil_jitter, None


def time_pipeline(data, steps, augment, iterator, rounds):
    """The number of images, and each contender's CPU seconds and wall seconds in each round."""
    encoded = isinstance(data, str)
    if encoded:
        dataset, source = vision.ImageRecordDataset(data), RecordFile(data)
    else:
        dataset, source = ArrayDataset(mx.nd.array(data, dtype="uint8"), np.arange(len(data))), data

    def loader(samples=dataset, workers=0, steps=steps):
        chain = T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])
        return DataLoader(samples.transform_first(chain), BATCH, shuffle=True, num_workers=workers)

    def plain_pass():
        with without_the_extra():
            consume(DataIterLoader(bare))

    def decode_all():
        for record in source:
            simplejpeg.decode_jpeg(record[24:])

    bare = loader()
    loaders = {"bare": bare, "wrapped": DataIterLoader(loader())}
    if encoded:
        loaders["2 workers"] = DataIterLoader(loader(workers=2))
        loaders["ImageRecords"] = DataIterLoader(loader(ImageRecords(data)))
    else:
        loaders["by hand"] = loader(steps=[CropByHand(), *steps[1:]])
    if importlib.util.find_spec("torch"):
        loaders["PyTorch"] = pytorch_loader(source, augment)
    contenders = {name: lambda each=each: consume(each) for name, each in loaders.items()}
    if encoded:
        contenders.update(
            {"no extra": plain_pass, "ImageRecordIter": iterator, "decoding alone": decode_all}
        )
    cpu, wall = ({name: [] for name in contenders} for _ in range(2))
    order = random.Random(0)
    for turn in range(rounds + 1):
        # A pass pays for the heap that the one before it leaves, so their order varies.
        for name in order.sample(list(contenders), len(contenders)):
            began = time.process_time(), time.perf_counter()
            contenders[name]()
            mx.nd.waitall()
            if turn:
                cpu[name].append(time.process_time() - began[0])
                wall[name].append(time.perf_counter() - began[1])
    if encoded:
        loaders["2 workers"].close()
    return len(dataset), cpu, wall


def time_images(folder, rounds, only):
    columns = [
        "wrapped",
        "no extra",
        "ImageRecords",
        "ImageRecordIter",
        "PyTorch",
        "decoding alone",
    ]
    by_cpu = [["CPU time, times as fast as the bare loader", "bare, µs an image", *columns]]
    by_wall = [["Wall time, times as fast as ImageRecordIter", "bare", "wrapped", "2 workers"]]
    by_hand = [["CPU time, times as fast as a bare loader that crops by hand", "bare", "wrapped"]]
    for title, *pipeline in pipelines(folder):
        if only not in title:
            continue
        count, cpu, wall = time_pipeline(*pipeline, rounds)
        ratios = [f"{speedup(cpu, name, 'bare'):.1f}" if name in cpu else "" for name in columns]
        by_cpu.append([title, f"{statistics.median(cpu['bare']) / count * 1e6:.0f}", *ratios])
        if "ImageRecordIter" in wall:
            ratios = [f"{speedup(wall, name, 'ImageRecordIter'):.2f}" for name in by_wall[0][1:]]
            by_wall.append([title, *ratios])
        else:
            ratios = [f"{speedup(cpu, name, 'by hand'):.1f}" for name in by_hand[0][1:]]
            by_hand.append([title, *ratios])
    show(by_cpu)
    show(by_hand)
    show(by_wall)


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
    seconds = race(contenders, rounds)
    ratios = speedup(seconds, "ours", "theirs"), speedup(seconds, "walk", "loop")
    return [f"{size:,} bytes", *(f"{ratio:.1f}" for ratio in ratios)]


def time_large_index(folder, count, shuffled):
    path = folder / "empty.rec"
    path.write_bytes(Path(write(path, [b""])).read_bytes() * count)
    keys = np.random.RandomState(0).permutation(count) if shuffled else np.arange(count)
    with open(path.with_suffix(".idx"), "w") as file:
        for part in np.array_split(keys, 100):
            file.writelines(f"{key}\t{8 * key}\n" for key in part.tolist())
    output = subprocess.check_output([sys.executable, "-c", OPEN_INDEX, path], text=True)
    seconds, held, peak = map(float, output.split())
    title = f"{count:,} lines, {'shuffled' if shuffled else 'in order'}"
    return [title, f"{seconds:.1f}", f"{held / count:.1f}", f"{peak / count:.1f}"]


def show(rows):
    """Print a reStructuredText table."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    rule = ["=" * width for width in widths]
    for row in [rule, rows[0], rule, *rows[1:], rule]:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    print(flush=True)


def main():
    parts = ["images", "records", "index"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--only", default="", help="time the pipelines whose titles hold this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--lines", type=int, default=20_000_000, help="of the large index")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "images" in args.parts:
            time_images(folder, args.rounds, args.only)
        if "records" in args.parts:
            head = ["Record size", "random reads, to MXIndexedRecordIO", "indexing, to a read loop"]
            sizes = 101, 5_001, 20_001, 100_001
            show([head, *(time_reads(folder, size, args.rounds) for size in sizes)])
        if "index" in args.parts:
            head = ["Index", "CPU seconds to open", "bytes a record, held", "at the peak"]
            show([head, *(time_large_index(folder, args.lines, mixed) for mixed in (False, True))])


if __name__ == "__main__":
    main()
