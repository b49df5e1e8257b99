"""What the trials so far say about every point of the space, and which tried point is best."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import log_ndtr
from torch import Tensor

from bqcp.quadrature.joint import Surrogate
from bqcp.search.fitting import fitted_kernel
from bqcp.search.model import IntegratedModel
from bqcp.search.outcomes import Mean, MeanSize, Outcome, Standard, Worst, standard_sizes
from bqcp.search.problem import Problem, by_codes, stack_nodes
from bqcp.search.region import worst_nodes
from bqcp.search.space import Codes
from bqcp.search.threads import small_matrices
from bqcp.search.trials import Best, TrialRecord

# Prior lengthscales. Sizes have plateaus and narrow valleys; risks mostly rise or fall across the space.
_ROUGH, _SMOOTH = 0.25, 0.5
_BEATEN = 1.28  # standard deviations by which the start must be beaten: a probability of 0.9
_CERTAIN = 1e3  # a margin, in standard units, that leaves no doubt


class Prediction(NamedTuple):
    """Posterior moments at m points: (m,), (m, m), (m, risks) and (m, risks)."""

    size_mean: np.ndarray
    log_size_cov: np.ndarray  # of the shifted sizes; the others are in the user's units
    risk_mean: np.ndarray
    risk_std: np.ndarray


def is_beaten(means: np.ndarray, spread: np.ndarray) -> bool:
    """Whether the first of two log-normal sizes, with these means (2,), is likely the larger.

    It is judged on their logs, of covariance `spread` (2, 2). On its own scale, an uncertain size's spread
    outgrows any distance to zero.
    """
    first, second = np.log(means) - spread.diagonal() / 2
    variance = max(spread[0, 0] + spread[1, 1] - 2 * spread[0, 1], 0)
    return bool(first - second > _BEATEN * np.sqrt(variance) + 1e-7)


class Belief:
    """One GP for the size, one for each risk, and one for the chance of failure once a trial has failed.

    It is a function of the trials and of `fit`, the stored hyperparameters. A `final` belief is for
    reporting: it is fitted to every finished trial, and takes no credit for pending ones.
    """

    @small_matrices()
    def __init__(
        self, problem: Problem, records: list[TrialRecord], fit: dict[str, Any], final: bool
    ) -> None:
        self.problem, self._final = problem, final
        self._previous = fit
        self.fit: dict[str, Any] = {}
        self.done, self.failed, self.pending = (
            [record for record in records if record.state == state] for state in ("done", "failed", "pending")
        )
        rows = self.done if final else self.done + self.failed + self.pending
        self._nodes, self._x = stack_nodes(rows), problem.features([record.codes for record in rows])

        standard, warp = standard_sizes(self._x.new_tensor([record.size for record in self.done]))
        self.size = MeanSize(self._surrogate("size", standard, _ROUGH), standard, warp, problem.support)

        self.risks, self.bounds = np.empty((len(self.done), 0)), np.empty(0)
        if problem.max_risk is not None:
            self.risks = np.array([np.ravel(record.risk) for record in self.done])
            self.bounds = np.broadcast_to(problem.max_risk, self.risks.shape[1])
        self.constraints = [self._risk(column) for column in range(len(self.bounds))]

        self.failure = None
        if self.failed and not final:
            standard = Standard(self._x.new_tensor([0.0] * len(self.done) + [1.0] * len(self.failed)))
            self.failure = Mean(self._surrogate("failure", standard, _ROUGH), standard)

    def model(self) -> IntegratedModel:
        """Output 0 is the size. The others are constraints, met at or below zero."""
        limits: list[tuple[Outcome, float]] = list(zip(self.constraints, self.bounds, strict=True))
        if self.failure is not None:
            limits.append((self.failure, 0.5))
        zeros = [(bound - outcome.standard.centre) / outcome.standard.scale for outcome, bound in limits]
        # A risk that always equals its limit, such as 0, meets it, where its GP would give even odds.
        for column in np.flatnonzero((self.risks == self.bounds).all(axis=0)):
            zeros[column] = _CERTAIN
        return IntegratedModel([self.size, *(outcome for outcome, _ in limits)], [0.0, *zeros])

    @small_matrices()
    def predict(self, codes: Sequence[Codes]) -> Prediction:
        x = self.problem.features(codes)
        size_mean, log_size_cov = (part.numpy() for part in self.size.unwarped(x))
        risk_mean, risk_std = np.empty((2, len(x), len(self.bounds)))
        for column, outcome in enumerate(self.constraints):
            mean, variance = (part.flatten().numpy() for part in outcome.moments(x[:, None]))
            risk_mean[:, column] = outcome.standard.centre + outcome.standard.scale * mean
            risk_std[:, column] = outcome.standard.scale * np.sqrt(variance.clip(0))
        # A GP has no bounds, but values that were never negative should not be reported so.
        if min(record.size or 0.0 for record in self.done) >= 0:
            size_mean = size_mean.clip(0)
        risk_mean = np.where((self.risks >= 0).all(axis=0), risk_mean.clip(0), risk_mean)
        prediction = Prediction(size_mean, log_size_cov, risk_mean, risk_std)
        self._overwrite_known(codes, prediction)
        return prediction

    def best(self) -> Best:
        codes = self.best_codes()
        prediction = self.predict([codes])
        risks = prediction.risk_mean[0]
        risk = None if not len(risks) else risks if np.ndim(self.done[0].risk) else float(risks[0])
        feasible = bool(self.meets(risks))
        return Best(self.problem.space.decode(codes), float(prediction.size_mean[0]), risk, feasible)

    def best_codes(self) -> Codes:
        done, failed = by_codes(self.done), by_codes(self.failed)
        tried = [codes for codes in done if len(done[codes]) > len(failed.get(codes, ()))] or list(done)
        sizes, covariance, risks, risk_std = self.predict(tried)
        feasible = self.meets(risks)
        if not feasible.any():
            spread = [outcome.standard.scale for outcome in self.constraints]
            return tried[int(log_ndtr((self.bounds - risks) / spread).sum(axis=1).argmax())]
        winner = int(np.where(feasible, sizes, np.inf).argmin())
        if self.problem.starts and self.problem.starts[0] in tried:
            start = tried.index(self.problem.starts[0])
            pair = [start, winner]
            shifted = sizes[pair] + self.size.warp.shift
            if feasible[start] and not is_beaten(shifted, covariance[np.ix_(pair, pair)]):
                winner = start
        return tried[winner]

    def meets(self, risks: np.ndarray) -> np.ndarray:
        """Whether risks (..., risks) are all within their bounds, up to rounding."""
        return np.asarray((risks <= self.bounds + 1e-8 * np.abs(self.bounds)).all(axis=-1))

    def _surrogate(self, name: str, standard: Standard, reach: float) -> Surrogate:
        y = standard.values
        nodes, x = self._nodes[: len(y)], self._x[: len(y)]
        kernel, self.fit[name] = fitted_kernel(
            self.problem, reach, nodes, x, y, self._previous.get(name), self._final
        )
        return Surrogate(kernel, self._nodes, self._x, y)

    def _risk(self, column: int) -> Outcome:
        standard = Standard(torch.from_numpy(self.risks[:, column]))
        surrogate = self._surrogate(f"risk {column}", standard, _SMOOTH)
        if self.problem.worst:
            return Worst(surrogate, standard, worst_nodes(self.problem, surrogate))
        return Mean(surrogate, standard)

    def _overwrite_known(self, codes: Sequence[Codes], prediction: Prediction) -> None:
        """Params that were tried at every θ need no model, and a worst draw is no better than one seen.

        The exception is a single θ and a continuous space: there neighbours still average out noise.
        """
        problem, groups = self.problem, by_codes(self.done)
        if problem.theta_count == 1 and problem.space.count == np.inf:
            return
        for row, point in enumerate(codes):
            records = groups.get(point, [])
            if len(records) < problem.theta_count:
                if records and problem.worst and len(self.bounds) and problem.theta_count < np.inf:
                    seen = np.max([np.ravel(record.risk) for record in records], axis=0)
                    prediction.risk_mean[row] = np.maximum(prediction.risk_mean[row], seen)
                continue
            masses: Tensor = problem.measure._law.mass(stack_nodes(records))
            prediction.size_mean[row] = masses.numpy() @ np.array([record.size for record in records])
            prediction.log_size_cov[row] = prediction.log_size_cov[:, row] = prediction.risk_std[row] = 0
            if len(self.bounds):
                risks = np.array([np.ravel(record.risk) for record in records])
                prediction.risk_mean[row] = risks.max(axis=0) if problem.worst else masses.numpy() @ risks
