"""Choosing among boxes. How many remain depends on the data, so this runs on the host."""

import numpy as np

from xnpy.onnx.table import operator
from xnpy.onnx.values import Host


def _chosen(low: Host, high: Host, order: Host, most: int, most_overlap: float) -> list[int]:
    areas, chosen = (high - low).prod(axis=1), list[int]()
    while order.size and len(chosen) < most:
        best, order = order[0], order[1:]
        chosen.append(best)
        shared = (np.minimum(high[best], high[order]) - np.maximum(low[best], low[order])).clip(0).prod(axis=1)
        order = order[~(shared / (areas[best] + areas[order] - shared) > most_overlap)]
    return chosen


@operator("NonMaxSuppression")
def suppress(
    boxes: Host,
    scores: Host,
    most: int | None = None,
    most_overlap: float | None = None,
    least_score: float | None = None,
    *,
    center_point_box: int = 0,
) -> Host:
    first: Host
    second: Host
    first, second = np.split(boxes.astype(np.float32), 2, axis=-1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high, found = np.minimum(first, second), np.maximum(first, second), []
    for entry, kind in np.ndindex(scores.shape[:2]):
        own = scores[entry, kind].astype(np.float32)
        order = np.argsort(-own, kind="stable")
        order = order if least_score is None else order[own[order] > least_score]
        found += [(entry, kind, box) for box in _chosen(low[entry], high[entry], order, most or 0, most_overlap or 0)]
    return np.array(found, np.int64).reshape(-1, 3)
