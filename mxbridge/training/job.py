"""What a module shares with its executor group, and a BucketingModule with all its buckets."""

from __future__ import annotations

import warnings
from typing import Callable, Sequence

from mxnet.io import DataDesc

from ..memory.budget import Account, Budget
from ..memory.slicer import Options
from ..slicing.binding import Binding
from ..slicing.call import MEAN, SUM, Rows
from ..slicing.layout import Layout
from ..slicing.network import describe, inputs_of, takes_statistics

BATCH_NORM_WARNING = (
    "BatchNorm takes its statistics from each slice, not from the whole batch, so training differs "
    "from an unsliced run. Keep the slices large, or set use_global_stats=True."
)


class Job:
    """``as_stock`` leaves out every correction, so that only the memory differs from stock's."""

    def __init__(self, options: Options, as_stock: bool = False) -> None:
        self.options, self.as_stock = options, as_stock
        self.budget = Budget(options.devices, options.memory_limit)
        self.account = Account()
        #: The data and the labels that the iterator being read declares, if one is.
        self.declared: tuple[Sequence[DataDesc], Sequence[DataDesc]] = (), ()
        #: The backward pass follows at once, so nobody can refill the batch before it.
        self.at_once = False
        #: The launcher's ``predict`` is running, which would gather all outputs on a device.
        self.gathering = False
        #: A number that differs from step to step.
        self.salt = 0
        #: Told of each binding when it first runs.
        self.watcher: Callable[[Binding, int | None], None] | None = None
        self._warned: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    def before_forward(self, binding: Binding) -> None:
        """Warn where a cut doesn't do what the user would think."""
        layout, program = binding.layout, binding.layout.program
        if self.watcher:
            self.watcher(binding, self.budget.limit)
        if len(layout.slices) == 1:
            return
        if "RNN" in program.graph.network.operators:
            self._check_time_axis(layout)
        head, trunk, weights = program.head, program.trunk, program.graph.weights.keys()
        useless = head and weights & head.variables and not (trunk and weights & trunk.variables)
        if useless and len(layout.rounds) > 1:
            self.warn(
                "head",
                f"Slices save little here: from {describe(program.start)} on, the network needs "
                "all its rows at once. If that operator has the batch size written into it, "
                "write -1 or 0 there. If the rows are not on axis 0, give each input a layout.",
            )

    def before_backward(self, binding: Binding, rows: int) -> None:
        """Warn where the step differs from one device's step on these real rows."""
        layout, trunk = binding.layout, binding.layout.program.trunk
        if len(layout.rounds) > 1 and trunk and any(map(takes_statistics, trunk.nodes.values())):
            self.warn("BatchNorm", BATCH_NORM_WARNING)
        if (size := sum(layout.shares.counts)) > rows:
            why = (
                "SyncBatchNorm needs a row on every device"
                if trunk and trunk.synchronized and not layout.shares.block
                else f"The symbol takes only {binding.graph.rows} rows at a time"
            )
            self.warn(
                "filler",
                f"{why}, so {rows} rows are filled to {size} with rows that count in the gradient. "
                "Discard the last batch, or write -1 or 0 for the batch size in any shapes.",
            )
        if self.options.scope is None and len(layout.shares.counts) > 1:
            self._check_scope(layout)

    def _check_scope(self, layout: Layout) -> None:
        trace, count = layout.program.views.by_shape, len(layout.shares.counts)
        if trace.declares_means():
            self.warn(
                "scope",
                "The loss is a mean, which mxbridge takes over the whole batch. Stock Module takes "
                f"it on each of the {count} devices and adds them, for a step {count} times as "
                "large. Pass loss_scope='device' to keep a learning rate that was tuned for stock, "
                "or loss_scope='batch' to keep this step.",
            )
        elif trace.loss_kinds() - {SUM} or trace.mixes_rows():
            what = "a mean" if trace.loss_kinds() == {MEAN} else "neither a sum nor a mean"
            self.warn(
                "scope",
                f"The loss is {what} over rows, so each device computes its own, as in stock "
                "Module. Pass loss_scope='batch' to take one device's step on any number of "
                "devices, or loss_scope='device' to keep this step.",
            )

    def _check_time_axis(self, layout: Layout) -> None:
        trace = layout.program.views.by_shape
        for node in trace.graph.nodes:
            if node["op"] == "RNN" and trace.values[inputs_of(node)[0]].rows == Rows(0):
                cut = len(layout.spans or layout.slices) > 1
                self.warn(
                    "time",
                    f"The batch's rows reach {describe(node)} as its time axis, so "
                    f"{'each device gets a part of every sequence' if cut else 'it is not sliced'}"
                    ". If the inputs are time-major, give each a layout such as 'TNC'.",
                )
