"""Saves a ``fit`` between two steps, and brings a new one back to that point.

MXNet's generator can't be saved. So it is seeded at each step, from the job's seed and position.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import weakref
from pathlib import Path
from typing import Any, Callable, Iterator

import mxnet as mx
import numpy as np
from mxnet.base import _as_list
from mxnet.io import DataBatch
from mxnet.metric import EvalMetric

from ...checks import whole
from ..sources import OpenSource
from ..state import ModuleState
from ..stock import in_legacy_mode
from . import attributes, identity
from .folder import Checkpoint, Folder
from .order import DataOrder, Generators, get_generators, set_generators
from .workers import Sigterm, workers_of

_SYMBOL, _WEIGHTS, _STATES = "model-symbol.json", "model-0000.params", "model-0000.states"
_WORKERS = "workers.pickle"
#: The moments at which MXNet's generator is seeded. The numbers go into the seeds.
_RESET, _READ, _CALLBACKS = range(3)
#: For each module, the checkpoint that ended its last ``fit``.
_LEFT_AT: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()


def check_arguments(folder: Any, every: int | None) -> None:
    if folder is not None and not (isinstance(folder, (str, os.PathLike)) and folder):
        raise TypeError(f"checkpoint is the path of a folder, not {folder!r}.")
    if every is not None and whole("checkpoint_every", every, 1) and folder is None:
        raise ValueError("checkpoint_every needs a folder to save in. Pass checkpoint too.")


class Saver(contextlib.ExitStack):
    """``fit`` calls ``start``, and then the other public methods in their order, each epoch."""

    def __init__(
        self, model: ModuleState, train: OpenSource, metric: EvalMetric, path: Any, every: Any
    ) -> None:
        super().__init__()
        self._model, self._metric, self._every = model, metric, every
        self._workers, self._sigterm = workers_of(model), Sigterm()
        self._folder, self._order = Folder(path), DataOrder(train)
        self._settings, self._data = identity.of_model(model), identity.of_data(train)
        #: The epoch, the batches trained in it, and those trained in the whole job.
        self._epoch = self._batch = self._steps = 0
        #: This worker's part of a checkpoint from the middle of the coming pass.
        self._resumed: dict[str, Any] | None = None
        self.resumes_in_validation = self._stopping = False
        #: The generators before the batch that ``fit`` has read ahead, if a save will follow.
        self._before_read: Generators | None = None
        self._failed_read: Exception | None = None

    def start(self, begin_epoch: int, num_epoch: int) -> int:
        """Resume from the folder's checkpoint, if it has one. Returns the first epoch to train."""
        self.enter_context(self._sigterm)
        self.callback(self._folder.close)
        self._epoch, workers = begin_epoch, self._workers
        if saved := workers.first(self._folder.open):
            self._resume(saved, num_epoch)
            return self._epoch
        if not all(workers.each(self._folder.is_empty)):
            raise ValueError(
                f"{self._folder.path} holds checkpoints on another worker's machine, but not on "
                "that of rank 0, which reads them. Put the folder on a disk that all share."
            )
        self._seed = workers.first(_draw_seed)
        if workers.count > 1:
            # Only a kvstore that runs the optimizer gives all workers the same first weights.
            self._model.set_weights(workers.first(self._model.weights))
        self._order.start_epoch()
        self._seed_mxnet(_RESET)
        return self._epoch

    def rest_of_pass(self) -> tuple[int, Iterator[DataBatch]]:
        """The number of the next batch to train, and the batches from there on."""
        return self._batch, self._read_pass(self._order.rest_of_pass(self._batch))

    def end_batch(self, is_last: bool) -> None:
        """After a batch's callbacks. By then ``fit`` has read the next batch."""
        if self._stopping or (self._is_due() and not is_last):
            self._save("batch callbacks", self._before_read)
        if self._failed_read:
            raise self._failed_read
        if self._is_due():
            self._seed_mxnet(_CALLBACKS)
        if not is_last:
            self._voted = self._workers.vote(lambda: self._sigterm.pending)

    @contextlib.contextmanager
    def validating(self, callbacks: Any) -> Iterator[list[Callable[..., Any]]]:
        """Gives the callbacks for each validation batch, with one that acts on SIGTERM."""

        def stop_if_told(*_: object) -> None:
            # Several workers may validate on different numbers of batches, so they can't vote.
            if self._must_stop_alone():
                self._stopping = True
                self._save("epoch callbacks", before, before)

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
        self._order.start_epoch()
        self._seed_mxnet(_RESET)
        self._order.reset()
        self._stopping = any(self._workers.each(lambda: self._sigterm.pending))
        self._save("epoch")
        _LEFT_AT[self._model.module] = self._seed, self._steps

    def _read_pass(self, batches: Iterator[DataBatch]) -> Iterator[DataBatch]:
        own, self._resumed = self._resumed, None
        _LEFT_AT.pop(self._model.module, None)
        if own:
            if own["metric"][0] == attributes.classes(self._metric):
                attributes.write(self._metric, own["metric"][1])
            set_generators(own["generators"][0])
        self._seed_mxnet(_READ)
        batch = next(batches, None)
        if own:  # The last batch's callbacks had run after that read.
            set_generators(own["generators"][1])
            if self._is_due():
                self._seed_mxnet(_CALLBACKS)
        self._voted = self._workers.vote(lambda: self._sigterm.pending)
        while batch is not None:
            yield batch
            self._batch, self._steps = self._batch + 1, self._steps + 1
            self._stopping = self._voted()
            self._before_read = get_generators() if self._stopping or self._is_due() else None
            self._seed_mxnet(_READ)
            try:
                batch = next(batches, None)
            except Exception as error:
                # A SIGTERM to the whole process group ends a loader's workers too.
                if not self._must_stop_alone():
                    raise
                self._before_read = self._before_read or get_generators()
                self._stopping, self._failed_read, batch = True, error, None

    def _must_stop_alone(self) -> bool:
        return self._sigterm.pending and self._workers.count == 1

    def _is_due(self) -> bool:
        return self._every is not None and self._steps % self._every == 0

    def _seed_mxnet(self, moment: int, epochs_back: int = 0) -> None:
        batch = 0 if moment == _RESET else self._batch
        values = self._seed, self._workers.rank, self._epoch - epochs_back, batch, moment
        mx.random.seed(int(np.random.SeedSequence(values).generate_state(1)[0] >> 1))

    def _save(
        self, after: str, before_read: Generators | None = None, now: Generators | None = None
    ) -> None:
        """``after`` is the last thing done. A SIGTERM that was held is delivered afterwards."""
        model = self._model

        def own_state() -> dict[str, Any]:
            return {
                "model": _own_part_of(model),
                "data": self._data,
                "order": self._order.state(),
                "metric": (attributes.classes(self._metric), attributes.read(self._metric)),
                "generators": (before_read, now or get_generators()),
            }

        def write(folder: Path) -> None:
            (folder / _WORKERS).write_bytes(pickle.dumps(states, 4))
            (folder / _SYMBOL).write_text(model.symbol.tojson(), encoding="utf-8")
            (folder / _STATES).write_bytes(model.updater.get_states() + model.update_counts())
            _write_weights(folder / _WEIGHTS, model)

        summary = {
            "epoch": self._epoch,
            "batch": self._batch,
            "steps": self._steps,
            "after": after,
            "restart": max(0, self._batch - 1),
            "seed": self._seed,
            "settings": self._settings,
        }
        states = self._workers.each(in_legacy_mode(own_state))
        self._workers.first(lambda: self._folder.add(summary, in_legacy_mode(write)))
        if self._stopping:
            self._stopping = False
            self._sigterm.deliver()

    def _resume(self, saved: Checkpoint, num_epoch: int) -> None:
        states, summary = in_legacy_mode(pickle.loads)(saved.files[_WORKERS]), saved.summary
        own, log = states[self._workers.rank % len(states)], self._model.module.logger.info
        self._workers.each(lambda: self._check(summary, own, len(states)))
        self._epoch, self._batch, self._steps = (summary[k] for k in ("epoch", "batch", "steps"))
        self._seed, self._settings = summary["seed"], {**self._settings, **summary["settings"]}
        self._order.epochs = own["order"]["epochs"]
        if _LEFT_AT.get(self._model.module) == (self._seed, self._steps):
            return  # The module may have been given a new learning rate since.
        _restore(self._model, saved.files, own["model"])
        if self._epoch >= num_epoch:
            log("%s has %d epochs already", saved.path, self._epoch)
            return
        log("Epoch[%d] Batch [%d] Resuming from %s", self._epoch, self._batch, saved.path)
        place = own["order"]["adapter"], summary["restart"]
        self._workers.each(lambda: self._order.go_to(*place, lambda n: self._seed_mxnet(_RESET, n)))
        self._resumed = own if self._batch else None
        self.resumes_in_validation = summary["after"] == "epoch callbacks"

    def _check(self, summary: dict[str, Any], own: dict[str, Any], saved_workers: int) -> None:
        found = self._order.differences(own["order"], self._workers.count, saved_workers)
        found += identity.differences(self._settings, summary["settings"])
        found += identity.differences(self._data, own["data"])
        if self._epoch > (epoch := summary["epoch"]):
            found.append(f"begin_epoch is {self._epoch} here, but it stands at epoch {epoch}")
        if found:
            raise ValueError(
                f"the checkpoint in {self._folder.path} is from another job: {'; '.join(found)}. "
                "Run the job as it was, or give this one a checkpoint folder of its own."
            )
        identity.check_scope(self._model, summary["settings"])


