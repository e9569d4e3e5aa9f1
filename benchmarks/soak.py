"""Reset a loader with workers at random points, with faults injected, and watch what it holds."""

import argparse
import collections
import contextlib
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
import time

import mxbridge

# isort: split
import numpy as np
import psutil
from mxnet.gluon.data import DataLoader, Dataset

ROWS = 70
FAULTS = ["none", "exception", "StopIteration", "exit", "SIGKILL", "stuck"]
EXPECTED = {
    "injected": "errors in samples",
    "is dead": "dead workers",
    "gave no batch": "stuck workers",
}


class Flaky(Dataset):
    def __init__(self):
        self.fault = multiprocessing.RawValue("b", 0)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        if index == 33 and self.fault.value:
            fault, self.fault.value = FAULTS[self.fault.value], 0
            if fault == "exit":
                os._exit(7)
            if fault == "SIGKILL":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "stuck":
                time.sleep(600)
            raise ValueError("injected") if fault == "exception" else StopIteration("injected")
        return np.full(4096, index, "float32"), index


def whole_pass(it):
    it.reset()
    batches = list(it)
    rows = [row for b in batches for row in b.data[0].asnumpy()[: it.batch_size - b.pad, -1]]
    if sorted(rows) != list(range(ROWS)):
        raise SystemExit(f"a pass held the wrong rows: {sorted(rows)}")


def ctrl_c(it, dice):
    def interrupt(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    try:
        armed = True
        signal.setitimer(signal.ITIMER_REAL, dice.uniform(1e-5, 3e-3))
        it.reset()
        list(it)
    except KeyboardInterrupt:
        pass
    finally:
        armed = False


def read_in_a_fork(it, dice):
    it.reset()
    next(it)
    if not (pid := os.fork()):
        try:
            next(it)
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise SystemExit("a forked child wasn't refused")
    list(it)


def load_in_mid_pass(it, dice):
    it.reset()
    next(it)
    state, following = it.state_dict(), next(it).label[0].asnumpy()
    it.load_state_dict(state)
    if not np.array_equal(next(it).label[0].asnumpy(), following):
        raise SystemExit("a loaded state gave another batch")


def close_from_a_thread(it, dice):
    with mxbridge.DataIterLoader(it, prefetch=1) as outer, contextlib.suppress(RuntimeError):
        closer = threading.Timer(dice.uniform(0, 3e-3), outer.close)
        closer.start()
        try:
            list(outer)
        finally:
            closer.join()


def private(process):
    # The libraries' pages come and go with the page cache, and would hide a leak.
    memory = process.memory_info()
    return (memory.rss - memory.shared) >> 20


def usage():
    gc.collect()
    processes = [psutil.Process(), *psutil.Process().children()]
    files = [
        f"/proc/{p.pid}/fd/{fd}" for p in processes[:1] for fd in os.listdir(f"/proc/{p.pid}/fd")
    ]
    anonymous = sum(os.stat(f).st_size for f in files if "memfd:" in os.path.realpath(f))
    return {
        "memory (MiB)": private(processes[0]),
        "a worker's memory (MiB)": max(map(private, processes[1:])),
        "descriptors": sum(p.num_fds() for p in processes),
        "threads": processes[0].num_threads(),
        "processes": len(processes),
        "shared memory (KiB)": (
            anonymous
            + sum(
                m.size
                for p in processes
                for m in p.memory_maps()
                if m.path.startswith("/dev/shm/mx_")
            )
        )
        >> 10,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resets", type=int, default=10_000)
    resets = parser.parse_args().resets
    dice, dataset, events, readings = random.Random(0), Flaky(), collections.Counter(), []
    loader = DataLoader(dataset, 8, shuffle=True, num_workers=2, timeout=1)
    it = mxbridge.DataLoaderIter(loader, prefetch=2)
    sys.unraisablehook = lambda _: None  # Ctrl-C may land in an NDArray's __del__.
    close_from_a_thread(it, dice)  # Its second prefetch thread takes memory once.
    for turn in range(1, resets + 1):
        if dice.random() < 0.03:
            dataset.fault.value = dice.randrange(1, len(FAULTS))
        try:
            if dice.random() < 0.2:
                whole_pass(it)
                events["whole passes checked"] += 1
            elif dice.random() < 0.1:
                trouble = dice.choice(
                    [ctrl_c, read_in_a_fork, load_in_mid_pass, close_from_a_thread]
                )
                events[f"times {trouble.__name__}"] += 1
                trouble(it, dice)
            else:
                it.reset()
                for _ in range(dice.randrange(1, len(it))):
                    next(it)
        except (RuntimeError, ValueError, TimeoutError) as error:
            kinds = [kind for words, kind in EXPECTED.items() if words in str(error)]
            if not kinds:
                raise
            events[kinds[0]] += 1
        if turn in (resets // 5, resets):
            dataset.fault.value = 0
            try:
                whole_pass(it)
            except (
                RuntimeError,
                ValueError,
                TimeoutError,
            ):  # A worker had taken the fault already.
                whole_pass(it)
            readings.append(usage())

    print(f"{resets} resets:", ", ".join(f"{count} {name}" for name, count in events.items()))
    print(f"{'':26}{'after a fifth':>14}{'at the end':>12}")
    # Ctrl-C in multiprocessing's start() can lose its two pipes, which both workers inherit.
    # Each thread that first uses MXNet takes 5 MiB once, which in a short run may come late.
    slack = {"memory (MiB)": 16, "a worker's memory (MiB)": 16, "descriptors": 12, "threads": 1}
    grown = []
    for name, early in readings[0].items():
        print(f"{name:26}{early:14}{readings[1][name]:12}")
        if readings[1][name] > early + slack.get(name, 0):
            grown.append(name)
    if grown:
        raise SystemExit(f"not flat: {', '.join(grown)}")


if __name__ == "__main__":
    main()
