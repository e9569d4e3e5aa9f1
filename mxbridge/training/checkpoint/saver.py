"""Saves a ``fit`` between two steps, and brings a new one back to that point.

MXNet's generator can't be saved. So it is seeded at each step, from the job's seed and position.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import os
import pickle
import re
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

import mxnet as mx
import numpy as np
from mxnet.base import _as_list
from mxnet.io import DataBatch

from ...checks import whole
from ...sources.inspection import notes_on
from ..sources import OpenSource
from ..state import DefaultScope, ModuleState
from ..stock import in_legacy_mode
from . import data, model
from .data import Generators, get_generators, set_generators
from .folder import WORKERS, Checkpoint, CheckpointFolder, is_plain, loads
from .workers import Sigterm, workers_of

_LOG = logging.getLogger("mxbridge")
#: The moments at which MXNet's generator is seeded. The numbers go into the seeds.
_RESET, _READ, _CALLBACKS = range(3)
#: Holds the launcher's subfolders, while no ``fit`` is running.
_FOLDERS: list[Iterator[Path]] = []


def save_every_fit(folder: str) -> None:
    """For the launcher. Each call of ``fit`` gets a subfolder, so it ends with its own weights."""
    root = _local(folder)
    _FOLDERS[:] = [(root / f"fit-{number}" for number in itertools.count(1))]


@contextlib.contextmanager
def folder_for_fit(name: str | os.PathLike[str] | None, every: int | None) -> Iterator[Path | None]:
    """A ``fit`` in a callback gets none of the launcher's, since a resumed job may skip it."""
    if every is not None and whole("checkpoint_every", every, 1) and name is None and not _FOLDERS:
        raise ValueError("checkpoint_every needs a folder to save in. Pass checkpoint too.")
    folders, _FOLDERS[:] = _FOLDERS[:], []
    try:
        yield _local(name) if name is not None else next(folders[0]) if folders else None
    finally:
        _FOLDERS.extend(folders)


def _local(name: str | os.PathLike[str]) -> Path:
    if not (isinstance(name, (str, os.PathLike)) and name):
        raise TypeError(f"checkpoint is the path of a folder, not {name!r}.")
    if re.match(r"[a-zA-Z][\w+.-]+:/", os.fspath(name)):
        raise ValueError(
            f"a checkpoint folder is a path on this machine, not {os.fspath(name)!r}. Save on a "
            "disk that outlives the job, or copy the folder away in a callback."
        )
    return Path(name).expanduser().resolve()


