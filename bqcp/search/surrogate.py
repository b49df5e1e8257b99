"""The surrogate of a study: what its trials say about the size and risks at every point of the space."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bqcp.quadrature.discrete import CategoricalMeasure
from bqcp.quadrature.integrated import IntegratedGP
from bqcp.quadrature.kernels import FEW
from bqcp.search.fitting import OutcomePrior, fit_outcome
from bqcp.search.model import IntegratedModel
from bqcp.search.outcomes import IntegratedOutcome, MeanOutcome, WarpedMeanOutcome, WorstOutcome
from bqcp.search.problem import Problem, stack_nodes
from bqcp.search.space import Codes
from bqcp.search.threads import single_threaded
from bqcp.search.transforms import LogWarp, Standardizer, Warp, risk_warps, size_warps
from bqcp.search.trials import StoredFit, TrialRecord, group_by_codes
from bqcp.search.worst_case import worst_nodes

# Without constraints the knobs are a model's. Their sizes have plateaus and narrow valleys, and untried
# params are mostly worse than those that the search has picked.
_SIZE_PRIOR = OutcomePrior(0.25, mean=0.7)
# With constraints, a few knobs such as thresholds often set the size, and the others act through the risks.
_CONSTRAINED_SIZE_PRIOR = OutcomePrior(0.35, log_lengthscale_std=1.2)
_RISK_PRIOR = OutcomePrior(0.5)  # A risk mostly rises or falls across the whole space.
_FAILURE_PRIOR = OutcomePrior(0.25)
_MAX_FAILURE_RATE = 0.5  # The search avoids params that it expects to fail more often than this.
_NEGLIGIBLE_NOISE = 3e-3  # Noise below this share of an outcome's variance is taken for none.
_CERTAIN_MARGIN = 1e3  # A limit that is this many standard deviations away is met beyond doubt.
_MANY_REPEATS, _REPEAT_ERRORS = 8, 2.0  # So many trials hold a size within so many errors of their mean.
_VAST = 10  # indices for each trial


class Prediction(NamedTuple):
    """Posterior moments at m points, in the user's units: (m,) for the size and (m, risks) for the risks."""

    size_mean: np.ndarray
    size_std: np.ndarray
    risk_mean: np.ndarray
    risk_std: np.ndarray


