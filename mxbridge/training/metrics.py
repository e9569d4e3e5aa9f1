"""Updates a metric so that a short batch counts for its rows, even where it averages by batch."""

from __future__ import annotations

import numbers
import weakref
from typing import Any, Iterator, Mapping

from mxnet import metric as stock
from mxnet.ndarray import NDArray

_COUNTERS = [("sum_metric", "num_inst"), ("global_sum_metric", "global_num_inst")]
#: For users' metrics: whether they count updates, as seen on batches whose rows were more.
_SEEN: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def update(
    metric: Any,
    labels: Mapping[str, NDArray],
    outputs: Mapping[str, NDArray],
    rows: int,
    weight: float,
) -> None:
    """``weight`` is these rows' fraction of the usual number in one update."""
    watched = [each for each in _leaves(metric) if _is_users(each)]
    weighed = [*watched, *filter(_averages_batches, _leaves(metric))] if weight != 1 else watched
    before = [
        [getattr(each, name, None) for pair in _COUNTERS for name in pair] for each in weighed
    ]
    metric.update_dict(labels, outputs)
    for each, old in zip(weighed, before):
        if not isinstance(old[1], numbers.Real):
            continue
        if _is_users(each) and rows > (most := max(len(labels), len(outputs))):
            _SEEN[each] = _SEEN.get(each, True) and each.num_inst - old[1] in (1, len(labels), most)
        if weight != 1 and (not _is_users(each) or _SEEN.get(each)):
            for name, was in zip((name for pair in _COUNTERS for name in pair), old):
                if name in vars(each) and isinstance(was, numbers.Real):
                    setattr(each, name, was + (getattr(each, name) - was) * weight)


def _leaves(metric: Any) -> Iterator[Any]:
    if isinstance(metric, stock.CompositeEvalMetric):
        for child in metric.metrics:
            yield from _leaves(child)
    else:
        yield metric


def _is_users(metric: Any) -> bool:
    own = isinstance(metric, stock.CustomMetric) or type(metric).update.__module__ != stock.__name__
    return own and type(metric).__hash__ is not None


def _averages_batches(metric: Any) -> bool:
    if _is_users(metric):
        return False
    if isinstance(metric, (stock.F1, stock.MCC, stock.PearsonCorrelation)):
        return getattr(metric, "average", getattr(metric, "_average", "macro")) == "macro"
    return isinstance(metric, (stock.MAE, stock.MSE, stock.RMSE))
