"""The part of both module classes that saves a job and goes on from there."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..checks import whole
from . import stock
from .checkpoint.optimizer import append_counts, load_counts, optimizer_of
from .checkpoint.run import Run
from .reading import Reader
from .sources import Opened


class Resumable(Reader):
    """Stands between a module class and the loops of :class:`Reader`."""

    #: While ``fit`` runs: its ``checkpoint`` and ``checkpoint_every``, and what saves them.
    _checkpoints: tuple[Any, int | None] = None, None
    _run: Run | None = None
    #: Names the checkpoint that this module saved at the end of its last epoch.
    _left_at: Any = None
    _told_first_update = False

    def fit(
        self,
        *args: Any,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Stock ``fit``, over any source. Without labels, the default metric is the loss.

        :param checkpoint: A folder in which to save the job at each epoch's end and on SIGTERM.
            If it holds a checkpoint, the job goes on from there.
        :param checkpoint_every: Also save after every so many batches.
        """
        if checkpoint is not None and not (
            isinstance(checkpoint, (str, os.PathLike)) and checkpoint
        ):
            raise TypeError(f"checkpoint is the path of a folder, not {checkpoint!r}.")
        if checkpoint is not None and self._job.as_stock:
            raise TypeError("mx.mod.Module's fit takes no checkpoint. Use mxbridge.Module.")
        if checkpoint_every is not None:
            checkpoint_every = whole("checkpoint_every", checkpoint_every, 1)
            if checkpoint is None:
                raise ValueError("checkpoint_every needs a folder to save in. Pass checkpoint too.")
        outer = self._checkpoints, self._run
        self._checkpoints, self._run = (checkpoint, checkpoint_every), None
        try:
            super().fit(*args, **kwargs)
        finally:
            self._checkpoints, self._run = outer

    def _fit_opened(self, train: Opened, options: dict[str, Any]) -> None:
        if self._checkpoints[0] is None:
            self._left_at = None
            super()._fit_opened(train, options)
            return
        with Run(self, train, options, *self._checkpoints) as self._run:
            super()._fit_opened(train, self._run.options())

    def _ready_to_fit(self) -> None:
        super()._ready_to_fit()
        if self._run is not None:
            self._run.record.start()

    def _default(self) -> Any:
        """The Module that holds the weights: this one, or the default bucket's."""
        return self._buckets[self._default_bucket_key] if hasattr(self, "_buckets") else self

    def init_optimizer(
        self,
        kvstore: Any = "local",
        optimizer: Any = "sgd",
        optimizer_params: Any = (("learning_rate", 0.01),),
        force_init: bool = False,
    ) -> None:
        # The optimizer can't show a begin_num_update of 0 that was asked for.
        self._told_first_update = "begin_num_update" in dict(optimizer_params or ())
        super().init_optimizer(kvstore, optimizer, optimizer_params, force_init)

    def save_optimizer_states(self, fname: str) -> None:
        """Stock's file, with the update counts that a schedule and Adam depend on."""
        stock.Module.save_optimizer_states(self._default(), fname)
        if not self._job.as_stock:
            append_counts(self._default(), fname)

    def load_optimizer_states(self, fname: str) -> None:
        """With the update counts, if the file has them and ``begin_num_update`` wasn't set."""
        module = self._default()
        stock.Module.load_optimizer_states(module, fname)
        told = self._told_first_update or optimizer_of(module).begin_num_update
        if not told and not self._job.as_stock:
            load_counts(module, Path(fname).read_bytes())
