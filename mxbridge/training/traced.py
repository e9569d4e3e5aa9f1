"""Gluon code as a graph, whose steps are planned and run on the parameters' own arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import itertools
import operator
import random
import sys
import threading
import weakref
from types import CodeType, FunctionType
from typing import Any, Callable, Collection, Hashable, Iterator, Mapping, NamedTuple, Sequence

import mxnet as mx
import numpy as np
from mxnet import autograd
from mxnet.gluon import Block, Parameter, SymbolBlock, rnn
from mxnet.gluon.block import _regroup
from mxnet.io import DataDesc
from mxnet.ndarray import NDArray
from mxnet.symbol import Symbol

from ..batch.record import map_fields
from ..memory.ledger import Account
from ..memory.planner import Options, Planner
from ..memory.updates import Updates
from ..slicing.binding import Replica
from ..slicing.graph import count_rows
from ..slicing.layout import Form, Slice
from ..slicing.network import Network
from ..slicing.rows import Held
from ..slicing.rules import Rows
from ..slicing.step import Step
from ..slicing.tracing import trace_of

_MOST_PLANNERS, _SALTS, _ADAM = 8, itertools.count(), mx.optimizer.Adam()
_KINDS = {"nd", "ndarray", "NDArray", "sym", "symbol", "Symbol"}
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"


class Untraceable(Exception):
    """The code can't be turned into a graph, for the reason given."""


class _Tracing(threading.local):
    #: While code is traced, the blocks that it has called. Each has its ``vars``, lists and dicts,
    #: with copies from before the call.
    blocks: dict[Block, list[tuple[Any, Any]]] | None = None


TRACING = _Tracing()


def visit(block: Block, is_outermost: bool = False) -> Block:
    """Note that the code being traced calls this block."""
    assert TRACING.blocks is not None
    if not is_outermost and (block._forward_hooks or block._forward_pre_hooks):
        raise Untraceable(f"{block.name} has a hook")
    if not has_graph(block):
        methods = [getattr(type(block), name, None) for name in ("forward", "hybrid_forward")]
        check_branches(block.name, methods, vars(block), *map(vars, type(block).__mro__))
    holders = [each for each in (vars(block), *vars(block).values()) if type(each) in (list, dict)]
    TRACING.blocks.setdefault(block, [(each, each.copy()) for each in holders])
    return block


def check_branches(owner: str, functions: list[Any], *homes: Mapping[str, Any]) -> None:
    """Code such as ``if F is nd`` takes another branch in a trace, and no guard can see that.

    So this reads the names in the functions, and in those that the names lead to.
    """
    for function in (queue := [each for each in functions if type(each) is FunctionType]):
        code, scope = function.__code__, function.__globals__
        if _is_users(function) and any(scope.get(each) is not np for each in _kinds_in(code)):
            raise Untraceable(f"{owner} may treat arrays and symbols differently")
        found = (home[name] for home in (scope, *homes) for name in code.co_names if name in home)
        queue += {each for each in found if _is_users(each)}.difference(queue)


@functools.lru_cache(maxsize=256)
def _kinds_in(code: CodeType) -> list[Any]:
    """For each name of a kind of array that is used as a value, the name before its dot."""
    steps = [*dis.get_instructions(code)]
    return [
        before.argval if step.opname in _ATTRIBUTES else None
        for before, step, after in zip([steps[0], *steps], steps, steps[1:])
        if step.opcode in dis.hasname and step.argval in _KINDS and after.opname not in _ATTRIBUTES
    ]


def _is_users(function: object) -> bool:
    return type(function) is FunctionType and not str(function.__module__).startswith("mxnet.")


def _guard(owner: type, name: str, what: str, differs: Callable[..., bool]) -> None:
    """End a trace where the user's code calls a method that means something else on symbols."""

    def guarded(own: Any, *args: Any, **named: Any) -> Any:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        is_traced = TRACING.blocks is not None and package not in ("mxnet", "mxbridge")
        if is_traced and differs(own, *args):
            raise Untraceable(f"it {what.format(*args)}")
        return method(own, *args, **named)

    method = getattr(owner, name, object.__getattribute__)
    setattr(owner, name, guarded)


def _changes_mode(scope: Any) -> bool:
    return bool(scope._enter_train_mode or autograd.is_recording() or autograd.is_training())


def guard_symbols() -> None:
    _guard(autograd._RecordingStateScope, "__enter__", "changes autograd's mode", _changes_mode)
    for name in "__len__", "__getitem__", "__iter__":
        _guard(Symbol, name, "indexes an array", lambda own, *_: len(own.list_outputs()) == 1)
    # A symbol takes the second number for ``reverse``, and hasattr would hide a failed look-up.
    _guard(Symbol, "reshape", "gives reshape no tuple", lambda _, *sizes: len(sizes) > 1)
    _guard(Symbol, "__getattr__", "reads an array's {}", lambda _, name: hasattr(NDArray, name))


def has_graph(block: Block) -> bool:
    """Whether a call of the block runs a cached graph, and so calls no other block."""
    return isinstance(block, SymbolBlock) or getattr(block, "_active", False)