class Saver(contextlib.ExitStack):
    """``fit`` calls ``start``, and then the other public methods in their order, each epoch."""

    def __init__(self, module: Any, train: OpenSource, metric: Any, path: Path, every: Any) -> None:
        super().__init__()
        self._state = state = ModuleState(module)
        self._train, self._metric, self._every = train, metric, every
        #: ``"left at"`` has the seed and step at which ``fit`` last ended, and whether it trained.
        self._notes = notes_on(module)
        self._workers, self._sigterm = workers_of(state), Sigterm()
        self._folder, self._order = CheckpointFolder(path), data.DataOrder(train)
        self._settings, self._data = model.settings_of(state), data.describe(train)
        #: The epoch, the batches trained in it, and those trained in the whole job.
        self._epoch = self._batch = self._steps = 0
        #: This worker's part of the checkpoint that the coming pass goes on from.
        self._resumed: dict[str, Any] | None = None
        self.resumes_in_validation = self._diverged = False
        self._failed_read: Exception | None = None

    def start(self, begin_epoch: int, num_epoch: int) -> int:
        """Resume from the folder's checkpoint, if it has one. Returns the first epoch to train."""
        self.enter_context(self._sigterm)
        self.enter_context(self._folder)
        self._epoch, self._settings["num_epoch"] = int(begin_epoch), int(num_epoch)
        if saved := self._workers.first(self._folder.open):
            self._workers.each(lambda: self._resume(saved, num_epoch))
        elif any(self._workers.each(self._folder.listing)):
            raise ValueError(
                f"{self._folder.path} holds checkpoints on another worker's machine, but not on "
                "that of rank 0, which reads them. Put the folder on a disk that all share."
            )
        else:
            # From MXNet's generator, so that mx.random.seed still decides the run.
            draw = in_legacy_mode(lambda: mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()))
            self._seed = self._workers.first(lambda: int(draw().asscalar()))
            if self._workers.size > 1:
                # Only a kvstore that runs the optimizer gives all workers the same first weights.
                self._state.set_weights(self._workers.first(self._state.weights))
            self._start_epoch(reset=False)
        return self._epoch

    def start_pass(self) -> tuple[int, DataBatch | None, Iterator[DataBatch]]:
        """The number of the next batch to train, that batch, and the batches after it."""
        own, self._resumed = self._resumed, None
        self._notes.pop("left at", None)
        place = own and (own["order"]["adapter"], own["order"]["passed"], self._batch)
        batches = self._order.rest_of_pass(*place or ())
        if batches is None and self.resumes_in_validation:
            batches = iter(())
        if own and not all(self._workers.each(lambda: batches is not None)):
            if self._batch:
                _LOG.info("Epoch[%d] The data has another order, so the pass restarts", self._epoch)
            next(batches or iter(()), None)
            self._batch = 0
            self._start_epoch(reset=True)
            return self.start_pass()
        if own and self._batch:
            if own["metric"][0] == model.classes(self._metric):
                model.set_attributes(self._metric, own["metric"][1])
            set_generators(own["generators"][0])
        self._seed_mxnet(_READ)
        first = next(batches, None)
        if own and self._batch:  # The last batch's callbacks had run after that read.
            set_generators(own["generators"][1])
        if first is not None:
            self._begin_step()
        return self._batch, first, self._read_on(batches)

    def end_batch(self, is_last: bool) -> None:
        """After a batch's callbacks. By then ``fit`` has read the next batch."""
        if (stops := self._voted()) or (self._is_due() and not is_last):
            self._save("batch callbacks", stops, self._before_read)
        if self._failed_read:
            raise self._failed_read
        if not is_last:
            self._begin_step()

    @contextlib.contextmanager
    def validating(self, callbacks: Any) -> Iterator[list[Callable[..., Any]]]:
        """Gives the callbacks for each validation batch, with one that acts on SIGTERM."""

        def stop_if_told(*_: object) -> None:
            if self._stops_alone():  # Workers may validate on different numbers of batches.
                set_generators(before)
                self._save("epoch callbacks", True, before)

        before = get_generators()
        try:
            yield [*_as_list(callbacks or []), stop_if_told]
        except Exception:
            stop_if_told()
            raise
        # A resumed job opens the validation data at another time, and so draws differently.
        set_generators(before)

    def end_epoch(self) -> None:
        self._epoch, self._batch, self.resumes_in_validation = self._epoch + 1, 0, False
        self._start_epoch(reset=True)
        self._save("epoch", self._workers.vote(lambda: self._sigterm.pending)())
        self._notes["left at"] = self._seed, self._steps, True

    def _start_epoch(self, reset: bool) -> None:
        self._seed_mxnet(_RESET)
        self._order.start_epoch(reset)

    def _read_on(self, batches: Iterator[DataBatch]) -> Iterator[DataBatch]:
        """``fit`` asks for each batch once the batch before has been trained."""
        if not is_plain(self._state.updater.states):
            raise TypeError(
                "checkpoints hold numbers, arrays, and tuples, lists and dicts of them, but the "
                "optimizer's create_state gave something else. Have it return a tuple."
            )
        while True:
            self._batch, self._steps = self._batch + 1, self._steps + 1
            self._before_read = get_generators()  # A resumed job reads this batch again.
            self._seed_mxnet(_READ)
            try:
                batch = next(batches, None)
            except Exception as error:
                # A SIGTERM to the whole process group ends a loader's workers too.
                if not self._stops_alone():
                    raise
                self._failed_read, batch = error, None
            yield batch

    def _begin_step(self) -> None:
        if self._batch and self._is_due():  # A job that resumes here skips the callbacks' draws.
            self._seed_mxnet(_CALLBACKS)
        self._voted = self._workers.vote(lambda: self._sigterm.pending)

    def _stops_alone(self) -> bool:
        return self._sigterm.pending and self._workers.size == 1

    def _is_due(self) -> bool:
        return self._every is not None and self._steps % self._every == 0

    def _seed_mxnet(self, moment: int, epochs_back: int = 0) -> None:
        batch = 0 if moment == _RESET else self._batch
        entropy = self._seed, self._workers.rank, self._epoch - epochs_back, batch, moment
        mx.random.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0] >> 1))

    def _save(self, after: str, stops: bool, before_read: Generators | None = None) -> None:
        """``after`` is the last thing done. If the job ``stops``, it then gets its SIGTERM."""

        @in_legacy_mode
        def own_state() -> bytes:
            own = {"model": model.own_part(self._state), "data": self._data, "order": order}
            own["metric"] = model.classes(self._metric), model.attributes(self._metric)
            own["generators"] = before_read, get_generators()
            return pickle.dumps(own, 4)

        def write() -> bool:
            files, finite = model.shared_files(self._state)
            summary: Any = {"epoch": self._epoch, "batch": self._batch, "steps": self._steps}
            summary.update(after=after, finite=finite, seed=self._seed, settings=self._settings)
            self._folder.add(summary, {**files, WORKERS: pickle.dumps(states, 4)})
            return finite

        order = self._order.state(self._batch)
        states = self._workers.each(own_state)
        self._note_finite(self._workers.first(write))
        if stops:
            self._sigterm.deliver()

    def _note_finite(self, finite: bool) -> None:
        if not finite and not self._diverged:
            warnings.warn(
                f"the weights hold NaN or infinity after {self._steps} steps. {self._folder.path} "
                "keeps the last finite checkpoint, if any. To go back, delete the later ones.",
                stacklevel=2,
            )
        self._diverged = not finite

    def _resume(self, saved: Checkpoint, num_epoch: int) -> None:
        summary, read = saved.summary, in_legacy_mode(loads)
        states = read(saved.files[WORKERS], self._state.device)
        own = states[self._workers.rank % len(states)]
        is_old = summary["version"] == 1
        own = _migrated(summary, own, self._state) if is_old else read(own, self._state.device)
        changes = self._changes(summary, own, len(states))
        if any("lr_scheduler" in key for key in changes):  # MXNet's schedules find their place.
            kept = own["model"]["optimizer"].items()
            own["model"]["optimizer"] = {k: v for k, v in kept if "lr_scheduler" not in k}
        self._epoch, self._batch, self._steps = (summary[k] for k in ("epoch", "batch", "steps"))
        self._seed, self._settings = summary["seed"], {**summary["settings"], **self._settings}
        self._order.starts = own["order"]["starts"]
        self.resumes_in_validation = summary["after"] == "epoch callbacks"
        self._note_finite(summary.get("finite", True))

        # Between two calls of fit, the module may have been given a new learning rate.
        if self._notes.get("left at") == (self._seed, self._steps, True):
            return
        if self._notes.get("left at") != (self._seed, self._steps, False):
            model.restore(self._state, saved, own["model"])
        self._order.go_to_start(lambda back: self._seed_mxnet(_RESET, back))
        if (self._epoch, self._batch) == (num_epoch, 0):
            self._notes["left at"] = self._seed, self._steps, False
        if self._epoch >= num_epoch:
            _LOG.info("%s has %d epochs already", saved.path, self._epoch)
            return
        _LOG.info("Epoch[%d] Batch [%d] Resuming from %s", self._epoch, self._batch, saved.path)
        for change in changes.values():
            _LOG.info("Changed since the checkpoint: %s", change)
        self._resumed = own

    def _changes(self, summary: Any, own: Mapping[str, Any], workers: int) -> dict[str, str]:
        """What has been changed on purpose. Any other difference is refused."""
        here, saved, adapter = self._settings, summary["settings"], own["order"]["adapter"]
        found = _differences(here, saved)
        allowed = {*model.LIMITS, "update_on_kvstore", "num_epoch"}
        if here["num_epoch"] != saved.get("num_epoch"):
            allowed.update(key for key in found if "lr_scheduler" in key)
        if summary["version"] == 1:
            allowed.add("batch_norm")
        if model.DEVICES in found and 1 in (here[model.DEVICES], saved[model.DEVICES]):
            allowed.add("loss_scope")  # On one device, both scopes take the same step.
        faults = [text for key, text in found.items() if key not in allowed]
        try:
            if self._train.stream and adapter:
                self._train.stream.check_state(adapter)
        except ValueError as error:
            faults.append(str(error).partition(". ")[0].rstrip("."))
        shares = adapter and "sampler batch_size * num_parts" in adapter["settings"]
        if workers != self._workers.size and not shares:
            faults.append(
                f"the number of workers is {self._workers.size} here and {workers} in the "
                "checkpoint, and only an EpochSampler or a BucketSampler can share its rows anew"
            )
        if self._epoch > (epoch := summary["epoch"]):
            faults.append(f"begin_epoch is {self._epoch} here, but it stands at epoch {epoch}")
        if faults := faults + list(_differences(self._data, own["data"]).values()):
            raise ValueError(
                f"the checkpoint in {self._folder.path} is from another job: {'; '.join(faults)}. "
                "Run the job as it was, or give this one a checkpoint folder of its own."
            )
        return found