class StudySurrogate:
    """One GP for the size, one for each limited risk, and one for failure once a trial has failed.

    It is a function of the trials and of the `stored` hyperparameters. While searching, pending and failed
    trials enter each GP at their predicted values. A `final` surrogate is for reporting: it is fitted to
    every successful trial and to no other.

    Attributes:
        size: The mean size over θ.
        risks: The mean or the worst over θ of each limited risk.
        failure: The chance that a trial fails, or None.
        limits: The limit on each risk, (risks,).
        observed_risks: The risks of the successful trials, (n, risks).
        fits: The hyperparameters of each GP, to be stored.
    """

    @single_threaded()
    def __init__(
        self, problem: Problem, records: list[TrialRecord], stored: Mapping[str, StoredFit], final: bool
    ) -> None:
        self.problem, self._stored, self._final = problem, stored, final
        self.fits: dict[str, StoredFit] = {}
        self.done, self.failed, self.pending = (
            [record for record in records if record.state == state] for state in ("done", "failed", "pending")
        )
        rows = self.done if final else self.done + self.failed + self.pending
        self._nodes, self._x = stack_nodes(rows), problem.features([record.codes for record in rows])

        self._observed_sizes = sizes = self._x.new_tensor([record.size for record in self.done])
        prior = _SIZE_PRIOR if problem.max_risk is None else _CONSTRAINED_SIZE_PRIOR
        self.size = self._fit("size", sizes, size_warps(sizes), prior)

        self.observed_risks, self.limits = np.empty((len(self.done), 0)), np.empty(0)
        if problem.max_risk is not None:
            self.observed_risks = _stack_risks(self.done)
            self.limits = np.broadcast_to(problem.max_risk, self.observed_risks.shape[1])
        self.risks = [self._fit_risk(column) for column in range(len(self.limits))]

        self.failure = None
        if self.failed and not final:
            failures = self._x.new_tensor([0.0] * len(self.done) + [1.0] * len(self.failed))
            self.failure = self._fit("failure", failures, [Warp()], _FAILURE_PRIOR)

    def botorch_model(self, greedy: bool = False) -> IntegratedModel:
        """Output 0 is the size. The others are constraints, which are met at or below zero."""
        outcomes: list[IntegratedOutcome] = [self.size, *self.risks]
        offsets = [0.0]
        for risk, limit, observed in zip(self.risks, self.limits, self.observed_risks.T, strict=True):
            # A risk that always equals its limit, such as 0, meets it, but its GP would give even odds.
            offsets.append(_CERTAIN_MARGIN if (observed == limit).all() else risk.transform(limit))
        if self.failure is not None:
            outcomes.append(self.failure)
            offsets.append(self.failure.transform(_MAX_FAILURE_RATE))
        return IntegratedModel(outcomes, offsets, greedy)

    @single_threaded()
    def predict(self, codes: Sequence[Codes]) -> Prediction:
        """The size and risks, integrated over θ, at points that need not have been tried."""
        x = self.problem.features(codes)
        estimates = [torch.stack(outcome.estimate(x)) for outcome in (self.size, *self.risks)]
        mean, std = torch.stack(estimates, -1).numpy()
        # A GP has no bounds, but values that were never negative should not be reported so.
        observed = np.column_stack([self._observed_sizes.numpy(), self.observed_risks])
        mean = np.where((observed >= 0).all(axis=0), mean.clip(0), mean)
        prediction = Prediction(mean[:, 0], std[:, 0], mean[:, 1:], std[:, 1:])
        self._hold_to_repeats(codes, prediction)
        self._overwrite_known(codes, prediction)
        return prediction

    def is_feasible(self, risks: np.ndarray) -> np.ndarray:
        """Whether risks (..., risks) are all within their limits, up to rounding."""
        return np.asarray((risks <= self.limits + 1e-8 * np.abs(self.limits)).all(axis=-1))

    def _fit(
        self, name: str, values: Tensor, warps: Sequence[Warp], prior: OutcomePrior, worst: bool = False
    ) -> IntegratedOutcome:
        """The outcome that has values (n,) at the first n rows. Its hyperparameters are kept under `name`."""
        problem, nodes, x = self.problem, self._nodes[: len(values)], self._x[: len(values)]
        kernel, warp, self.fits[name] = fit_outcome(
            problem, prior, nodes, x, values, warps, self._stored.get(name), self._final
        )
        standardizer = Standardizer(warp(values), prior.mean)
        gp = IntegratedGP(kernel, self._nodes, self._x, standardizer(warp(values)))
        if worst:
            return WorstOutcome(gp, standardizer, worst_nodes(problem, gp))
        if isinstance(warp, LogWarp):
            return WarpedMeanOutcome(gp, standardizer, warp, problem.support)
        return MeanOutcome(gp, standardizer)

    def _fit_risk(self, column: int) -> IntegratedOutcome:
        risks, worst = torch.from_numpy(self.observed_risks[:, column]), self.problem.worst
        # Undoing a logarithm needs the spread over θ, which the GP misjudges when θ has many coordinates.
        is_plain = worst or self.problem.measure.dimension > FEW
        warps = [Warp()] if is_plain else risk_warps(risks, float(self.limits[column]))
        return self._fit(f"risk {column}", risks, warps, _RISK_PRIOR, worst)

    def _hold_to_repeats(self, codes: Sequence[Codes], prediction: Prediction) -> None:
        """Params that were tried on many of a vast number of seeds keep a size near their own mean.

        The GP has one noise level, so it would charge steady params for the spread of erratic ones. Among few
        folds it knows better than that mean, since other params show which of the untried folds are hard.
        """
        measure, is_vast = self.problem.measure, self.problem.theta_count > _VAST * len(self.done)
        if not (isinstance(measure, CategoricalMeasure) and is_vast):
            return
        groups = group_by_codes(self.done)
        for row, point in enumerate(codes):
            if len(records := groups.get(point, [])) >= _MANY_REPEATS:
                sizes = np.array([record.size for record in records])
                masses = measure.mass(stack_nodes(records)).numpy()
                mean = np.average(sizes, weights=masses)
                reach = _REPEAT_ERRORS * np.linalg.norm(masses * (sizes - mean)) / masses.sum()
                prediction.size_mean[row] = np.clip(prediction.size_mean[row], mean - reach, mean + reach)

    def _overwrite_known(self, codes: Sequence[Codes], prediction: Prediction) -> None:
        """Params that were tried at every θ need no model, and a worst risk is no lower than one seen.

        With a single θ and a continuous space, neighbours still average out any noise that the GPs find.
        """
        problem, groups = self.problem, group_by_codes(self.done)
        is_single = problem.theta_count == 1 and problem.space.count == np.inf
        is_noisy = is_single and any(
            each.gp.kernel.noise > _NEGLIGIBLE_NOISE for each in (self.size, *self.risks)
        )
        for row, point in enumerate(codes):
            records = groups.get(point, [])
            if len(records) == problem.theta_count and not is_noisy:
                masses = problem.measure.mass(stack_nodes(records)).numpy()
                prediction.size_mean[row] = masses @ np.array([record.size for record in records])
                prediction.size_std[row] = prediction.risk_std[row] = 0
                if self.risks:
                    risks = _stack_risks(records)
                    prediction.risk_mean[row] = risks.max(axis=0) if problem.worst else masses @ risks
            elif records and self.risks and (is_single or (problem.worst and problem.theta_count < np.inf)):
                prediction.risk_mean[row] = prediction.risk_mean[row].clip(_stack_risks(records).max(axis=0))


def _stack_risks(records: Sequence[TrialRecord]) -> np.ndarray:
    """The risks (n, risks) of some successful trials."""
    return np.array([record.risk for record in records]).reshape(len(records), -1)
