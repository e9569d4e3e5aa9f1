"""The executors for one layout of a batch, and the memory that all of a model's executors share."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any, Callable, Counter, Hashable, Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet.executor import Executor
from mxnet.ndarray import NDArray

from . import gpu, totals
from .gradients import CAN_ADD, Gradients, like, overwritten
from .layout import Layout, Slice
from .network import Entry, Shape
from .stages import Stage
from .symbols import StageSymbol

_STORAGE = {"1": "row_sparse", "2": "csr"}


@dataclass(eq=False)
class Replica:
    """One device's copy of a model's arrays."""

    ctx: mx.Context
    #: The parameters and the auxiliary states.
    weights: dict[str, NDArray]
    gradients: dict[str, NDArray]
    #: Inputs that keep their values from batch to batch, with the rows of this device's share.
    states: dict[str, NDArray] = field(default_factory=dict)
    group2ctx: Mapping[str, mx.Context] | None = None

    def __post_init__(self) -> None:
        self._hook: tuple[Callable[..., Any], bool] | None = None
        self._executors: weakref.WeakSet[Executor] = weakref.WeakSet()

    def adopt(self, executor: Executor) -> None:
        """Make a hook on one executor hold for all, as stock's holds after a reshape."""
        self._executors.add(executor)
        executor.set_monitor_callback = self.set_hook
        if self._hook:
            Executor.set_monitor_callback(executor, *self._hook)

    def set_hook(self, callback: Callable[..., Any], monitor_all: bool = False) -> None:
        self._hook = callback, monitor_all
        for executor in self._executors:
            Executor.set_monitor_callback(executor, callback, monitor_all)


class Slot(NamedTuple):
    """An array that an executor is bound to."""

    key: Hashable
    shape: Shape
    ctx: mx.Context
    dtype: np.dtype


class Workspace:
    """Memory that executors of any stage and any shape take turns in, as stock's buckets do.

    MXNet's allocator for a GPU reuses only arrays of the same size, so a step allocates nothing.
    """

    def __init__(self) -> None:
        self._pools: dict[Hashable, Executor] = {}
        self._buffers: dict[Hashable, NDArray] = {}
        self._spare: dict[Hashable, list[NDArray]] = collections.defaultdict(list)
        #: The bytes that arrays between stages may take on each device, and that they have taken.
        self.room: Counter[mx.Context] = collections.Counter()
        self.lent: Counter[mx.Context] = collections.Counter()

    def pool(self, key: Hashable, ctx: mx.Context) -> Executor:
        """An executor that never runs. Those bound to share it leave their activations with it."""
        if key not in self._pools:
            self._pools[key] = mx.sym.var("pool").bind(ctx, [mx.nd.empty(1, ctx)], grad_req="null")
        return self._pools[key]

    def buffer(self, slot: Slot) -> NDArray:
        """An array in the same memory as all others of its key. Ask for the largest first."""
        key, size = (slot.key, slot.ctx, slot.dtype), math.prod(slot.shape)
        if key not in self._buffers or self._buffers[key].size < size:
            self._buffers[key] = mx.nd.empty(slot.shape, slot.ctx, slot.dtype)
        return _view(self._buffers[key], slot.shape)

    def lend(self, owner: object, shape: Shape, ctx: mx.Context, dtype: np.dtype) -> NDArray:
        """An array for as long as ``owner`` lives: on ``ctx`` if it has room, or on the host."""
        size = math.prod(shape)
        host = mx.cpu_pinned(ctx.device_id) if gpu.is_gpu(ctx) else mx.cpu()
        for place in ctx, host:
            spare = self._spare[place, dtype]
            fitting = [(each.size, n) for n, each in enumerate(spare) if each.size >= size]
            needed = gpu.taken(size * dtype.itemsize, place)
            if fitting or place is host or self.lent[place] + needed <= self.room[place]:
                break
        self.lent[place] += 0 if fitting else needed
        flat = spare.pop(min(fitting)[1]) if fitting else mx.nd.empty(size, place, dtype)
        weakref.finalize(owner, spare.append, flat).atexit = False
        return _view(flat, shape)