def _differences(here: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """A key that one side lacks is no difference: releases vary in their settings."""
    found: dict[str, str] = {}
    for key in (key for key in here if key in saved):
        pairs = [(key, here[key], saved[key])]
        if isinstance(here[key], list) and isinstance(saved[key], list):
            items = enumerate(itertools.zip_longest(here[key], saved[key]))
            pairs = [(f"{key}[{number}]", *pair) for number, pair in items]
        for name, ours, theirs in pairs:
            # Another machine, or another number of workers, may round differently.
            floats = isinstance(ours, float) and isinstance(theirs, float)
            if not (math.isclose(ours, theirs, rel_tol=1e-6) if floats else ours == theirs):
                found.setdefault(key, f"{name} is {ours!r} here and {theirs!r} in the checkpoint")
    return found


def _migrated(summary: Any, own: dict[str, Any], state: ModuleState) -> dict[str, Any]:
    """A worker's part from format 1, under which mean losses had ``loss_scope="batch"``."""
    settings, epochs = summary["settings"], own["order"]["epochs"]
    means = (op.startswith("mean(") or "normalization=batch" in op for op in settings["operators"])
    untold = isinstance(state.settings()["loss_scope"], DefaultScope)
    if untold and settings[model.DEVICES] > 1 and any(means):
        raise ValueError(
            "the checkpoint was saved when loss_scope had another default, which may have taken "
            "another step. Pass loss_scope='batch' if every loss is a mean, by "
            "normalization='batch' or by mean, and otherwise pass loss_scope='device'."
        )
    limited = any(state.settings()[name] for name in ("micro_batch", "memory_limit"))
    if limited and any(op.startswith("BatchNorm(") for op in settings["operators"]):
        settings["batch_norm"] = "slice"  # Format 1 was saved when there was no other way.
    own["order"]["starts"] = [{**e, "orders": [], "reset": n > 0} for n, e in enumerate(epochs)]
    own["order"]["passed"] = summary["restart"]
    return own
