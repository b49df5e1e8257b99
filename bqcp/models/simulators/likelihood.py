"""The user's cheap likelihood under each of several draws, as tables of its parameters."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bqcp.checks import name_rows, to_numpy
from bqcp.models.families import Family, UnsupportedModel, check_same_density, decompose
from bqcp.models.predictive import Tables, finite_rows
from bqcp.models.scipy_families import decompose_scipy
from bqcp.models.simulators.calls import Simulator
from bqcp.models.simulators.draws import Draw
from bqcp.models.simulators.solves import keep_sides

LikelihoodFunction = Callable[[Any, Draw], Any]

_FAR = 10.0


class UserLikelihood:
    """Calls the user's function once for each draw, on all the rows at once."""

    def __init__(self, function: LikelihoodFunction, simulator: Simulator) -> None:
        self._function, self._simulator = function, simulator
        self._checked: set[Family | None] = set()

    def __call__(
        self, values: np.ndarray, draws: np.ndarray, rows: np.ndarray
    ) -> tuple[Family | None, Tables]:
        """(n, m, k) values at m draws -> the family and its (n, m, C) tables. `rows` are for messages."""
        each = [self._at_draw(values[:, column], draw) for column, draw in enumerate(draws.tolist())]
        family = each[0][0]
        if any(other != family for other, _ in each):
            raise UnsupportedModel("likelihood must return the same kind of distribution under every draw")
        tables = [np.stack(parts, axis=1) for parts in zip(*(tables for _, tables in each), strict=True)]
        is_valid = finite_rows(family, tables)
        if not is_valid.all():
            column = int(np.flatnonzero(~is_valid.all(axis=0))[0])
            is_named = np.isin(np.arange(rows.max() + 1), rows[~is_valid[:, column]])
            raise ValueError(
                f"the likelihood's parameters are out of range for {name_rows(is_named)} of X, where the "
                f"prediction is {values[~is_valid[:, column], column][0].tolist()} and theta = "
                f"{self._simulator.draws.describe(draws[column])}"
            )
        return family, tables

    def admit(self, emulated: np.ndarray, solved: np.ndarray) -> np.ndarray:
        """Emulated values keep to the solves' side of 0 and of 1, unless the likelihood takes any number."""
        takes_negative, takes_large = self._takes
        kept = keep_sides(emulated, solved, of_zero=not takes_negative, of_one=not takes_large)
        are_shares = ((np.abs(solved.sum(axis=2) - 1) < 1e-6) & (solved.min(axis=2) >= 0)).all(axis=1)
        if solved.shape[2] > 1 and not takes_negative:  # The probabilities of classes keep their sum.
            kept[are_shares] /= kept[are_shares].sum(axis=2, keepdims=True)
        return kept

    def accepts(self, values: np.ndarray, draws: np.ndarray) -> np.ndarray:
        return np.column_stack([self._accepts(values[:, at], draw) for at, draw in enumerate(draws.tolist())])

    @cached_property
    def _takes(self) -> tuple[bool, bool]:
        """Whether it takes negative values, and values above 1. These trials use no real row."""
        assert self._simulator.layout is not None
        outputs = math.prod(self._simulator.layout.row_shape)
        negative, large = np.full((2, outputs), -_FAR), np.full((2, outputs), _FAR)
        negative[1, 1:] = 0.5  # Probabilities that are all negative would be normalised to positive ones.
        return bool(self._accepts(negative, 0).all()), bool(self._accepts(large, 0).all())

    def _accepts(self, values: np.ndarray, draw: int) -> np.ndarray:
        """(n, k) -> (n,). SciPy marks the rows that it refuses, but torch raises, and is then bisected."""
        try:
            family, tables = self._at_draw(values, draw)
        except ValueError:
            if len(values) == 1:
                return np.zeros(1, bool)
            return np.concatenate([self._accepts(half, draw) for half in np.array_split(values, 2)])
        return finite_rows(family, [table[:, None] for table in tables])[:, 0]

    def _at_draw(self, values: np.ndarray, draw: int) -> tuple[Family | None, Tables]:
        layout, draws = self._simulator.layout, self._simulator.draws
        assert layout is not None
        prediction = layout.restore(values)
        try:
            with np.errstate(all="ignore"):  # A NaN is reported, or mended, by the caller.
                distribution = self._function(prediction, draws[draw])
        except Exception as error:
            raise ValueError(
                f"likelihood raised {error!r} at theta = {draws.describe(draw)}. It is called as "
                f"likelihood(prediction, theta), here with a {type(prediction).__name__} of shape "
                f"{tuple(prediction.shape)}"
            ) from error
        if not isinstance(distribution, torch.distributions.Distribution):
            return decompose_scipy(distribution, len(values))
        family, tables = decompose(distribution, len(values))
        if family not in self._checked:
            check_same_density(distribution, family, tables, tables[-1].dtype)
            self._checked.add(family)
        return family, [to_numpy(table) for table in tables]
