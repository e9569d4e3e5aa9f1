"""What a module shares with its executor group, and a BucketingModule with all its buckets."""

from __future__ import annotations

import warnings
from typing import Callable

from ..memory.budget import Account, Budget
from ..memory.slicer import Options
from ..slicing.binding import Binding
from ..slicing.call import Rows
from ..slicing.layout import Layout
from ..slicing.network import describe, inputs_of, takes_statistics

BATCH_NORM_WARNING = (
    "BatchNorm takes its statistics from each slice, not from the whole batch, so training differs "
    "from an unsliced run. Keep the slices large, or set use_global_stats=True."
)
# A result goes to its device, as in stock, if it takes at most this part of the memory limit.
_SMALL = 0.02


class Job:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.budget = Budget(options.devices, options.memory_limit)
        self.account = Account()
        #: The backward pass follows at once, so nobody can refill the batch before it.
        self.at_once = False
        #: A number that differs from step to step.
        self.salt = 0
        #: Told of each binding when it first runs.
        self.watcher: Callable[[Binding, int | None], None] | None = None
        self._warned: set[str] = set()

    def has_room_for(self, size: int) -> bool:
        """Whether a result of ``size`` bytes may lie on a device."""
        return not self.budget.limit or size <= self.budget.limit * _SMALL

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
