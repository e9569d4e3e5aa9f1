"""What loading with two workers costs the training thread, and what more cores could deliver.

The loop does no training. Another thread reads every page of each batch, as the copy to a GPU
would, so that mapping and unmapping those pages is paid for. PyTorch is timed if it is installed.
"""

import argparse
import importlib.util
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from images import encoded_pipelines, gluon_loader, pytorch_loader
from timing import race_on, show, speedup

from mxbridge import DataIterLoader, RecordFile
from mxbridge.batch import arrays

# isort: split
import psutil
from mxnet.gluon.data import vision

CORES = 8, 32, 64
COPIER = ThreadPoolExecutor(1)


def read_pages(images):
    return arrays.as_numpy(images).reshape(-1)[::1024].sum()


def one_pass(loader):
    for batch in loader:
        COPIER.submit(read_pages, batch[0]).result()


def workers_time():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def measure(path, steps, augment, iterator, rounds):
    """The number of images, and each contender's seconds by four clocks."""
    dataset = vision.ImageRecordDataset(path)
    loaders = {
        "Gluon": gluon_loader(dataset, steps, 2),
        "Wrapped": DataIterLoader(gluon_loader(dataset, steps, 2)),
        "ImageRecordIter": iterator,
    }
    if importlib.util.find_spec("torch"):
        loaders["PyTorch"] = pytorch_loader(RecordFile(path), augment, 2)
    passes = {name: lambda each=each: one_pass(each) for name, each in loaders.items()}
    clocks = [workers_time, time.thread_time, time.process_time, time.perf_counter]
    with loaders["Wrapped"]:
        return len(dataset), race_on(clocks, passes, rounds)


def ceilings(thread, total):
    """Images a second for each number of cores, from an image's seconds, and what limits them."""
    for cores in CORES:
        rate = min(cores / total, 1 / thread)
        limit = "thread" if rate < cores / total else f"cores, {rate * thread:.0%}"
        yield f"{float(f'{rate:.2g}'):,.0f} ({limit})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="time the pipelines whose titles hold this")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=12, help="of large images in a pass")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for title, *pipeline in encoded_pipelines(Path(folder), args.batches):
            if args.only not in title:
                continue
            count, (workers, thread, process, wall) = measure(*pipeline, args.rounds)
            costs = [["µs an image", "Training thread", "Its process", "Workers", "Speed"]]
            rates = [["Calculated images/s", *(f"{cores} cores" for cores in CORES)]]
            for name in wall:
                each = [statistics.median(by[name]) / count for by in (thread, process, workers)]
                speed = speedup(wall, name, "ImageRecordIter")
                costs.append([name, *(f"{cost * 1e6:,.1f}" for cost in each), f"{speed:.2f}"])
                rates.append([name, *ceilings(each[0], each[1] + each[2])])
            shares = [f"{speedup(by, 'Gluon', 'Wrapped'):.2f}" for by in (thread, process, workers)]
            print(f"{title}\n")
            show([*costs, ["Wrapped, to Gluon", *shares, ""]])
            show(rates)


if __name__ == "__main__":
    main()
