"""Time image pipelines without workers, and print the tables for the manual.

The images are windows of the two photographs that scikit-learn ships. Every contender runs once in
each round, and a ratio is the median of the rounds' ratios. PyTorch is timed if it is installed.
"""

from __future__ import annotations

import argparse
import importlib.util
import io
import random
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from timing import race_on, show, speedup

from mxbridge import DataIterLoader, ImageRecords, RandomCrop, RecordFile
from mxbridge.datasets import decode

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
    for kind in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = kind(image).enhance(random.uniform(0.6, 1.4))
    return image


def pytorch_loader(source, augment, workers=0):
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

    options = {"num_workers": workers, "persistent_workers": workers > 0}
    return torch.utils.data.DataLoader(Samples(), BATCH, shuffle=True, **options)


def record_iter(path, side, **options):
    """An ImageRecordIter with two threads, which a loop reads as it reads a loader."""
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

    class Passes:
        def __iter__(self):
            iterator.reset()
            return (batch.data for batch in iterator)

    return Passes()


def consume(loader):
    for batch in loader:
        if isinstance(batch[0], mx.nd.NDArray):
            batch[0].wait_to_read()


def encoded_pipelines(folder, batches):
    """Each pipeline's title, record file, Gluon steps, Pillow function and ImageRecordIter."""
    large = write(folder / "large.rec", [*packed(windows(BATCH, 500, 375))] * batches)
    faces = write(folder / "faces.rec", [*packed(windows(4 * BATCH, 112, 112))] * batches)
    crop, flip = T.RandomResizedCrop(224), T.RandomFlipLeftRight()
    ranges = {"min_random_area": 0.08, "min_aspect_ratio": 3 / 4, "max_aspect_ratio": 4 / 3}
    random_crop = {"random_resized_crop": True, "rand_mirror": True, **ranges}
    colours = {**dict(zip(["brightness", "contrast", "saturation"], JITTER)), "pca_noise": 0.1}
    yield (
        "500 x 375, RandomResizedCrop, flip",
        large,
        [crop, flip],
        pil_random_resized_crop,
        record_iter(large, 224, **random_crop),
    )
    yield (
        "The same with jitter and lighting",
        large,
        [crop, flip, T.RandomColorJitter(*JITTER), T.RandomLighting(0.1)],
        lambda image: pil_jitter(pil_random_resized_crop(image)),
        record_iter(large, 224, **random_crop, **colours),
    )
    yield (
        "500 x 375, Resize, CenterCrop",
        large,
        [T.Resize(256), T.CenterCrop(224)],
        pil_center_crop,
        record_iter(large, 224, resize=256),
    )
    yield "112 x 112, flip", faces, [flip], pil_flip, record_iter(faces, 112, rand_mirror=True)


def pipelines(folder):
    yield from encoded_pipelines(folder, 3)
    small = np.stack(list(windows(16 * BATCH, 32, 32)))
    steps = [RandomCrop(32, 4), T.RandomFlipLeftRight()]
    yield "32 x 32 arrays, padded crop, flip", small, steps, pil_padded_crop, None
    steps = [*steps, T.RandomColorJitter(*JITTER)]
    yield (
        "The same with colour jitter",
        small,
        steps,
        lambda x: pil_jitter(pil_padded_crop(x)),
        None,
    )


def gluon_loader(dataset, steps, workers=0):
    chain = T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])
    return DataLoader(dataset.transform_first(chain), BATCH, shuffle=True, num_workers=workers)


def time_pipeline(data, steps, augment, iterator, rounds):
    """The number of images, and each contender's CPU seconds and wall seconds in each round."""
    encoded = isinstance(data, str)
    if encoded:
        dataset, source = vision.ImageRecordDataset(data), RecordFile(data)
    else:
        dataset, source = ArrayDataset(mx.nd.array(data, dtype="uint8"), np.arange(len(data))), data

    def plain_pass():
        with mock.patch.object(decode, "simplejpeg", None):
            consume(DataIterLoader(bare))

    def decode_all():
        for record in source:
            simplejpeg.decode_jpeg(record[24:])

    bare = gluon_loader(dataset, steps)
    loaders = {"bare": bare, "wrapped": DataIterLoader(gluon_loader(dataset, steps))}
    if encoded:
        loaders["ImageRecords"] = DataIterLoader(gluon_loader(ImageRecords(data), steps))
        loaders["ImageRecordIter"] = iterator
    else:
        loaders["by hand"] = gluon_loader(dataset, [CropByHand(), *steps[1:]])
    if importlib.util.find_spec("torch"):
        loaders["PyTorch"] = pytorch_loader(source, augment)
    contenders = {name: lambda each=each: consume(each) for name, each in loaders.items()}
    if encoded:
        contenders.update({"no extra": plain_pass, "decoding alone": decode_all})
    cpu, wall = race_on([time.process_time, time.perf_counter], contenders, rounds)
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
    by_wall = [["Wall time, times as fast as ImageRecordIter", "bare", "wrapped"]]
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time the pipelines whose titles hold this")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        time_images(Path(folder), args.rounds, args.only)


if __name__ == "__main__":
    main()