def map_arrays(function: Callable[[Any], Any], nest: Any, kind: Any = NDArray) -> Any:
    """The same nest of tuples, lists and dicts, with the function's result for each array."""
    return map_fields(lambda _, item: function(item) if isinstance(item, kind) else item, nest)


def arrays_in(nest: Any, kind: Any = NDArray) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, nest, kind)
    return found


@contextlib.contextmanager
def _or_untraceable() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        kind = "" if isinstance(error, Untraceable) else f"{type(error).__name__}: "
        raise Untraceable(kind + " ".join(str(error).split())[:100]) from error


@dataclasses.dataclass
class Traced:
    """One call of Gluon code, as a symbol."""

    symbol: Symbol
    inputs: dict[str, NDArray]
    #: In the order in which Gluon would initialize the deferred ones.
    params: list[Parameter]
    #: Gives the code's result from the symbol's outputs.
    rebuild: Callable[[list[NDArray]], Any]

    def __post_init__(self) -> None:
        symbol, names = self.symbol, set(self.symbol.list_inputs())
        self.inputs = {name: array for name, array in self.inputs.items() if name in names}
        self.params = [param for param in dict.fromkeys(self.params) if param.name in names]
        known = sorted([*self.inputs, *(param.name for param in self.params)])
        if not self.inputs or not known == sorted(names) == sorted(symbol.list_inputs()):
            raise Untraceable("it reads more than its inputs and uniquely named parameters")
        shapes = {name: array.shape for name, array in self.inputs.items()}
        shapes.update((param.name, param.shape) for param in self.params if param._data)
        found, outputs, states = symbol.infer_shape_partial(**shapes)
        if any(s is None or min(s, default=mx.is_np_shape()) < 1 for s in found + outputs):
            raise Untraceable("its shapes depend on its values")
        order = symbol.list_arguments() + symbol.list_auxiliary_states()
        self.shapes: dict[str, tuple[int, ...]] = dict(zip(order, found + states))

    @classmethod
    def of_block(cls, block: Block, args: Sequence[Any], undo: bool) -> Traced:
        """A hybridized block gives the graph that it has cached, as Gluon would run that one."""
        if not has_graph(block):
            return cls.of(lambda own: visit(block, True).forward(*own), args, undo)
        with _or_untraceable(), arrays_in(args)[0].context:
            if block._cached_op is None:
                block._build_cache(*args)  # It initializes parameters, and export() needs it.
            (variables, symbol), form = block._cached_graph, block._out_format
            inputs = {variable.name: array for variable, array in zip(variables, arrays_in(args))}
            params = list(block.collect_params().values())
            return cls(symbol.as_nd_ndarray(), inputs, params, lambda own: _regroup(own, form))

    @classmethod
    def of(cls, code: Callable[[Any], Any], args: Any, undo: bool = False) -> Traced:
        """``undo`` takes back the code's draws and its changes to blocks, as a failure does."""
        inputs: dict[str, NDArray] = {}

        def variable(array: NDArray) -> Symbol:
            name = f"input{len(inputs)}"
            inputs[name] = array
            return mx.sym.var(name).as_np_ndarray() if mx.util.is_np_array() else mx.sym.var(name)

        def rebuild(outputs: list[NDArray]) -> Any:
            queue = iter(outputs)
            return map_arrays(
                lambda s: [next(queue) for _ in s] if len(s) > 1 else next(queue), result, Symbol
            )

        draws, traced = (random.getstate(), np.random.get_state()), None
        blocks = TRACING.blocks = {}
        try:
            # A new name manager gives the same code the same names every time.
            with _or_untraceable(), mx.name.NameManager():
                given = arrays_in(symbols := map_arrays(variable, args), object)
                result = code(symbols)
                if [*map(id, given)] != [*map(id, arrays_in(symbols, object))]:
                    raise Untraceable("it writes into an argument")
                result = map_arrays(lambda s: s.as_nd_ndarray(), result, (Symbol, NDArray))
                # A cell's arrays last for one sequence.
                lasting = [vars(each) for each in blocks if not isinstance(each, rnn.RecurrentCell)]
                for name, value in itertools.chain(*map(dict.items, lasting)):
                    if name != "_cached_graph" and arrays_in(value, Symbol):
                        raise Untraceable(f"it keeps an array in the attribute {name}")
                params = [param for block in blocks for param in block.params.values()]
                traced = cls(
                    mx.sym.Group(arrays_in(result, (Symbol, NDArray))), inputs, params, rebuild
                )
            return traced
        finally:
            TRACING.blocks = None
            if undo or traced is None:
                random.setstate(draws[0])
                np.random.set_state(draws[1])
                for holder, old in itertools.chain(*blocks.values()):
                    holder.clear()
                    (holder.extend if type(holder) is list else holder.update)(old)


class Prepared(NamedTuple):
    """A traced call with its planner."""

    planner: Planner
    form: Form
    inputs: dict[str, Held]

    def step(self) -> Step:
        with mx.util.np_array(False), autograd.pause():
            return self.planner.step(self.form, self.inputs, next(_SALTS))


