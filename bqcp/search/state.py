"""The working state behind a `Study`: its problem, its stored trials and its latest surrogate."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bqcp.limits import LIMITS, check_limit
from bqcp.search.problem import Problem
from bqcp.search.proposal import propose
from bqcp.search.reuse import EarlierTrial
from bqcp.search.store import TrialStore
from bqcp.search.surrogate import Prediction, StudySurrogate
from bqcp.search.trials import Trial, TrialRecord, TrialResult

_ROUNDING = 1e-9  # of a sum of costs


class StudyState:
    """What the evaluation loop and the workflows need of a study, beyond its public interface.

    Get it with `bqcp.search.study.state_of(study)`.

    Attributes:
        problem: The space, measure and constraints.
        store: The trials.
        interrupted: Whether Ctrl-C ended the latest call of `optimize`.
        reused: The cost of the trials that were given as `start`.
        origin: Under `tune`, a hash of the rows, folds and model that the trials were measured on.
    """

    def __init__(self, problem: Problem, store: TrialStore) -> None:
        self.problem, self.store = problem, store
        self.interrupted, self.reused = False, 0.0
        self.origin: str | None = None
        self._cached: tuple[list[str], StudySurrogate] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cached": None}

    @property
    def path(self) -> Path | None:
        """The study's file, or None if it is in memory."""
        return self.store.database.path

    def snapshot(self) -> bytes:
        """The bytes of a SQLite file that holds the whole study."""
        return self.store.database.snapshot()

    def artifact(self, number: int) -> bytes | None:
        """The bytes that a trial returned in its `Evaluation`, if any."""
        return self.store.artifact(number)

    def predict(self, params: Sequence[Mapping[str, Any]]) -> Prediction:
        """The posterior of the size and risks, integrated over θ, at params that need not have been tried."""
        return self.surrogate().predict([self.problem.space.encode(point) for point in params])

    def surrogate(self) -> StudySurrogate:
        """The surrogate fitted to every finished trial. It is kept until a trial starts or ends."""
        with self.store.database.transaction():
            records, fit = self.store.records(), self.store.last_fit()
        states = [record.state for record in records]
        if "done" not in states:
            causes = [f"; trial {record.number} failed: {record.error}" for record in records if record.error]
            raise ValueError(f"no trial has succeeded yet{''.join(causes[:1])}")
        if self._cached is None or self._cached[0] != states:
            self._cached = states, StudySurrogate(self.problem, records, fit, final=True)
        return self._cached[1]

    def cost(self, records: Iterable[TrialRecord]) -> float:
        """The cost of some trials, in trials at full fidelity. Without a `Fidelity` it is their number."""
        return sum(self.problem.space.cost(record.codes) for record in records)

    def adopt(self, trials: Sequence[EarlierTrial]) -> None:
        """Store finished trials from elsewhere, all or none. Those that are stored already are skipped."""
        with self.store.database.transaction():
            records = self.store.records()
            known, number = {(record.codes, *record.node.round(9)) for record in records}, len(records)
            for codes, node, result in trials:
                if (key := (codes, *node.round(9))) not in known:
                    check_limit("trials", number + 1)
                    self.store.add(number, codes, node, owner=None, fit=None)
                    self.finish_trial(number, result)
                    known.add(key)
                    number += 1
        distinct = {(codes, *node.round(9)) for codes, node, _ in trials}
        self.reused = sum(self.problem.space.cost(codes) for codes, *_ in distinct)

    def start_trial(self, owner: str | None, budget: float = np.inf) -> TrialRecord | None:
        """Choose the next trial and store it as pending.

        The choice is made outside any transaction, so that it never keeps another process from storing a
        result. If another process starts a trial meanwhile, the choice is made again.

        Args:
            owner: The token of the run that will evaluate the trial, or None for `Study.ask`.
            budget: The most that trials may cost which are finished or in the hands of a run.

        Returns:
            The trial, or None if the budget is taken or every (θ, params) pair has been tried.
        """
        while True:
            with self.store.database.transaction():
                records, fit = self.store.records(), self.store.last_fit()
            left = budget - self.cost(
                record for record in records if record.state != "pending" or record.owner
            )
            # Cheap trials can reach the limit on their number before they spend the budget.
            if left <= 0 or (owner is not None and len(records) == LIMITS["trials"]):
                return None
            check_limit("trials", len(records) + 1)
            proposal = propose(self.problem, records, fit)
            if proposal is None or self.problem.space.cost(proposal.codes) > left + _ROUNDING:
                return None
            with self.store.database.transaction():
                if len(self.store.records()) == len(records):
                    return self.store.add(len(records), proposal.codes, proposal.node, owner, proposal.fit)

    def finish_trial(self, number: int, result: TrialResult) -> None:
        """Store a result, unless it has another number of risks than the earlier ones."""
        with self.store.database.transaction():
            earlier = next((record for record in self.store.records() if record.state == "done"), None)
            if self.problem.max_risk is not None and result.error is None and earlier is not None:
                expected, count = np.asarray(earlier.risk).size, np.asarray(result.risk).size
                if count != expected:
                    raise ValueError(f"expected {expected} risks, as in trial {earlier.number}, got {count}")
            self.store.finish(number, result)

    def trial(self, record: TrialRecord) -> Trial:
        """A stored trial in the user's terms."""
        return Trial(
            record.number,
            self.problem.space.decode(record.codes),
            self.problem.measure.theta(record.node.copy()),
            record.size,
            np.array(record.risk) if isinstance(record.risk, list) else record.risk,
            record.state,
            record.error,
        )
