"""The user's rows: everything given to `tune` that has a value for each row, checked and kept together."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from bqcp.checks import name_rows
from bqcp.conformal.box_score import check_box_score
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import check_targets, encode_targets, target_table
from bqcp.conformal.threshold import check_weights
from bqcp.limits import check_limit
from bqcp.models.adapt import adapt
from bqcp.models.encoding import typed_table
from bqcp.models.per_target import name_targets
from bqcp.models.protocols import Params
from bqcp.tables.containers import TableLike, count_rows, take_rows
from bqcp.tables.labels import as_labels, factorize
from bqcp.tables.suspects import find_suspects
from bqcp.tuning.candidates import check_score_keys
from bqcp.tuning.settings import Settings
from bqcp.tuning.slices import SlicesLike, check_slices


@dataclass(frozen=True)
class LabelledRows:
    """n checked rows. Indexing takes the same rows of every field, so a new field follows every split."""

    X: TableLike  # in the container that it came in
    y: np.ndarray | pd.DataFrame  # a frame if there are several labels or real targets
    groups: np.ndarray | None = None
    clusters: np.ndarray | None = None  # integer codes
    weights: np.ndarray | None = None
    outputs: Outputs | None = None  # those of a frozen model
    fit_params: Params | None = None  # the arguments of the model's `fit` that have a value for each row
    schedule: np.ndarray | None = None  # (n, 2) for rows in time: when each is predicted, and labelled
    slices: pd.DataFrame | None = None  # the user's, as a column of booleans for each

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "LabelledRows":
        return LabelledRows(
            *(None if field is None else take_rows(field, rows) for field in vars(self).values())
        )

    @property
    def units(self) -> int:
        """How many exchangeable things these rows are: clusters if there are any, or else rows."""
        return len(self) if self.clusters is None else len(np.unique(self.clusters))

    @property
    def fit_targets(self) -> np.ndarray:
        """y as a model's `fit` takes it."""
        return np.asarray(self.y)

    def importance(self) -> np.ndarray:
        """(n,) what each row counts for under the guarantee, which weighs every cluster alike."""
        weights = np.ones(len(self)) if self.weights is None else self.weights
        return weights if self.clusters is None else weights / np.bincount(self.clusters)[self.clusters]

    def classes(self, task: str) -> np.ndarray | None:
        """The classes that occur, or the names of several real targets; None for a single one."""
        if isinstance(self.y, pd.DataFrame):
            return np.asarray(self.y.columns)
        if task == "regression":
            return None
        return pd.Series(factorize("y", self.y)[1]).to_numpy()


def check_table(X: TableLike) -> TableLike:
    """X in a form whose rows can be taken by position."""
    if sparse.issparse(X):
        X = X.tocsr()
    elif isinstance(X, dict) and not any(getattr(column, "ndim", 1) > 1 for column in X.values()):
        X = pd.DataFrame(X)
    check_limit("rows", count_rows(X))
    return X


def check_rows(
    settings: Settings,
    X: TableLike,
    y: ArrayLike,
    *,
    by: ArrayLike | str | None,
    clusters: ArrayLike | None,
    weights: ArrayLike | None,
    fit_params: Params,
    schedule: np.ndarray | None = None,
    slices: SlicesLike = None,
) -> LabelledRows:
    """The arguments of `tune` as rows. This precedes the split, so that errors name the user's own rows."""
    model = adapt(settings.candidates.model)
    names = name_targets(y, X if model.is_precomputed else None) if settings.task == "regression" else None
    targets = (
        _check_targets(y, settings.task) if names is None else _check_several_targets(y, names, settings)
    )
    settings.guarantee.support_of().check(np.asarray(targets))
    count = count_rows(X)
    if count != len(targets):
        raise ValueError(f"X has {count:,} rows but y has {len(targets):,}")
    rows = LabelledRows(
        typed_table(X) if model.is_builtin else X,
        targets,
        groups=_check_groups(by, count) if settings.by == "group" else None,
        clusters=None if clusters is None else _check_clusters(clusters, count),
        weights=None if weights is None else _check_weights(weights, count, settings),
        fit_params=fit_params or None,
        schedule=schedule,
        slices=check_slices(slices, count),
    )
    if model.is_frozen:
        rows = replace(rows, outputs=_frozen_outputs(settings, rows))
    features, clustered = not model.is_precomputed, clusters is not None
    timed = schedule is not None
    for text in find_suspects(rows.X, y, settings.task, features=features, clustered=clustered, timed=timed):
        warnings.warn(text, stacklevel=3)
    return rows


