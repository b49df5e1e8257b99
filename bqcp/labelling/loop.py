"""Ask for labels in batches, and hold a guarantee whenever the user stops."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bqcp.checks import check_count, check_option, to_numpy
from bqcp.conformal.risk import check_positive
from bqcp.conformal.threshold import rows_needed
from bqcp.labelling.certificate import LabelledSample, LoopSettings, RowDraws, ThresholdTest
from bqcp.labelling.pool import AnswerScorer, Pool, check_labels, check_rows, new_answers
from bqcp.labelling.proxy import ProxyLabels, ProxyLike, add_control_variates, rows_of_blocks
from bqcp.labelling.sampling import LossLearner, RowSampler
from bqcp.labelling.status import Forecast, Progress, Status
from bqcp.labelling.store import Label, LabelStore
from bqcp.predictors.base import ConformalPredictor
from bqcp.tables.containers import TableLike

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
        self._target = None if target_size is None else check_positive("target_size", target_size)

        self._pool = Pool(predictor, pool, seed, has_target=target_size is not None)
        self._proxy = None if proxy is None else ProxyLabels(proxy, self._pool)
        guarantee = self._pool.guarantee
        self._settings = settings = LoopSettings(
            limit=guarantee.target / (1 if guarantee.loss is None else guarantee.max_loss),
            error=1 - guarantee.risk_rule.assurance,
            pool_size=self._pool.count,
            budget=None if budget is None else min(budget, self._pool.count),
            pool_only=bool(pool_only),
            binary=guarantee.loss is None,
            has_proxy=proxy is not None,
        )
        self._learner = LossLearner(settings, (self._proxy or self._pool).loss_features)
        self._sampler = RowSampler(settings, self._learner if sampling == "auto" else None, seed)
        self._scorer, self._test = AnswerScorer(self._pool), ThresholdTest(settings)

        options = {"budget": budget, "seed": seed, "sampling": sampling, "pool_only": settings.pool_only}
        options |= {} if self._proxy is None else {"proxy": self._proxy.identity()}
        identity = {} if storage is None else self._pool.identity() | options
        self._store = LabelStore(storage, identity, settings)
        if storage is not None:
            self._pool.check_stored_model(self._store)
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
            positions = check_rows(rows, self._store.asked)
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
            positions = check_rows(rows, self._store.asked)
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
            threshold = self._test.threshold(sample)
            predictor = self._pool.predictor(threshold, len(sample))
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
            progress, answers = self._progress(sample), self._store.answers
            forecast = progress.forecast(np.array([progress.horizon]))
            skipped = list(answers.values()).count(None)
            return Status(
                labelled=len(answers) - skipped,
                skipped=skipped,
                pending=len(self._store.draws) - len(answers),
                counted=len(sample),
                certified=progress.threshold < np.inf,
                threshold=progress.threshold,
                size=progress.size,
                forecast_labels=progress.horizon,
                forecast_size=float(forecast.size[0]),
                reason=progress.reason_to_stop(forecast),
                model_calls=self._pool.model_calls,
            )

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
        if labels is not None:
            labels = np.array([check_count("labels", count) for count in np.ravel(to_numpy(labels))], int)
            if (labels > (most := self._settings.budget or self._settings.pool_size)).any():
                raise ValueError(f"this loop can use at most {most:,} labels, got {labels.max():,}")
        with self._current_sample() as sample:
            return self._progress(sample).forecast(labels)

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
            return self._progress(sample).plot(ax)

    def _progress(self, sample: LabelledSample) -> Progress:
        most = len(self._store.draws) + self._sampler.room(self._store.draws)
        return Progress(sample, self._test, self._pool, self._target, most)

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

    def _warn_of_too_few_rows(self) -> None:
        settings = self._settings
        most = settings.budget or settings.pool_size
        fewest = rows_needed(1 - settings.limit, self._pool.guarantee.assurance)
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
