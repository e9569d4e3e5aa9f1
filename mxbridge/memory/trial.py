"""Measures what a layout's executors take, and estimates it for the sizes between the trials.

MXNet's static plan leaves out operators' scratch and the pool's rounding, so only a run can tell.
A trial runs a real batch's first rows through all the stages, so no operator gets made-up values.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import random
from typing import Hashable, Iterator, Mapping, NamedTuple

import mxnet as mx
import numpy as np

from ..slicing import gpu
from ..slicing.binding import Binding, Replica, Workspace
from ..slicing.gradients import like
from ..slicing.layout import Layout
from ..slicing.network import making_custom_operators
from ..slicing.rows import Held
from ..slicing.step import Step
from .meters import Meter, measured

#: No graph has taken more than this many times its footprint, weights' scratch aside.
AT_MOST = 8
# Room for the profiler's rounding, for a metric's arrays, and for sizes between the trials'.
_MARGIN, _BEYOND = 1.05, 1.12


class Reading(NamedTuple):
    """The bytes that one device's executors take."""

    #: The sum of the layout's ``footprint``, in which the others are about linear.
    footprint: int
    #: What goes when the executors do.
    own: int
    #: Of that, what no other executor can share, such as an RNN's reserve.
    private: int = 0
    #: The temporary space. MXNet never gives that back.
    lasting: int = 0
    #: The temporary space of a CPU context, which lies on ``cpu(0)`` and is not in the total.
    on_host: int = 0

    @property
    def total(self) -> int:
        return self.own + self.lasting