class Run:
    """One executor of a stage, on a replica's weights and gradients.

    It is made in two steps, so that the arrays which runs share can be sized for the largest.
    """

    def __init__(self, stage: Stage, made: StageSymbol, replica: Replica, lane: Hashable) -> None:
        self.stage, self.made, self._replica, self.lane = stage, made, replica, lane
        #: The arrays that a step has to fill, and the gradients that it gets for them.
        self.inputs: dict[str, NDArray] = {}
        self.input_gradients: dict[str, NDArray] = {}
        # Copies to and from the host go through second arrays, beside the next slice's work.
        self._docks_in: dict[Hashable, NDArray] = {}
        self._docks_out: dict[Hashable, NDArray] = {}

    def slots(self, layout: Layout) -> Iterator[tuple[dict[Any, NDArray], Hashable, Slot]]:
        """Each array that it needs of the workspace, with the dict and the name to put it under."""
        made, graph, replica = self.made, layout.program.graph, self._replica
        learns = {made.name_of(e): e for e in self.stage.learns if made.backward}
        roles: list[tuple[dict[Any, NDArray], Mapping[Any, Entry]]] = [
            (self.inputs, made.inputs),
            (self.input_gradients, learns),
        ]
        if gpu.is_gpu(replica.ctx) and not self.stage.keeps:
            written = {e: e for e in self.stage.writes if made.forward}
            roles += [(self._docks_in, made.inputs), (self._docks_out, {**written, **learns})]
        for role, (arrays, entries) in enumerate(roles):
            by_size = sorted(entries, key=lambda name: -graph.bytes_of(entries[name]))
            for rank, name in enumerate(by_size):
                entry, shape = entries[name], made.shape_of(entries[name])
                node = graph.nodes[entry[0]]
                own = node.attrs if node.name == name else {}
                ctx = (replica.group2ctx or {}).get(own.get("__ctx_group__", ""), replica.ctx)
                stype = _STORAGE.get(own.get("__storage_type__", ""))
                state = replica.states.get(name, replica.weights.get(name))
                if arrays is self.inputs and stype:
                    arrays[name] = mx.nd.zeros(shape, ctx, graph.types[entry], stype)
                elif not (layout.direct and state is not None and state.shape == shape):
                    key = self.lane, role, name if layout.direct else rank
                    yield arrays, name, Slot(key, shape, ctx, graph.types[entry])

    def bind(self, binding: Binding, device: int) -> None:
        layout, replica, nodes = binding.layout, self._replica, binding.graph.nodes
        arguments, program = self.made.symbol.list_arguments(), layout.program
        learning = {nodes[n].name for n in self.stage.backward}
        for number in self.stage.backward & program.totals.keys():
            learning.update(totals.name_of(number, each) for each in ("gamma", "beta"))
        learning &= binding.gradients[device].keys() if self.made.backward else set()
        gradients = {n: binding.gradients[device][n] for n in arguments if n in learning}
        requests = {n: program.requests[n] if layout.direct else "add" for n in gradients}
        unable = overwritten(binding.graph.network, self.stage.nodes)
        unable.update(n for n, a in gradients.items() if a.stype != "default" or a.dtype == np.half)
        by_hand = [n for n in gradients if requests[n] == "add" and (n in unable or not CAN_ADD)]
        terms = [binding.term(device, name) for name in by_hand]
        masters = [binding.masters[device].get(name) for name in by_hand]
        self._sums = Gradients(gradients[name] for name in by_hand).adding(terms, masters)
        requests.update(dict.fromkeys([*by_hand, *self.input_gradients], "write"))
        written = {**gradients, **dict(zip(by_hand, terms)), **self.input_gradients}

        # Without a gradient, MKLDNN would fold the weights into copies that no update reaches.
        as_in_stock = layout.direct and (requests or not replica.gradients)
        arrays = {**binding.arrays[device], **replica.states, **self.inputs}
        pool = binding.workspace.pool(self.lane, replica.ctx)
        with environment(MXNET_SUBGRAPH_BACKEND=None if as_in_stock else "NONE"):
            self.executor: Executor = self.made.symbol.bind(
                replica.ctx, arrays, written, requests, arrays, replica.group2ctx, pool
            )
        #: The executor's own attribute is the user's to change.
        self.outputs: list[NDArray] = list(self.executor.outputs)
        if by_hand:  # Whoever reads or zeroes an executor's gradients means the sums.
            self.executor.grad_arrays = list(map({**written, **gradients}.get, arguments))
        replica.adopt(self.executor)

    def load(self, name: str, array: NDArray) -> None:
        target = self.inputs[name]
        if name in self._docks_in and array.context != target.context and type(array) is NDArray:
            mx.nd.identity(array.copyto(self._docks_in[name]), out=target)
        else:
            array.copyto(target)

    def unloaded(self, name: Hashable, array: NDArray) -> NDArray:
        """The array from which to copy one of the executor's results."""
        dock = self._docks_out.get(name)
        if dock is None or dock.context != array.context:
            return array
        return mx.nd.identity(array, out=dock)

    def backward(self, heads: Sequence[NDArray], is_train: bool) -> None:
        self.executor.backward(list(heads), is_train)
        for add in self._sums:
            add()