def _check_targets(y: ArrayLike, task: str) -> np.ndarray | pd.DataFrame:
    targets = check_targets(y, task)
    if task == "multilabel":
        return pd.DataFrame(targets.astype(int), columns=getattr(y, "columns", None))
    if task == "classification" and targets.dtype == object:  # such as the intervals of `pandas.cut`
        codes, labels = factorize("y", targets)
        return pd.Series(labels).to_numpy()[codes]
    return targets


def _check_several_targets(y: ArrayLike, names: np.ndarray, settings: Settings) -> pd.DataFrame:
    if settings.risk == "posterior":
        raise ValueError("risk='posterior' simulates one target a row; for several, use risk='data'")
    score = settings.candidates.score
    check_box_score(
        None if score == "auto" else score if isinstance(score, str) else getattr(score, "name", "custom")
    )
    return pd.DataFrame(target_table(y, names), columns=names)


def _check_groups(by: ArrayLike | None, count: int) -> np.ndarray:
    groups = as_labels("by", by, count)
    check_limit("groups", len(pd.unique(groups)))
    return groups


def _check_clusters(clusters: ArrayLike, count: int) -> np.ndarray:
    codes, names = factorize("clusters", clusters, count)
    if None in names:
        raise ValueError(f"the cluster is missing in {name_rows(codes == names.index(None))}")
    return codes


def _check_weights(weights: ArrayLike, count: int, settings: Settings) -> np.ndarray:
    if settings.guarantee.assurance is not None or settings.guarantee.loss is not None:
        raise ValueError("weights cannot be combined with an assurance or a loss")
    checked = check_weights("weights", weights, count)
    if not checked.any():
        raise ValueError("weights are all zero")
    return checked


def _frozen_outputs(settings: Settings, rows: LabelledRows) -> Outputs:
    """The one pass of a model that nothing here can change."""
    candidates, confidence = settings.candidates, settings.guarantee.confidence
    name = candidates.score_name(candidates.model)
    model = adapt(candidates.model)
    targets = rows.classes(settings.task) if settings.task == "regression" else None
    if model.solver is None or targets is not None:
        outputs = model.outputs(rows.X, settings.task, confidence=confidence, score=name, targets=targets)
    else:
        # A y that the model cannot take is refused before the solves are paid for.
        first = take_rows(rows.X, slice(1))
        probe = model.check_outputs(model.solver.probe_outputs(first), first, settings.task, confidence, name)
        _check_possible(rows, probe[np.zeros(len(rows), int)], settings)
        solved = model.solver.outputs(rows.X, storage=settings.storage, executor=settings.executor)
        outputs = model.check_outputs(solved, rows.X, settings.task, confidence, name)
    if outputs.multilabel and outputs.labels.tolist() == list(range(rows.y.shape[1])):
        outputs = replace(outputs, classes=rows.classes(settings.task))
    _check_possible(rows, outputs, settings)
    check_score_keys(candidates.score_space or {}, candidates.default_score(name, outputs))
    return outputs


def _check_possible(rows: LabelledRows, outputs: Outputs, settings: Settings) -> None:
    """Refuse a class that the model does not know, and a fraction where it gives whole numbers."""
    settings.guarantee.support_of(outputs).check(encode_targets(rows.y, outputs))
