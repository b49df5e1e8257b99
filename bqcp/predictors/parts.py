"""What a predictor is made of: a model, a score and a calibrator.

The workflows read a predictor through its `Parts`, and make new predictors from parts. Parts never change.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, runtime_checkable

import numpy as np

from bqcp.conformal.calibration import Calibration, Guarantee
from bqcp.conformal.distributions import Distributions
from bqcp.conformal.nested import Score
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.conformal.scores import resolve_score
from bqcp.conformal.sets import Sets
from bqcp.models.adapt import adapt
from bqcp.models.protocols import UserModel
from bqcp.predictors.fitted_model import FittedModel
from bqcp.predictors.probe import Ask, BuiltinFits, Probe
from bqcp.predictors.version1 import AttributeSums
from bqcp.tables.containers import TableLike, take_rows

if TYPE_CHECKING:
    from sklearn.model_selection import BaseCrossValidator

ScoreChoice = str | Score | Callable
EXPENSIVE_PROBE_ROWS = 2  # A simulator is checked on so few rows because every prediction pays for them.


@dataclass(frozen=True, eq=False)
class Batch:
    """Rows to calibrate on or to predict, with the checked arguments that came with them."""

    X: TableLike
    y: Any = None
    by: np.ndarray | str | None = None  # (n,) groups, or "class"
    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None
    confidences: tuple[float, ...] = ()  # of the sets that are wanted
    folds: "int | BaseCrossValidator" = 5

    @property
    def groups(self) -> np.ndarray | None:
        return None if isinstance(self.by, str) else self.by

    @property
    def per_class(self) -> bool:
        return isinstance(self.by, str)


class Calibrator(Protocol):
    """A way to turn a model and a score into sets, together with what it learned from labelled rows."""

    name: ClassVar[str]  # as `conformalize` takes it, and as it is saved
    supports: ClassVar[
        frozenset[str]
    ]  # which of by, weights, clusters, assurance, loss, multilabel and boxes

    @property
    def calibration(self) -> Calibration | None:
        """The thresholds on the score, if the sets are made from thresholds."""

    @classmethod
    def calibrate(cls, parts: "Parts", batch: Batch) -> "Parts":
        """Calibrate on labelled rows, and return the result of `parts.calibrated`."""

    def sets(self, parts: "Parts", batch: Batch) -> list[Sets]:
        """The sets of new rows at each of `batch.confidences`, from one pass of the model."""

    def to_state(self) -> dict[str, Any]:
        """Plain values and arrays, for a saved folder."""

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self: ...


@runtime_checkable
class HasPValues(Protocol):
    """A calibrator that can also test a target."""

    def p_values(self, parts: "Parts", batch: Batch) -> np.ndarray:
        """(n,) p-values of `batch.y`, or without targets the (n, K) p-values of every class."""


@runtime_checkable
class HasDistributions(Protocol):
    """A calibrator that can also give the whole distribution of a real target."""

    def distributions(self, parts: "Parts", batch: Batch) -> Distributions: ...


@dataclass(frozen=True, eq=False)
class Parts:
    """A predictor's parts. Before calibration it has no `calibrator`, and its score is not yet resolved."""

    template: UserModel  # the predictor's parameter `model`, which `fit` clones
    model: FittedModel
    guarantee: Guarantee
    conformity_score: ScoreChoice  # as the user chose it
    resolved_score: Score | None = None
    calibrator: Calibrator | None = None
    probe: Probe | AttributeSums | BuiltinFits | None = None  # recognises the model
    notes: Mapping[str, Any] = field(default_factory=dict)  # plain values, saved for the command line

    @property
    def task(self) -> str:
        return self.model.task

    @property
    def classes(self) -> np.ndarray | None:
        return self.model.classes

    @property
    def is_precomputed(self) -> bool:
        return adapt(self.model.members[0].estimator).is_precomputed

    @property
    def calibration(self) -> Calibration | None:
        return None if self.calibrator is None else self.calibrator.calibration

    @property
    def score(self) -> Score:
        assert self.resolved_score is not None, "the score is resolved by calibration"
        return self.resolved_score

    @property
    def score_name(self) -> str | None:
        """The name of the score, if it is known before the model has been asked."""
        choice = self._score_choice()
        name = choice.name if isinstance(choice, Score) else choice
        return name if isinstance(name, str) and name != "auto" else None

    def resolve_score(self, outputs: Outputs) -> Score:
        """The calibrated score, or else the one that the user's choice stands for, given these outputs."""
        return self.resolved_score or resolve_score(self._score_choice(), outputs)

    def outputs(self, X: TableLike) -> Outputs:
        return self.model.outputs(X, self.guarantee.confidence, self.score_name)

    def member_outputs(self, X: TableLike) -> Outputs:
        """The outputs of each fold's model in turn, stacked; or of the one model."""
        each = [
            member.outputs(X, self.guarantee.confidence, self.score_name) for member in self.model.members
        ]
        return each[0] if len(each) == 1 else concatenate(each)

    def calibrated(
        self,
        model: FittedModel,
        score: Score,
        calibrator: Calibrator,
        X: TableLike,
        outputs: Outputs | None = None,
    ) -> Self:
        """These parts after calibration on X. The model's `outputs` for X, if given, save a call."""
        parts = replace(
            self, model=model.remembering(X), resolved_score=score, calibrator=calibrator, probe=None
        )
        if not model.is_users:
            return replace(parts, probe=BuiltinFits.of(model))
        scores = None if calibrator.calibration is None else calibrator.calibration.scores
        return replace(parts, probe=parts.take_probe(X, outputs, scores))

    def probe_outputs(self, X: TableLike) -> Outputs:
        """What the check for a changed model compares. An expensive model gives it for one solve a row."""
        solver = adapt(self.model.members[0].estimator).solver
        return self.member_outputs(X) if solver is None else solver.probe_outputs(self.model.arrange(X))

    def take_probe(
        self, X: TableLike, outputs: Outputs | None, scores: np.ndarray | None, ask: Ask | None = None
    ) -> Probe | None:
        """Probe the model on rows whose outputs and scores may be known. `ask` wraps `probe_outputs`."""
        if adapt(self.model.members[0].estimator).solver is not None:
            X, outputs, scores = take_rows(X, slice(EXPENSIVE_PROBE_ROWS)), None, None
        return Probe.take(ask or self.probe_outputs, X, outputs, scores)

    def model_change(self) -> str | None:
        """How the model differs from the one that was calibrated, if it does."""
        if isinstance(self.probe, BuiltinFits):
            return self.probe.difference(self.model)
        if isinstance(self.probe, AttributeSums):
            return self.probe.difference(self.model.estimator)
        return None if self.probe is None else self.probe.difference(self.probe_outputs)

    def _score_choice(self) -> ScoreChoice:
        if self.resolved_score is not None:
            return self.resolved_score
        if isinstance(self.conformity_score, str) and self.conformity_score == "auto":
            return adapt(self.model.estimator).default_score or "auto"
        return self.conformity_score