class GluonModel:
    """The planners for the graphs that one piece of Gluon code gives."""

    def __init__(self, options: Options, account: Account, optimizer: Any = None) -> None:
        self.options, self.account, self._optimizer = options, account, optimizer
        #: Each with the parameters' lists of arrays, which ``cast`` and ``reset_ctx`` replace.
        self._planners: dict[Hashable, tuple[Planner, list[Any]]] = {}

    def prepare(
        self,
        traced: Traced,
        request: str = "",
        learning: Collection[str] = (),
        axes: Sequence[int] = (),
        initialize: bool = True,
    ) -> Prepared:
        """Find the planner and the form of a call.

        :param request: A ``grad_req`` in place of the trained parameters' own.
        :param learning: The inputs that need a gradient.
        :param axes: Where each input has its rows. By default, wherever slices save most.
        :param initialize: Finish deferred initialization, as a step needs.
        """
        params, inputs = traced.params, {n: a.as_nd_ndarray() for n, a in traced.inputs.items()}
        for param in (param for param in params if initialize and param._deferred_init):
            param.shape = traced.shapes[param.name]
            param._finish_deferred_init()
        requests = {p.name: request or p.grad_req for p in params if p.grad_req != "null"}
        planner = self._planner(traced, {**requests, **dict.fromkeys(learning, "write")})
        if requests and self.account.memory_limit:
            self._plan_updates(traced, next(p for p in params if p.name in requests))

        def form_for(axes: Sequence[int]) -> Form:
            descs = [
                DataDesc(name, array.shape, array.dtype, "T" * axis + "N" if axis >= 0 else "C")
                for (name, array), axis in zip(inputs.items(), axes)
            ]
            graph = planner.graph(descs, {param.name: param.dtype for param in params})
            learns = autograd.is_recording() and planner.learns
            return Form(graph, count_rows(descs), autograd.is_training(), learns)

        choices = [axes] if axes else _row_axes([array.shape for array in inputs.values()])
        form = min(map(form_for, choices), key=_whole_bytes)
        held = {
            name: Held(Rows(axis) if axis >= 0 else None, [(Slice(0, 0, form.rows), inputs[name])])
            for name, axis in form.graph.axes.items()
        }
        return Prepared(planner, form, held)

    def _planner(self, traced: Traced, requests: dict[str, str]) -> Planner:
        params, account, network = traced.params, self.account, Network(traced.symbol)
        key, arrays = repr((network.nodes, network.outputs, requests)), arrays_of(params)
        planner, known = self._planners.pop(key, (None, []))
        if planner is None or not all(map(operator.is_, known, arrays)):
            account.is_allocated = not any(param._deferred_init for param in params)
            with _or_untraceable():
                replicas = [_replica(params, c) for c in account.devices if account.is_allocated]
            planner = Planner(network, self.options, account, requests, replicas)
        self._planners[key] = planner, arrays
        if len(self._planners) > _MOST_PLANNERS:
            del self._planners[next(iter(self._planners))]
        return planner

    def _plan_updates(self, traced: Traced, trained: Parameter) -> None:
        """Leave room for the Trainer. One that has yet to be made is taken to use Adam."""
        trainer = (
            trained._trainer() if isinstance(trained._trainer, weakref.ref) else trained._trainer
        )
        optimizer = self._optimizer or getattr(
            trainer, "_optimizer", autograd.is_recording() and _ADAM
        )
        if optimizer and self.account.updates.optimizer in {None, _ADAM} - {optimizer}:
            asked, devices = getattr(trainer, "_kvstore_params", {}), trained.list_ctx()
            kvstore, shapes = asked.get("kvstore", "device"), traced.shapes.values()
            updates = Updates.of_module(optimizer, kvstore, len(devices), shapes)
            updates.on_kvstore &= asked.get("update_on_kvstore", False) is not False
            updates.devices, self.account.updates = devices, updates
        self.account.updates.begun = bool(trainer and trainer._kv_initialized)


def arrays_of(params: Sequence[Parameter]) -> list[Any]:
    """Each parameter's list of values and its list of gradients, or None where it has none."""
    return [arrays for param in params for arrays in (param._data, param._grad)]


def _replica(params: Sequence[Parameter], ctx: mx.Context) -> Replica:
    weights = {param.name: param.data(ctx).as_nd_ndarray() for param in params}
    return Replica(ctx, weights, {p.name: p.grad(ctx).as_nd_ndarray() for p in params if p._grad})


def _row_axes(shapes: Sequence[tuple[int, ...]]) -> Iterator[list[int]]:
    """Rows may lie along the first input's axis 0 or 1. Any choice is exact, but one saves most."""
    for axis, rows in enumerate(shapes[0][: 2 if len(shapes[0]) < 4 else 1]):
        yield [next((a for a in (axis, 0, 1) if each[a : a + 1] == (rows,)), -1) for each in shapes]


def _whole_bytes(form: Form) -> int:
    """The bytes of the arrays that can't be sliced."""
    trace, graph = trace_of(form.graph), form.graph
    return sum(graph.bytes_of(entry) for entry in trace.values if entry[0] in trace.whole)