def footprint(layout: Layout, device: int, ctx: mx.Context | None = None) -> np.ndarray:
    """The size of each array that a device's executors have at once, largest first.

    The executors take less, because they reuse arrays, or more, because operators have scratch.
    With ``ctx``, the sizes are rounded up as its pool does.
    """
    program, graph = layout.program, layout.program.graph
    kept: list[int] = []
    in_turn: list[list[int]] = []
    for stage in program.stages:
        runs = [each.rows for each in layout.runs_of(stage) if each.device == device]
        sizes = program.sizes_of(stage)
        for rows in runs if stage.keeps else sorted(runs)[-1:]:
            rows = layout.filled if stage.whole and layout.filled else rows
            own = [gpu.taken(max(1, size * rows // graph.rows), ctx or mx.cpu()) for size in sizes]
            kept.extend(own) if stage.keeps else in_turn.append(own)
    largest = [max(each) for each in itertools.zip_longest(*in_turn, fillvalue=0)]
    return np.array(sorted(kept + largest, reverse=True), np.int64)


class Curve:
    """The readings for one way to run one network, whatever its inputs' sizes and its module.

    :param error: By how many bytes a reading may be off, either way.
    """

    def __init__(self, error: int) -> None:
        self.readings: list[Reading] = []
        self._error = error

    @property
    def top(self) -> int:
        """The largest footprint that has been measured."""
        return self.readings[-1].footprint if self.readings else 0

    def has(self, size: int) -> bool:
        return any(reading.footprint == size for reading in self.readings)

    def add(self, reading: Reading) -> None:
        bisect.insort(self.readings, reading)

    def estimate(self, size: int, least: bool = False) -> Reading:
        """Memory is convex in the rows, so a line between two readings errs on the safe side.

        Beyond the readings their errors grow too. They count against the size, or with ``least``
        in its favour.
        """
        high = next((each for each in self.readings if each.footprint >= size), self.readings[-1])
        # Two close readings would give a poor slope for going beyond them.
        below = high.footprint - 1 if size <= high.footprint else high.footprint // 2
        lower = [each for each in self.readings if each.footprint <= below]
        beyond = max(0, size - high.footprint) * (not least)
        if lower:
            low = lower[-1]
            along = (size - low.footprint) / (high.footprint - low.footprint)
            found = [a + (b - a) * along if b > a else b for a, b in zip(low[1:], high[1:])]
            found[0] += 2 * self._error * max(0, along - 1) * (-1 if least else 1)
        else:
            growth = min(high.total / high.footprint, AT_MOST) * beyond
            found = [part * (1 + growth / max(high.total, 1)) for part in high[1:]]
        margin = _MARGIN if size <= high.footprint else _BEYOND
        estimate = Reading(size, *(int(part * margin) for part in found))
        # The temporary space that was there already may hide how this network's grows.
        hidden = high.lasting + min(high.lasting / high.footprint, AT_MOST) * beyond
        return estimate._replace(lasting=int(max(found[2], hidden) if beyond else found[2]))


#: By the network's outline, the way and the kind of device.
CURVES: dict[Hashable, Curve] = {}


def try_out(
    layout: Layout,
    ctx: mx.Context,
    own: Replica | None,
    inputs: Mapping[str, Held],
    is_train: bool,
    room: float,
) -> Reading | None:
    """Run a layout for one device. None if MXNet's own static plan shows that it can't fit.

    :param own: The model's arrays, which stay as they are. Without them, the weights are zeros.
    """
    size = int(footprint(layout, 0, ctx).sum())

    def work(meter: Meter, on: mx.Context) -> Reading | None:
        with _replica_on(on, own, layout) as replica:
            before, host, workspace = meter.held(), meter.on_host(), Workspace()
            binding = Binding(layout, [replica], workspace)
            if binding.static_bytes() > room:
                return None
            _exercise(binding, inputs, is_train)
            total = meter.peak() - before + (gpu.PAGE + _tuning_bytes(layout)) * gpu.is_gpu(on)
            whole = meter.held()
            del binding
            private = whole - meter.held()
            del workspace
            lasting = max(0, meter.held() - before)
            # Each new executor takes the next of these buffers, and none ever shrinks.
            on_host = max(0, meter.on_host() - host) * int(os.environ.get("MXNET_CPU_TEMP_COPY", 4))
            return Reading(size, total - lasting, private, lasting, on_host)

    return measured(ctx, work)


def _tuning_bytes(layout: Layout) -> int:
    """To tune a Deconvolution, cuDNN briefly takes its arrays a second time, outside the pool."""
    graph, sizes = layout.program.graph, [0]
    for stage in layout.program.stages:
        rows = layout.filled if stage.whole and layout.filled else layout.slices[0].rows
        for number in (n for n in stage.nodes if graph.nodes[n].op == "Deconvolution"):
            data, weight = map(graph.bytes_of, graph.nodes[number].inputs[:2])
            sizes.append(weight + (data + graph.bytes_of((number, 0))) * rows // graph.rows)
    return max(sizes)


def _exercise(binding: Binding, inputs: Mapping[str, Held], is_train: bool) -> None:
    layout = binding.layout
    learns = layout.program.last_learning >= 0
    # Some buffers appear only in prediction, or only in the training pass after it.
    for mode in [True, False, True] if layout.direct and learns else [is_train]:
        step = Step(binding, inputs, mode)
        outputs = dict(enumerate(map(step.output, range(len(binding.graph.network.outputs)))))
        if learns and mode == is_train:
            step.backward(outputs)
    mx.nd.waitall()


@contextlib.contextmanager
def _replica_on(ctx: mx.Context, own: Replica | None, layout: Layout) -> Iterator[Replica]:
    """On a GPU, a trial uses the model's weights and gradients, since copies might not fit."""
    graph, requests = layout.program.graph, layout.program.requests
    states = set(graph.network.auxiliary)
    if own is None or own.ctx.device_type != ctx.device_type:
        weights = {n: mx.nd.zeros(s, ctx, graph.type_of(n)) for n, s in graph.weights.items()}
    else:
        shared = gpu.is_gpu(ctx)
        weights = {
            n: a if shared and n not in states else a.copyto(ctx) for n, a in own.weights.items()
        }
    borrowed = own.gradients if own and gpu.is_gpu(ctx) else {}
    gradients = {
        n: borrowed[n] if n in borrowed else like(weights[n]) for n in weights if n in requests
    }
    saved = [(array, array.copyto(mx.cpu())) for array in borrowed.values()]
    draws = np.random.get_state(), random.getstate()  # A Custom operator may draw from these.
    try:
        with making_custom_operators():
            yield Replica(ctx, weights, gradients)
    finally:
        np.random.set_state(draws[0])
        random.setstate(draws[1])
        for array, old in saved:
            old.copyto(array)
        mx.nd.waitall()
