"""Gives each device its weights, gradients and states: new ones, or those of a shared module."""

from __future__ import annotations

from typing import Any, Sequence

import mxnet as mx
from mxnet.ndarray import NDArray

from ..slicing.binding import Replica, fusion
from ..slicing.gradients import like
from ..slicing.graph import Graph, with_rows


def allocate(group: Any, graph: Graph, shares: Sequence[int], small: bool) -> list[Replica]:
    """By stock's own bind, which knows types, storage and device groups. Its executor never runs.

    ``small`` binds as few rows as will do, since even an executor at rest holds its inputs.
    """
    # A label that the module wasn't told of is a parameter to stock, in the shape of a share.
    small = small and set(graph.unfed).isdisjoint(group.param_names)
    replicas, trained = [], group.planner.requests
    for device, (share, ctx) in enumerate(zip(shares, group.contexts)):
        sizes = [1, 2] if small else [share]
        rows = next(
            (n for n in sizes if not graph.edits_for(n) and graph.shapes_for(n)), graph.rows
        )
        descs = with_rows(graph.descs, rows)
        data = [desc for desc in descs if desc.name in group.data_names]
        with fusion(graph.network.has_recomputed_nodes):
            executor = group._bind_ith_exec(device, data, [d for d in descs if d not in data], None)
        group.shared_data_arrays[device].clear()
        weights = {**{n: executor.arg_dict[n] for n in group.param_names}, **executor.aux_dict}
        gradients = {name: executor.grad_dict[name] for name in weights if name in trained}
        places = {name: executor.arg_dict[name].context for name in group.state_names}
        states = {name: new_state(graph, name, share, places[name]) for name in places}
        replicas.append(Replica(ctx, weights, gradients, states, group.group2ctxs[device]))
    return replicas


def borrow(group: Any, graph: Graph, shares: Sequence[int], other: Any) -> list[Replica]:
    """The other group's arrays, with new ones for the gradients and states that it lacks."""
    weights = dict(zip(other.param_names + other.aux_names, other.param_arrays + other.aux_arrays))
    for name in group.param_names + group.aux_names:
        shape = graph.weights.get(name)
        if name not in weights or shape not in (None, weights[name][0].shape):
            raise ValueError(
                f"shared_module has no parameter {name!r} of shape {shape}. Share a module "
                "that has all of this one's parameters; for buckets, that is the default one."
            )
    theirs = zip(other.param_names, other.grad_arrays or ())
    gradients = {name: copies for name, copies in theirs if copies[0] is not None}
    replicas, trained = [], [name for name in group.param_names if name in group.planner.requests]
    for device, (share, ctx) in enumerate(zip(shares, group.contexts)):
        own = {name: weights[name][device] for name in group.param_names + group.aux_names}
        sums = {n: gradients[n][device] if n in gradients else like(own[n]) for n in trained}
        states = {name: new_state(graph, name, share, ctx) for name in group.state_names}
        for name, copies in zip(other.state_names, other.state_arrays):
            if name in states and copies[device].shape == states[name].shape:
                states[name] = copies[device]
        replicas.append(Replica(ctx, own, sums, states, group.group2ctxs[device]))
    return replicas


def new_state(graph: Graph, name: str, rows: int, ctx: mx.Context) -> NDArray:
    entry = graph.network.variables[name], 0
    shapes = (not graph.fixed and graph.shapes_for(rows)) or graph.shapes
    return mx.nd.zeros(shapes[entry], ctx, graph.types[entry])
