"""The search with risk from the posterior. All θ share one λ, and the constrained search picks it."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs
from bqcp.models.adapt import with_classes
from bqcp.search.space import Real
from bqcp.search.study import Study
from bqcp.storage.fingerprint import fingerprint
from bqcp.tuning.job import HeldOut, Job, Searched
from bqcp.tuning.objective import Objective, weighted_mean
from bqcp.tuning.recipe import Params, score_params, with_params, within
from bqcp.tuning.runner import Runner

ROWS = 400  # of X, for each of the first few groups
_SIMULATED = 16_000  # targets an evaluation: a risk of 0.1 is then known to 0.0024
_MOST_APART = 6  # past this many parts, they share one tail and one constraint, on the largest risk


def search_posterior(job: Job, model: Any, held: HeldOut, runner: Runner, storage: Any) -> Searched:
    """Minimise the size over λ and the score's knobs, subject to the risk integrated over θ.

    The scale of λ changes with the knobs, so the search moves its `tail`: the share of scores above λ
    among targets simulated once from the predictive. That only names λ; its risk is evaluated θ by θ.
    """
    pilot = simulate(held.outputs, np.random.default_rng([job.seed, 3]))
    objective = Objective(job.aim, job.sample(held, pilot))
    default = job.default_score(held, objective.sample)
    targets = objective.risk_targets(default)
    apart = 1 < objective.parts <= _MOST_APART
    names = [f"tail_{part}" for part in range(objective.parts)] if apart else ["tail"]
    evaluate = _Evaluate(model, job.rows[held.positions].X, objective, default, names, targets, job.seed)

    knobs = job.recipe.knobs_of(objective.knobs(default))
    first = evaluate.tails(objective.thresholds(default), default) if job.aim.guarantee.loss else targets
    first = np.clip(first if apart else [first.min()], 1e-3, 0.9)
    reach = 50 if job.constraint == "worst" else 2.5
    tails = {
        name: Real(tail / reach, min(2 * tail, 0.99), log=True)
        for name, tail in zip(names, first, strict=True)
    }
    start = dict(zip(names, first.tolist(), strict=True)) | within(knobs, score_params(default))
    study = Study(
        tails | knobs,
        model.theta_measure(),
        max_risk=targets if apart else targets.min(),
        constraint=job.constraint,
        # The first start is on the boundary. The second makes sure that a short search ends feasible.
        start=[start, start | {name: start[name] / reach**0.25 for name in names}],
        storage=storage,
        seed=job.seed,
    )
    runner.optimize("Searching", study, evaluate, runner.budget)
    best = study.best
    score = with_params(default, best.params)
    params = {key: value for key, value in best.params.items() if key in knobs}
    thresholds = evaluate.thresholds(score, best.params)
    return Searched(model, params, score, thresholds, objective, study, best.size, default)


def simulate(outputs: Outputs, rng: np.random.Generator) -> np.ndarray:
    """(S, n) encoded targets drawn from the model's own outputs."""
    count = -(-_SIMULATED // len(outputs))
    if outputs.probabilities is None:
        assert outputs.density is not None
        return outputs.density.sample(count, rng).T
    # One draw from each of `count` strata of a row's distribution.
    u = (np.arange(count)[:, None] + rng.random((count, len(outputs)))) / count
    edges = np.cumsum(outputs.probabilities, axis=1)
    return np.stack([(edges[:, :-1] <= (row * edges[:, -1])[:, None]).sum(axis=1) for row in u])


@dataclass
class _Evaluate:
    model: Any
    X: Any
    objective: Objective
    default: Score
    names: list[str]
    targets: np.ndarray
    seed: int

    def __call__(self, theta: np.ndarray, params: Params) -> tuple[float, Any]:
        """The size of the posterior-predictive sets, and their risk when this one θ generates the targets."""
        score, sample = with_params(self.default, params), self.objective.sample
        sets = self.objective.sets(score, self.thresholds(score, params))
        outputs = self.model.outputs_at(theta, self.X)
        if outputs.probabilities is not None:
            outputs = with_classes(outputs, sample.outputs.labels)
        rng = np.random.default_rng([self.seed, int(fingerprint([theta, params]), 16)])
        risks = self.objective.risks(sets, simulate(outputs, rng))
        if len(self.names) == 1:
            risks = np.max(risks - self.targets) + self.targets.min()
        return weighted_mean(sets.size, sample.weights), risks

    def thresholds(self, score: Score, params: Params) -> np.ndarray:
        tails = np.broadcast_to([params[name] for name in self.names], self.objective.parts)
        return self.objective.quantiles(score, 1 - tails[:, None])[:, 0]

    def tails(self, thresholds: np.ndarray, score: Score) -> np.ndarray:
        """(P,) the inverse of `thresholds`."""
        levels = np.linspace(0, 1, 1001)
        quantiles = self.objective.quantiles(score, np.tile(levels, (self.objective.parts, 1)))
        return (quantiles > thresholds[:, None]).mean(axis=1)