class Binding:
    """All the executors of a layout. Those that keep activations use the memory of ``lane``."""

    def __init__(
        self, layout: Layout, replicas: Sequence[Replica], workspace: Workspace, lane: int = 0
    ) -> None:
        self.layout, self.replicas, self.workspace, self.lane = layout, replicas, workspace, lane
        program = layout.program
        self.graph = graph = program.graph
        self.mirrors = layout.recomputes or graph.network.has_recomputed_nodes
        #: MXNet's generators are per thread, and an executor keeps those of the one that bound it.
        self.thread = threading.get_ident()
        on_cpus = not gpu.is_gpu(replicas[0].ctx) and len(layout.shares) > 1
        #: SyncBatchNorm will block a CPU context's thread until the other contexts reach it.
        self.synchronized = on_cpus and any(node.is_synchronized for node in graph.nodes)
        #: Stands for the step whose sums over the rows are in ``arrays``.
        self.filled_by: object = None
        #: Each device's weights and gradients, with the stand-ins for sums over the rows.
        self.arrays = [dict(replica.weights) for replica in replicas]
        self.gradients = [
            {name: array for name, array in replica.gradients.items() if name in program.requests}
            for replica in replicas
        ]
        #: For each device, the float32 sums of float16 gradients.
        self.masters: list[dict[str, NDArray]] = [{} for _ in replicas]
        for share in layout.shares:
            self._add_stand_ins(share.device)
        self.runs = self._make_runs()
        as_in_stock = layout.direct and program.requests
        with fusion(self.mirrors), contextlib.nullcontext() if as_in_stock else _quietly():
            self._bind_all()

    @functools.cached_property
    def fresh(self) -> Gradients:
        """The gradients to zero before a backward pass, because the executors add to them."""
        requests, idle = self.layout.program.requests, len(self.layout.shares) * self.layout.direct
        return Gradients(
            array
            for own in self.gradients[idle:]
            for name, array in own.items()
            if requests.get(name, "write") == "write"
        )

    def static_bytes(self) -> int:
        """At least what the first device needs, by MXNet's own plans. Nothing is allocated yet."""
        pools: dict[Hashable, int] = {}
        for run in set(self.runs.values()):
            planned = int(run.executor.debug_str().split("\n")[-3].split()[1]) << 20
            planned += sum(each.size * each.dtype().itemsize for each in run.inputs.values())
            pools[run.lane] = max(planned, pools.get(run.lane, 0))
        return sum(pools.values())

    def term(self, device: int, name: str) -> NDArray:
        """Where an executor writes a gradient that it can't be trusted to add."""
        total = self.gradients[device][name]
        if total.stype != "default":
            return like(total)
        slot = Slot((device, "term", name), total.shape, total.context, np.dtype(total.dtype))
        if total.dtype == np.float16:
            self.masters[device][name] = self.workspace.buffer(slot._replace(dtype=np.dtype("f4")))
        return self.workspace.buffer(slot)

    def _add_stand_ins(self, device: int) -> None:
        replica, graph = self.replicas[device], self.graph
        for number in self.layout.program.totals:
            beside = replica.weights.get(graph.network.names_read(graph.nodes[number])[-1])
            ctx = replica.ctx if beside is None else beside.context
            for name, (shape, dtype) in totals.arrays_of(graph, number).items():
                self.arrays[device][name] = mx.nd.ones(shape, ctx, dtype)
                if name.endswith(("gamma", "beta")):
                    self.gradients[device][name] = mx.nd.zeros(shape, ctx, dtype)

    def _make_runs(self) -> dict[tuple[Stage, Slice, bool], Run]:
        """The run for each stage, its rows, and whether the pass is the backward one."""
        layout, program, runs = self.layout, self.layout.program, {}
        symbol = functools.lru_cache(None)(functools.partial(StageSymbol, layout))
        run = functools.lru_cache(None)(
            lambda stage, made, device, own: Run(stage, made, self.replicas[device], (device, own))
        )
        for index, stage in enumerate(program.stages):
            # One executor serves both passes where it can't cost more, or must repeat its draws.
            both = stage.keeps or stage.draws or index == program.last_learning
            for rows in layout.runs_of(stage):
                span = layout.span_of(rows)
                size = (stage.whole and layout.filled) or rows.rows
                lane = self.lane, index, layout.spans.index(span) - rows.device
                own = lane if stage.keeps and (any(lane) or not layout.direct) else None
                for backward in (False, True) if stage.backward else (False,):
                    passes = both or not backward, both or backward
                    made = symbol(stage, size, span.rows, layout.means_over[rows.device], *passes)
                    runs[stage, rows, backward] = run(stage, made, rows.device, own)
        return runs

    def _bind_all(self) -> None:
        """The largest first, so that the others fit in its memory."""
        runs = {run: rows for (_, rows, _), run in self.runs.items()}
        slots = [each for run in runs for each in run.slots(self.layout)]
        for arrays, name, slot in sorted(slots, key=lambda each: -math.prod(each[2].shape)):
            arrays[name] = self.workspace.buffer(slot)
        program = self.layout.program
        largest = {s: max(program.sizes_of(s), default=0) for s in program.stages}
        for run in sorted(runs, key=lambda r: (-largest[r.stage] * runs[r].rows, -r.made.backward)):
            run.bind(self, runs[run].device)


def fusion(mirrors: bool) -> contextlib.AbstractContextManager[None]:
    """The context in which to bind. A GPU's operator fusion fails on most recomputed graphs."""
    return environment(MXNET_USE_FUSION="0" if mirrors else None)


@contextlib.contextmanager
def environment(**settings: str | None) -> Iterator[None]:
    """Set the variables that aren't None for a while. MXNet reads these anew at each bind."""
    before = {name: os.environ.get(name) for name, value in settings.items() if value is not None}
    os.environ.update({name: str(settings[name]) for name in before})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Keep from standard error the line that MXNet writes at each bind, and nothing else."""
    with tempfile.TemporaryFile() as file, open(os.dup(2), "wb") as stderr:
        os.dup2(file.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            file.seek(0)
            stderr.writelines(line for line in file if b"ubgraph backend" not in line)


def _view(array: NDArray, shape: Shape) -> NDArray:
    """MKLDNN's Deconvolution crashes on a weight's gradient that is a view, so none is needless."""
    if array.shape == shape:
        return array
    return array.reshape(-1)._slice(0, math.prod(shape)).reshape(shape)
