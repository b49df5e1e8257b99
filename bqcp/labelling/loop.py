"""Ask for labels in batches, and hold a guarantee whenever the user stops."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import check_count, check_option, to_numpy
from bqcp.conformal.threshold import rows_needed
from bqcp.labelling.answers import AnswerScorer, check_labels, check_rows, new_answers
from bqcp.labelling.certificate import ThresholdTest
from bqcp.labelling.control_variates import add_control_variates, rows_of_blocks
from bqcp.labelling.draws import LoopSettings, RowDraws
from bqcp.labelling.forecast import Forecast, forecast_sizes
from bqcp.labelling.loss_model import LossLearner
from bqcp.labelling.plots import plot_progress
from bqcp.labelling.pool import Pool
from bqcp.labelling.proxy import ProxyLabels, ProxyLike
from bqcp.labelling.sample import LabelledSample
from bqcp.labelling.sampling import RowSampler
from bqcp.labelling.status import Status, reason_to_stop
from bqcp.labelling.store import Label, LabelStore
from bqcp.predictors.base import ConformalPredictor
from bqcp.storage.fingerprint import fingerprint
from bqcp.tables.containers import TableLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_DEFAULT_ASSURANCE = 0.95
_SHORTEST_FORECAST = 200  # labels, where there is no budget to forecast for
_FORECAST_POINTS = 50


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
        proxy: a cheap label for each row of the pool, or a function that gives them for some of its rows.
            None or NaN stands for no label. A good proxy saves true labels; a wrong one keeps the guarantee.

    Example:
        >>> from bqcp import ActiveCalibrator, ConformalRegressor
        >>> targets = np.random.default_rng(0).normal(size=5000)
        >>> loop = ActiveCalibrator(ConformalRegressor("precomputed"), np.zeros(5000), budget=500)
        >>> while not loop.done:
        ...     rows = loop.ask(100)
        ...     loop.tell(rows, targets[rows])
        >>> loop.predictor.predict_interval([10.0]).round().tolist()
        [[8.0, 12.0]]
    """

    def __init__(
        self,
        predictor: ConformalPredictor,
        pool: TableLike,
        *,
        budget: int | None = None,
        target_size: float | None = None,
        storage: str | os.PathLike | None = None,
        seed: int = 0,
        sampling: str = "auto",
        pool_only: bool = False,
        proxy: ProxyLike | None = None,
    ) -> None:
        budget = None if budget is None else check_count("budget", budget)
        seed = check_count("seed", seed, minimum=0)
        check_option("sampling", sampling, ("auto", "uniform"))
        if not isinstance(pool_only, bool | np.bool_):
            raise TypeError(f"pool_only must be True or False, got {pool_only!r}")
        self._target = None if target_size is None else _check_size(target_size)

        self._pool = Pool(predictor, pool, seed, has_target=target_size is not None)
        self._proxy = None if proxy is None else ProxyLabels(proxy, self._pool)
        guarantee = self._pool.guarantee
        self._assurance = guarantee.assurance or _DEFAULT_ASSURANCE
        self._settings = settings = LoopSettings(
            limit=guarantee.target / (1 if guarantee.loss is None else guarantee.max_loss),
            error=1 - self._assurance,
            pool_size=self._pool.count,
            budget=None if budget is None else min(budget, self._pool.count),
            pool_only=bool(pool_only),
            binary=guarantee.loss is None,
            has_proxy=proxy is not None,
        )
        self._learner = LossLearner(settings, (self._proxy or self._pool).loss_features)
        self._sampler = RowSampler(settings, self._learner if sampling == "auto" else None, seed)
        self._scorer, self._test = AnswerScorer(self._pool), ThresholdTest(settings)
        self._certified = (0, np.inf)  # a number of labels, and the threshold that they certify

        options = {"budget": budget, "seed": seed, "sampling": sampling, "pool_only": settings.pool_only}
        options |= {} if self._proxy is None else {"proxy": self._proxy.identity()}
        self._store = self._open_store(storage, options)
        self._warn_of_too_few_rows()

    def ask(self, n: int) -> np.ndarray:
        """Draw rows to label.

        Args:
            n: the most rows to draw.

        Returns:
            Positions in the pool that were never asked for before; none once the budget or the pool is spent.

        Example:
            >>> from bqcp import ActiveCalibrator, ConformalRegressor
            >>> loop = ActiveCalibrator(ConformalRegressor("precomputed"), np.zeros(500), budget=50)
            >>> len(loop.ask(40)), len(loop.ask(40))
            (40, 10)
        """
        n = check_count("n", n)
        with self._current_sample() as sample:
            draws = self._sampler.draw(n, self._store.draws, sample)
            self._pool.evaluate(draws.row)  # if the model fails on a row, nobody has paid for its label
            if self._proxy is not None:
                self._proxy.record(rows_of_blocks(self._store.draws, draws, self._sampler), self._store)
            self._store.add_draws(draws)
        return draws.row

    def tell(self, rows: ArrayLike, labels: ArrayLike) -> None:
        """Store true labels: all of them, or after an error none. A stored label cannot be changed.

        Args:
            rows: positions that `ask` gave, in any order and any batches.
            labels: the label of each.

        Example:
            >>> from bqcp import ActiveCalibrator, ConformalRegressor
            >>> loop = ActiveCalibrator(ConformalRegressor("precomputed"), np.zeros(500))
            >>> loop.tell(loop.ask(2), [0.5, -1.5])
            >>> list(loop.labels.values())
            [0.5, -1.5]
        """
        with self._store.current():
            positions = check_rows(rows, self._store.numbers)
            checked = check_labels(labels, len(positions), self._pool)
            self._store.add_answers(new_answers(positions, checked, self._store.answers))

    def skip(self, rows: ArrayLike) -> None:
        """Give up on rows that cannot be labelled. Each counts as the worst loss, for good, with a warning.

        Args:
            rows: positions that `ask` gave.

        Example:
            >>> from bqcp import ActiveCalibrator, ConformalRegressor
            >>> loop = ActiveCalibrator(ConformalRegressor("precomputed"), np.zeros(500))
            >>> with warnings.catch_warnings(action="ignore"):
            ...     loop.skip(loop.ask(1))
            >>> loop.status.skipped
            1
        """
        with self._store.current():
            positions = check_rows(rows, self._store.numbers)
            skipped = new_answers(positions, [None] * len(positions), self._store.answers)
            self._store.add_answers(skipped)
        if skipped:
            warnings.warn(
                "a skipped row counts as the worst loss, so the guarantee holds but the sets are larger; "
                f"nothing can be certified if over {100 * self._settings.limit:.3g}% of rows are skipped",
                stacklevel=2,
            )

    @property
    def pending(self) -> np.ndarray:
        """The rows asked for and not yet answered, in the order of asking. The first holds up the rest."""
        with self._store.current():
            rows = self._store.draws.row.tolist()
            return np.array([row for row in rows if row not in self._store.answers], dtype=np.int64)

    @property
    def labels(self) -> dict[int, Label | None]:
        """The label of each answered row, or None if it was skipped, in the order of arrival."""
        with self._store.current():
            answers = self._store.answers.items()
            return {row: list(label) if isinstance(label, list) else label for row, label in answers}

    @property
    def done(self) -> bool:
        """Advice to stop; `status.reason` says why. `ask` goes on regardless."""
        return self.status.reason is not None

    @property
    def predictor(self) -> ConformalPredictor:
        """A new predictor with the smallest threshold certified so far. Later labels do not change it."""
        with self._current_sample() as sample:
            threshold = self._threshold(sample)
            predictor = self._pool.predictor(threshold, len(sample), self._assurance)
        if threshold == np.inf:
            warnings.warn(
                f"nothing is certified yet ({len(sample):,} labels counted), so every set is the full set",
                stacklevel=2,
            )
        return predictor

    @property
    def status(self) -> Status:
        """The labels used, the certified size and the forecast. Print it."""
        with self._current_sample() as sample:
            return self._assess(sample)

    def forecast(self, labels: ArrayLike | None = None) -> Forecast:
        """Forecast the mean set size that more labels would certify. This is advice, and no guarantee.

        Args:
            labels: total numbers of labels. By default they run from now to `status.forecast_labels`.

        Returns:
            A `Forecast` with the arrays `labels`, `size`, `low` and `high`.

        Example:
            >>> from bqcp import ActiveCalibrator, ConformalRegressor
            >>> loop = ActiveCalibrator(ConformalRegressor("precomputed"), np.zeros(5000))
            >>> loop.tell(loop.ask(300), np.random.default_rng(0).normal(size=300))
            >>> bool(loop.forecast([3000]).size[0] < loop.status.size)
            True
        """
        with self._current_sample() as sample:
            if labels is None:
                return self._forecast(sample, self._forecast_points(sample))
            counts = np.array([check_count("labels", count) for count in np.ravel(to_numpy(labels))], int)
            if (counts > (most := self._settings.budget or self._settings.pool_size)).any():
                raise ValueError(f"this loop can use at most {most:,} labels, got {counts.max():,}")
            return self._forecast(sample, counts)

    def plot(self, ax: "Axes | None" = None) -> "Figure":
        """Plot the certified size against the labels used, with the forecast, the target and the budget.

        Args:
            ax: the Matplotlib axes to draw on. By default a new figure is made.

        Returns:
            The figure.

        Example:
            >>> from bqcp import ActiveCalibrator, ConformalRegressor
            >>> loop = ActiveCalibrator(ConformalRegressor("precomputed"), np.zeros(5000))
            >>> loop.tell(loop.ask(300), np.random.default_rng(0).normal(size=300))
            >>> loop.plot().axes[0].get_xlabel()
            'labels'
        """
        with self._current_sample() as sample:
            labels, thresholds = self._test.history(sample)
            sizes = np.array([self._size(sample, threshold) for threshold in thresholds.tolist()])
            status, forecast = self._assess(sample), self._forecast(sample, self._forecast_points(sample))
        return plot_progress(ax, labels, sizes, status, forecast, self._target, self._settings.budget)

    def _assess(self, sample: LabelledSample) -> Status:
        """The loop's steps once labels are in: certify, measure, forecast, and decide whether to stop."""
        draws, answers = self._store.draws, self._store.answers
        threshold = self._threshold(sample)
        size = self._size(sample, threshold)
        forecast = self._forecast(sample, np.array([self._horizon(sample)]))
        reason = reason_to_stop(
            sample,
            self._settings,
            size=size if threshold < np.inf else None,
            target=self._target,
            forecast=forecast,
            is_spent=len(sample) == len(draws) and self._sampler.room(draws) == 0,
        )
        skipped = list(answers.values()).count(None)
        return Status(
            labelled=len(answers) - skipped,
            skipped=skipped,
            pending=len(draws) - len(answers),
            counted=len(sample),
            certified=threshold < np.inf,
            threshold=threshold,
            size=size,
            forecast_labels=int(forecast.labels[0]),
            forecast_size=float(forecast.size[0]),
            reason=reason,
            model_calls=self._pool.model_calls,
        )

    @contextmanager
    def _current_sample(self) -> Iterator[LabelledSample]:
        """The answers that count, scored. No other thread or process changes the store during the block."""
        store, proxy = self._store, self._proxy
        if proxy is not None:
            # Control variates are stored before they are used, so no certificate is ever worked out twice.
            with store.current():
                proxy.restore(store)
                sample = self._scorer.sample(store.draws, store.answers)
                adjusted = add_control_variates(sample, store.adjusted, self._sampler, self._learner)
                store.add_adjusted(adjusted[len(store.adjusted) :])
        with store.current():
            sample = self._scorer.sample(store.draws, store.answers)
            if proxy is not None:
                proxy.restore(store)
                sample = replace(sample.first(len(store.adjusted)), draws=store.adjusted)
            yield sample

    def _threshold(self, sample: LabelledSample) -> float:
        if self._certified[0] != len(sample):
            self._certified = len(sample), self._test.threshold(sample)
        return self._certified[1]

    def _size(self, sample: LabelledSample, threshold: float) -> float:
        return self._pool.mean_size(threshold, max(sample.draws.rows_seen, len(sample)))

    def _horizon(self, sample: LabelledSample) -> int:
        """The number of labels to forecast for: the budget, or else twice the labels so far."""
        most = len(self._store.draws) + self._sampler.room(self._store.draws)
        return most if self._settings.budget else min(most, max(2 * len(sample), _SHORTEST_FORECAST))

    def _forecast_points(self, sample: LabelledSample) -> np.ndarray:
        return np.unique(
            np.linspace(len(sample), self._horizon(sample), _FORECAST_POINTS).round().astype(int)
        )

    def _forecast(self, sample: LabelledSample, labels: np.ndarray) -> Forecast:
        variance = self._test.loss_variance(sample)[-1] if len(sample) else np.nan
        size_at = partial(self._size, sample)
        return forecast_sizes(
            labels, sample, self._settings, variance, size_at, size_at(self._threshold(sample))
        )

    def _open_store(self, path: str | os.PathLike | None, options: dict) -> LabelStore:
        """Refuses a file that was made for another job or another model."""
        if path is None:
            return LabelStore(None, {}, self._settings)
        guarantee = self._pool.guarantee
        if guarantee.loss is None:
            limits: dict = {"confidence": guarantee.confidence}
        else:
            loss = guarantee.loss if isinstance(guarantee.loss, str) else fingerprint(guarantee.loss)
            limits = {"loss": loss, "max_risk": guarantee.max_risk, "max_loss": guarantee.max_loss}
        limits |= {} if guarantee.support is None else {"support": guarantee.support}
        identity = self._pool.identity() | limits | {"assurance": self._assurance} | options
        store = LabelStore(path, identity, self._settings)
        if not self._pool.has_model_of(store.model_summary(self._pool.model_summary)):
            raise ValueError(
                f"{store.path} holds labels that were drawn for another model: its outputs for the "
                "pool differ from this one's. Use that model, or another file"
            )
        return store

    def _warn_of_too_few_rows(self) -> None:
        settings = self._settings
        most, fewest = settings.budget or settings.pool_size, rows_needed(1 - settings.limit, self._assurance)
        if most < fewest and not settings.pool_only:
            warnings.warn(
                f"{most:,} labels can certify nothing: this guarantee needs at least {fewest:,}", stacklevel=3
            )
        if settings.has_proxy and self._sampler.block_size(RowDraws.none(), 1) < 2:
            warnings.warn(
                f"the proxy can hardly help, because it needs unlabelled rows to spare and the pool has only "
                f"{settings.pool_size:,}; give a budget of at most half the pool, and best a tenth",
                stacklevel=3,
            )


def _check_size(size: float) -> float:
    if isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(f"target_size must be a number, got {size!r}")
    if not 0 < float(size) < np.inf:
        raise ValueError(f"target_size must be positive and finite, got {size}")
    return float(size)