@in_legacy_mode
def _draw_seed() -> int:
    """From MXNet's generator, so that ``mx.random.seed`` still decides the run."""
    return int(mx.nd.random.randint(0, 2**31 - 1, 1, ctx=mx.cpu()).asscalar())


def _write_weights(path: Path, model: ModuleState) -> None:
    weights = model.weights()
    try:
        mx.nd.save(str(path), weights)
        mx.nd.load(str(path))  # MXNet doesn't check that its last bytes arrived.
    except mx.MXNetError as error:
        raise OSError(f"{path.name} was cut short") from error


def _own_part_of(model: ModuleState) -> dict[str, Any]:
    """What this worker has, and the files that all workers share lack."""
    mx.nd.waitall()  # BatchNorm's backward pass writes its statistics, unknown to the engine.
    arrays = model.arrays("aux", "state")
    if not model.settings()["update_on_kvstore"]:
        # Devices that each run an optimizer such as Nadam or SGLD drift apart.
        for name, (first, *others) in model.arrays("param").items():
            if not all(np.array_equal(first.asnumpy(), each.asnumpy()) for each in others):
                arrays[name] = [first, *others]
    return {
        "devices": {name: [a.copyto(mx.cpu()) for a in each] for name, each in arrays.items()},
        "optimizer": attributes.read(model.optimizer),
        "slices": model.module._slice_sizes,
    }


@in_legacy_mode
def _restore(model: ModuleState, files: dict[str, bytes], own: dict[str, Any]) -> None:
    model.set_weights(mx.nd.load_frombuffer(files[_WEIGHTS]))
    on_devices = model.arrays("param", "aux", "state")
    for name, copies in own["devices"].items():
        for saved, array in zip(copies, on_devices[name]):
            if saved.shape == array.shape:  # A state's rows change with the number of workers.
                saved.copyto(array)
    model.updater.states = {}  # Two sets might not fit.
    mx.nd.waitall()
    model.updater.set_states(files[_STATES])
    attributes.write(model.optimizer, own["optimizer"])
    model.set_update_counts(files[_STATES])
    # The last bits depend on the slices, and new trials might choose others.
    model.module._slice_sizes = own["slices"]
