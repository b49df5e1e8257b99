"""Choosing rows so that those which belong together count once."""

from typing import Any

import numpy as np

from bqcp.checks import name_rows
from bqcp.tables.labels import factorize


def one_per_cluster(clusters: Any, seed: int) -> np.ndarray:
    """Sorted positions of one row from each cluster, drawn uniformly."""
    codes, labels = factorize("clusters", clusters)
    if None in labels:
        raise ValueError(f"the cluster is missing in {name_rows(codes == labels.index(None))}")
    order = np.random.default_rng(seed).permutation(len(codes))
    return np.sort(order[np.unique(codes[order], return_index=True)[1]])
