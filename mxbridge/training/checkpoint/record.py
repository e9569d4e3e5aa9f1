"""A job's progress, on its way into a checkpoint and back."""

from __future__ import annotations

import copy
import enum
import functools
import pickle
from pathlib import Path
from typing import Any

from ..sources import Opened
from ..stock import in_legacy_mode
from . import attributes, generators, identity
from .folder import Checkpoint, Folder
from .model import Model
from .order import Order
from .workers import workers_of

_WORKERS = "workers.pickle"


class Stage(enum.Enum):
    """The last thing that was done before a checkpoint."""

    STEP = "step"
    BATCH_CALLBACKS = "batch callbacks"
    EPOCH_CALLBACKS = "epoch callbacks"
    EPOCH = "epoch"


class Moment(enum.IntEnum):
    """When MXNet's generator is seeded. The numbers go into the seeds."""

    RESET = 0
    READ = 1
    CALLBACKS = 2


class Record:
    model: Model
    order: Order

    def __init__(
        self, module: Any, train: Opened, options: dict[str, Any], path: Any, metric: Any
    ) -> None:
        self._module, self._train, self._metric = module, train, metric
        self._folder, self.workers = Folder(path), workers_of(module, options)
        #: The epoch, the batches trained in it, and those trained in earlier epochs.
        self.epoch, self.batch, self._earlier = options.get("begin_epoch", 0), 0, 0
        #: The checkpoint that the job has yet to catch up with.
        self.saved: Checkpoint | None = None
        self._last_epoch = options.get("num_epoch")
        self._own: dict[str, Any] = {}
        self._kept_metric: Any = None
        self._saved_order: Any = None
        self._started = False

    def open(self) -> None:
        self.saved = self.workers.first(self._folder.open)
        if not self.saved and not all(self.workers.each(self._folder.is_empty)):
            raise ValueError(
                f"{self._folder.path} holds checkpoints on another worker's machine, but not on "
                "that of rank 0, which reads them. Put the folder on a disk that all share."
            )
        if self.saved:
            summary = self.saved.summary
            if self.epoch > summary["epoch"]:
                raise self._refusal(
                    f"begin_epoch is {self.epoch} here, but it stands at epoch {summary['epoch']}."
                )
            self.epoch, self._earlier = summary["epoch"], summary["steps"] - summary["batch"]

    def close(self) -> None:
        self._folder.close()

    def start(self) -> None:
        """Once the module has its weights and its optimizer, and before anything is read."""
        if self._started:  # A callback has made a new optimizer.
            return
        self._started = True
        self.model, self.order = Model(self._module), Order(self._train)
        self._identity = identity.of_model(self._module._default())
        self._data = identity.of_data(self._train)
        if self.saved:
            self._resume(self.saved)
            return
        self._seed = self.workers.first(generators.draw_seed)
        if self.workers.count > 1:
            # Only a kvstore that runs the optimizer gives all workers the same first weights.
            self.model.set_weights(self.workers.first(self.model.weights))
        self.order.start_epoch()
        self.seed_mxnet(Moment.RESET)

    def seek_source(self) -> None:
        """Bring it to the checkpoint's epoch. Not in ``start``, which runs outside NumPy mode."""
        saved, self._saved_order = self._saved_order, None
        if saved:
            seed = functools.partial(self.seed_mxnet, Moment.RESET)
            self.workers.each(lambda: self.order.go_to_epoch(saved, seed))

    def steps(self) -> int:
        return self._earlier + self.batch

    def seed_mxnet(self, moment: Moment, epochs_back: int = 0) -> None:
        place = self.epoch - epochs_back, self.batch
        generators.seed_mxnet(self._seed, self.workers.rank, *place, moment)

    def keep_metric(self) -> None:
        """Validation may count in the same object."""
        self._kept_metric = copy.deepcopy(self._metric_state())

    def start_epoch(self) -> None:
        self._kept_metric = None
        self.epoch, self.batch, self._earlier = self.epoch + 1, 0, self.steps()
        self.order.start_epoch()
        self.seed_mxnet(Moment.RESET)

    @in_legacy_mode
    def save(
        self, stage: Stage, restart: int, position: Any, before_read: generators.States | None
    ) -> None:
        """``restart`` is the batch that a resumed job reads first, from an adapter's position."""

        def own_state() -> dict[str, Any]:
            return {
                "model": self.model.own_state(),
                "data": self._data,
                "order": self.order.state(position),
                "metric": self._kept_metric or self._metric_state(),
                "generators": (before_read, generators.get_states()),
            }

        def write(folder: Path) -> None:
            self.model.write(folder)
            (folder / _WORKERS).write_bytes(pickle.dumps(states, 4))

        states = self.workers.each(own_state)
        summary = {
            "epoch": self.epoch,
            "batch": self.batch,
            "steps": self.steps(),
            "after": stage.value,
            "restart": restart,
            "seed": self._seed,
            "settings": self._identity,
        }
        self.workers.first(lambda: self._folder.add(summary, write))
        self._module._left_at = (self._seed, self.steps()) if stage is Stage.EPOCH else None

    def saved_stage(self) -> Stage | None:
        return Stage(self.saved.summary["after"]) if self.saved else None

    def saved_restart(self) -> int:
        return int(self.saved.summary["restart"]) if self.saved else 0

    def has_caught_up(self) -> bool:
        """Whether the batch just trained is the last one before the checkpoint."""
        return self.saved is not None and self.batch == self.saved.summary["batch"]

    def restore_in_epoch(self) -> None:
        """Undo the steps that were run again."""
        assert self.saved
        self.model.restore(self.saved.files, self._own["model"])
        kinds, values = self._own["metric"]
        if kinds == attributes.classes(self._metric):
            attributes.write(self._metric, values)
        generators.set_states(self._own["generators"][0])

    def go_on(self) -> None:
        """From here on, the job is where it was."""
        if self.saved_stage() in (Stage.BATCH_CALLBACKS, Stage.EPOCH_CALLBACKS):
            generators.set_states(self._own["generators"][1])
        self.saved, self._own = None, {}

    def _resume(self, saved: Checkpoint) -> None:
        states = pickle.loads(saved.files[_WORKERS])
        own = self._own = states[self.workers.rank % len(states)]
        self.workers.each(lambda: self._check(saved, len(states)))
        self._seed, self._identity = saved.summary["seed"], saved.summary["settings"]
        log = self._module.logger.info
        if self._module._left_at == (self._seed, saved.summary["steps"]):
            # This module saved it in its last fit, and may have been given a new learning rate.
            self.order.epochs = own["order"]["epochs"]
        elif self.epoch >= self._last_epoch:
            self.model.restore(saved.files, own["model"])
            log("%s has %d epochs already", saved.path, self.epoch)
        else:
            self.model.restore(saved.files, own["model"])
            log(
                "Epoch[%d] Batch [%d] Resuming from %s",
                self.epoch,
                saved.summary["batch"],
                saved.path,
            )
            self._saved_order = own["order"]
        self._module._left_at = None
        if self.saved_stage() is Stage.EPOCH:
            self.go_on()

    def _check(self, saved: Checkpoint, saved_workers: int) -> None:
        found = identity.differences(self._identity, saved.summary["settings"])
        found += identity.differences(self._data, self._own["data"])
        try:
            self.order.check(self._own["order"], self.workers.count, saved_workers)
        except ValueError as error:
            found.insert(0, str(error).partition(". ")[0].rstrip("."))
        if found:
            raise self._refusal("; ".join(found) + ".")

    def _metric_state(self) -> tuple[list[str], dict[str, Any]]:
        return attributes.classes(self._metric), attributes.read(self._metric)

    def _refusal(self, why: str) -> ValueError:
        return ValueError(
            f"the checkpoint in {self._folder.path} is from another job: {why} Run the job as it "
            "was, or give this one a checkpoint folder of its own."
        )
