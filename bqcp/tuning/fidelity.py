"""The `fidelity` argument of `tune`: a parameter, or the share of rows, that makes a fit cheap."""

import math
from collections.abc import Mapping
from numbers import Integral, Real

import numpy as np

from bqcp.search.space import Fidelity

ROWS = "rows"  # The name of the knob whose value is the share of a fold's training rows that a trial fits on.
_ROW_SHARES = (1 / 27, 1 / 9, 1 / 3)
_FEWEST_ROWS = 100  # A smaller share is used only if it holds about this many of the user's rows.

FidelityLike = str | Mapping[str, tuple[float, float]] | None


def check_fidelity(fidelity: FidelityLike, row_count: int) -> dict[str, Fidelity]:
    """The knob that the fidelity adds to the search, by its name, or an empty dict."""
    if fidelity is None:
        return {}
    if isinstance(fidelity, str) and fidelity == ROWS:
        lowest = next((share for share in _ROW_SHARES if share * row_count >= _FEWEST_ROWS), _ROW_SHARES[-1])
        return {ROWS: Fidelity(lowest, 1.0)}
    if not isinstance(fidelity, Mapping) or len(fidelity) != 1:
        raise ValueError(
            f"fidelity must be 'rows', or one parameter with its range, such as {{'max_iter': (10, 200)}}; "
            f"got {fidelity!r}"
        )
    ((name, bounds),) = fidelity.items()
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    if not (
        is_pair and all(isinstance(end, Real) for end in bounds) and 0 < bounds[0] < bounds[1] < math.inf
    ):
        raise ValueError(f"fidelity[{name!r}] must be (low, high) with 0 < low < high, got {bounds!r}")
    low, high = map(int if all(isinstance(end, Integral) for end in bounds) else float, bounds)
    return {name: Fidelity(low, high)}


def share_of_rows(rows: np.ndarray, share: float, labels: np.ndarray | None, seed: int) -> np.ndarray:
    """A random share of some positions, with a row of every class. It holds every smaller share."""
    order = np.random.default_rng([seed, 5]).permutation(len(rows))
    kept = np.arange(len(rows)) < math.ceil(share * len(rows))
    if labels is not None:
        kept[np.unique(labels[rows[order]], return_index=True)[1]] = True
    return rows[np.sort(order[kept])]
