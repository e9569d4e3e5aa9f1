"""Updates a metric so that a short batch counts for its rows, even where it averages by batch."""

from __future__ import annotations

import numbers
import weakref
from typing import Any, Mapping

from mxnet import metric as stock
from mxnet.ndarray import NDArray

Arrays = Mapping[str, NDArray]
_COUNTERS = "sum_metric", "num_inst", "global_sum_metric", "global_num_inst"
#: For users' metrics: whether they count updates, as seen on batches whose rows were more.
_SEEN: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def update(metric: Any, labels: Arrays, outputs: Arrays, rows: int, weight: float) -> None:
    """``weight`` is these rows' fraction of the usual number in one update."""
    leaves = [m for m in _leaves(metric) if _is_users(m) or (weight != 1 and _averages_batches(m))]
    before = [{name: getattr(each, name, None) for name in _COUNTERS} for each in leaves]
    metric.update_dict(labels, outputs)
    for each, old in zip(leaves, before):
        old = {name: was for name, was in old.items() if isinstance(was, numbers.Real)}
        most = max(len(labels), len(outputs))
        if "num_inst" in old and _is_users(each) and rows > most:
            added = each.num_inst - old["num_inst"]
            _SEEN[each] = _SEEN.get(each, True) and added in (1, len(labels), most)
        if weight != 1 and (not _is_users(each) or _SEEN.get(each)):
            for name in old.keys() & vars(each).keys():
                setattr(each, name, old[name] + (getattr(each, name) - old[name]) * weight)


def may_average_batches(metric: Any) -> bool:
    """Whether ``update`` does anything that the metric's own update doesn't."""
    return metric is not None and any(_is_users(m) or _averages_batches(m) for m in _leaves(metric))


def _leaves(metric: Any) -> list[Any]:
    composite = isinstance(metric, stock.CompositeEvalMetric)
    return [leaf for child in metric.metrics for leaf in _leaves(child)] if composite else [metric]


def _is_users(metric: Any) -> bool:
    own = isinstance(metric, stock.CustomMetric) or type(metric).update.__module__ != stock.__name__
    return own and type(metric).__hash__ is not None


def _averages_batches(metric: Any) -> bool:
    if isinstance(metric, (stock.F1, stock.MCC, stock.PearsonCorrelation)):
        return getattr(metric, "average", getattr(metric, "_average", "macro")) == "macro"
    return isinstance(metric, (stock.MAE, stock.MSE, stock.RMSE))
