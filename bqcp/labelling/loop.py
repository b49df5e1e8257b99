"""Ask for labels in batches, and hold a guarantee whenever the user stops."""

import os
import warnings
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from bqcp.checks import check_count, check_option, to_numpy
from bqcp.conformal.threshold import rows_needed
from bqcp.labelling import plots
from bqcp.labelling.answers import Settled, check_labels, check_rows, unstored
from bqcp.labelling.certificate import Referee
from bqcp.labelling.draws import Terms
from bqcp.labelling.evidence import Evidence
from bqcp.labelling.forecast import Forecast, forecast
from bqcp.labelling.pool import Pool
from bqcp.labelling.sampling import Sampler
from bqcp.labelling.status import Status, little_to_gain
from bqcp.labelling.store import Store
from bqcp.predictors.base import ConformalPredictor
from bqcp.storage.fingerprint import fingerprint

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class ActiveCalibrator:
    """Calibrate a predictor with labels that are bought as needed.

    With the predictor's assurance (0.95 if None), every threshold that the loop ever certifies has the
    predictor's coverage or risk on new rows from the pool's source, however often it is looked at. That
    needs independent rows from one source, which the model was neither fitted nor tuned on.

    Args:
        predictor: a `ConformalClassifier` or `ConformalRegressor` with a fitted model. It is not changed.
        pool: the unlabelled rows, as the predictor takes them.
        budget: the most rows to ask for. The sets are then about as small as they can be at that number.
        target_size: a mean set size at which to be done. It may differ when a loop is resumed.
        storage: a SQLite file that keeps every question and answer. The same call resumes from it.
        seed: fixes the rows that are drawn.
        sampling: "auto" favours rows of doubtful loss once labels show that this pays; "uniform" never does.
        pool_only: certify the mean loss over the pool's own rows, which is tighter, and not new rows.
    """

    def __init__(
        self,
        predictor: ConformalPredictor,
        pool: Any,
        *,
        budget: int | None = None,
        target_size: float | None = None,
        storage: str | os.PathLike | None = None,
        seed: int = 0,
        sampling: str = "auto",
        pool_only: bool = False,
    ) -> None:
        budget = None if budget is None else check_count("budget", budget)
        seed = check_count("seed", seed, minimum=0)
        check_option("sampling", sampling, ("auto", "uniform"))
        if not isinstance(pool_only, bool | np.bool_):
            raise TypeError(f"pool_only must be True or False, got {pool_only!r}")
        self._target = None if target_size is None else _check_size(target_size)
        self._pool = Pool(predictor, pool, seed)
        guarantee, rows = self._pool.guarantee, self._pool.count
        self._assurance = guarantee.assurance or 0.95
        binary = guarantee.loss is None
        self._terms = Terms(
            limit=guarantee.target / (1 if binary else guarantee.max_loss),
            error=1 - self._assurance,
            pool=rows,
            budget=None if budget is None else min(budget, rows),
            pool_only=bool(pool_only),
            binary=binary,
        )
        settings = {"budget": budget, "seed": seed, "sampling": sampling, "pool_only": bool(pool_only)}
        identity = {} if storage is None else self._pool.identity() | self._promise() | settings
        self._store = Store(storage, identity, self._pool.probe, rows)
        if not self._pool.matches(self._store.probe):
            raise ValueError(
                f"{self._store.path} holds labels that were drawn for another model: its outputs for the "
                "pool differ from this one's. Use that model, or another file"
            )
        self._sampler = Sampler(self._terms, self._pool.guess if sampling == "auto" else None, seed)
        self._referee, self._settled = Referee(self._terms), Settled(self._pool)
        self._certified = (0, np.inf)
        most, fewest = self._terms.budget or rows, rows_needed(1 - self._terms.limit, self._assurance)
        if most < fewest and not pool_only:
            warnings.warn(
                f"{most:,} labels can certify nothing: this guarantee needs at least {fewest:,}", stacklevel=2
            )

    def ask(self, n: int) -> np.ndarray:
        """Up to n positions in the pool, each new; none once the budget or the pool is spent."""
        n = check_count("n", n)
        with self._store.current():
            draws = self._sampler.draw(n, self._store.draws, self._evidence())
            self._store.add_draws(draws)
        return draws.row

    def tell(self, rows: Any, labels: Any) -> None:
        """Store the labels of rows that were asked for, in any order: all of them, or after an error none."""
        with self._store.current():
            rows = check_rows(rows, self._store.numbers)
            labels = check_labels(labels, len(rows), self._pool.sample)
            self._store.add_answers(unstored(rows, labels, self._store.answers))

    def skip(self, rows: Any) -> None:
        """Give up on rows that were asked for. Each counts as the worst loss, for good."""
        with self._store.current():
            rows = check_rows(rows, self._store.numbers)
            skipped = unstored(rows, [None] * len(rows), self._store.answers)
            self._store.add_answers(skipped)
        if skipped:
            warnings.warn(
                "a skipped row counts as the worst loss, so the guarantee holds but the sets are larger; "
                f"nothing can be certified if more than {100 * self._terms.limit:.3g}% of rows are skipped",
                stacklevel=2,
            )

    @property
    def pending(self) -> np.ndarray:
        """The rows asked for and not yet answered, in the order of asking. The first holds up the rest."""
        with self._store.current():
            rows = self._store.draws.row[len(self._evidence()) :].tolist()
            return np.array([row for row in rows if row not in self._store.answers], dtype=np.int64)

    @property
    def labels(self) -> dict[int, Any]:
        """The label of each answered row, or None if it was skipped, in the order of arrival."""
        with self._store.current():
            return {row: _own(label) for row, label in self._store.answers.items()}

    @property
    def done(self) -> bool:
        """Advice to stop; `status.reason` says why. `ask` goes on regardless."""
        return self.status.reason is not None

    @property
    def predictor(self) -> ConformalPredictor:
        """A new predictor with the smallest threshold certified so far. Later labels do not change it."""
        with self._store.current():
            evidence = self._evidence()
            threshold = self._threshold(evidence)
        if threshold == np.inf:
            warnings.warn(
                f"nothing is certified yet ({len(evidence):,} labels counted), so every set is the full set",
                stacklevel=2,
            )
        return self._pool.calibrated(threshold, len(evidence), self._assurance)

    @property
    def status(self) -> Status:
        """The labels used, the certified size and the forecast. Print it."""
        with self._store.current():
            answers, draws, evidence = self._store.answers, self._store.draws, self._evidence()
            threshold, skipped = self._threshold(evidence), list(answers.values()).count(None)
            ahead = self._forecast(evidence, np.array([self._horizon(evidence)]))
            return Status(
                labelled=len(answers) - skipped,
                skipped=skipped,
                pending=len(draws) - len(answers),
                counted=len(evidence),
                certified=threshold < np.inf,
                threshold=threshold,
                size=self._pool.size(threshold),
                forecast_labels=int(ahead.labels[0]),
                forecast_size=float(ahead.size[0]),
                reason=self._reason(evidence, ahead),
            )

    def forecast(self, labels: Any = None) -> Forecast:
        """The sizes expected at these total numbers of labels; by default, up to `status.forecast_labels`."""
        with self._store.current():
            evidence = self._evidence()
            if labels is None:
                counts = np.unique(
                    np.linspace(len(evidence), self._horizon(evidence), 50).round().astype(int)
                )
            else:
                counts = np.array([check_count("labels", count) for count in np.ravel(to_numpy(labels))], int)
                if (counts > (most := self._terms.budget or self._terms.pool)).any():
                    raise ValueError(f"this loop can use at most {most:,} labels, got {counts.max():,}")
            return self._forecast(evidence, counts)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """The certified size against the labels used, with the forecast, the target and the budget."""
        with self._store.current():
            evidence = self._evidence()
            labels, thresholds = self._referee.history(evidence)
            status, ahead = self.status, self.forecast()
        sizes = np.array([self._pool.size(threshold) for threshold in thresholds.tolist()])
        return plots.progress(ax, labels, sizes, status, ahead, self._target, self._terms.budget)

    def _promise(self) -> dict[str, Any]:
        guarantee = self._pool.guarantee
        if guarantee.loss is None:
            return {"confidence": guarantee.confidence, "assurance": self._assurance}
        loss = guarantee.loss if isinstance(guarantee.loss, str) else fingerprint(guarantee.loss)
        bounds = {"max_risk": guarantee.max_risk, "max_loss": guarantee.max_loss}
        return {"loss": loss, **bounds, "assurance": self._assurance}

    def _evidence(self) -> Evidence:
        return self._settled.evidence(self._store.draws, self._store.answers)

    def _threshold(self, evidence: Evidence) -> float:
        if self._certified[0] != len(evidence):
            self._certified = len(evidence), self._referee.threshold(evidence)
        return self._certified[1]

    def _horizon(self, evidence: Evidence) -> int:
        draws = self._store.draws
        most = len(draws) + self._sampler.room(draws)
        return most if self._terms.budget else min(most, max(2 * len(evidence), 200))

    def _forecast(self, evidence: Evidence, labels: np.ndarray) -> Forecast:
        variance = self._referee.loss_variance(evidence)[-1] if len(evidence) else np.nan
        size = self._pool.size(self._threshold(evidence))
        return forecast(labels, evidence, self._terms, variance, self._pool.size, size)

    def _reason(self, evidence: Evidence, ahead: Forecast) -> str | None:
        terms, n, threshold = self._terms, len(evidence), self._threshold(evidence)
        size = self._pool.size(threshold)
        if self._target is not None and threshold < np.inf and size <= self._target:
            return f"the target size of {self._target:g} is certified"
        if n == len(self._store.draws) and self._sampler.room(self._store.draws) == 0:
            return f"the {'budget' if n == terms.budget != terms.pool else 'pool'} is spent"
        if threshold < np.inf:
            return little_to_gain(size, ahead, n * terms.limit, terms.budget is not None, self._target)
        allowed = n * terms.limit
        if allowed >= 5 and n * evidence.risks(np.array([np.inf]))[0] > allowed + 3 * np.sqrt(allowed):
            return "even full sets lose more than is allowed, skipped rows included, so labels will not help"
        return None


def _check_size(size: Any) -> float:
    if isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(f"target_size must be a number, got {size!r}")
    if not 0 < float(size) < np.inf:
        raise ValueError(f"target_size must be positive and finite, got {size}")
    return float(size)


def _own(label: Any) -> Any:
    return list(label) if isinstance(label, list) else label
