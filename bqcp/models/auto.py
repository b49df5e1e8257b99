"""The default model: several model families, stacked on their held-out outputs."""

from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from bqcp.checks import check_count, check_option, count_rows
from bqcp.conformal.labels import factorize
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.conformal.targets import check_targets
from bqcp.limits import check_limit
from bqcp.models.encoding import TableEncoder
from bqcp.models.stack.classes import ClassStack, fit_classes
from bqcp.models.stack.features import apply_level_means, fit_level_means
from bqcp.models.stack.members import to_state
from bqcp.models.stack.regression import RegressionStack, fit_regression
from bqcp.models.stack.rows import Rows, blocks
from bqcp.storage.state import newer_format

VERSION = 1
MIN_ROWS = 4


class AutoModel(BaseEstimator):
    """Trees, kernels, linear models and networks, weighted by how they do on rows they were not fitted on.

    X is a table of numbers, categories and dates, with missing values. A multilabel task gets one stack
    for each label.
    """

    def __init__(self, task: str = "regression", *, seed: int = 0) -> None:
        self.task = task
        self.seed = seed

    @property
    def default_score(self) -> str:
        """Once fitted, "density" where held-out errors were clearly skewed or had several modes."""
        if self.task != "regression":
            return "lac"
        return "density" if hasattr(self, "stacks_") and self.stacks_[0].shape.pays else "normalized"

    def fit(self, X: Any, y: Any, *, clusters: Any = None, executor: Executor | None = None) -> Self:
        """Rows of one of the `clusters` are held out together. `executor` fits members side by side."""
        check_option("task", self.task, ("regression", "classification", "multilabel"))
        seed = check_count("seed", self.seed, 0)
        classes, targets = self._read_targets(y)
        if count_rows(X) != len(targets[0]):
            raise ValueError(f"X has {count_rows(X):,} rows but y has {len(targets[0]):,}")
        if count_rows(X) < MIN_ROWS:
            raise ValueError(f"the model 'auto' needs at least {MIN_ROWS} rows to fit, got {count_rows(X)}")
        check_limit("class cells for 'auto'", 0 if classes is None else len(classes) * count_rows(X))
        if clusters is not None:
            clusters = factorize("clusters", clusters, count_rows(X))[0]
        encoder = TableEncoder().fit(X)
        dense, codes = encoder.dense(X), encoder.wide_codes(X)
        fits = []
        for target in targets:
            count = 0 if classes is None else 2 if self.task == "multilabel" else len(classes)
            rows = Rows(dense, target, count, seed, clusters)
            means, encoded = fit_level_means(codes, rows)
            rows = replace(rows, X=np.hstack([dense, encoded]))
            fits.append((means, *(fit_classes if count else fit_regression)(rows, executor)))
        self.encoder_, self.classes_ = encoder, classes
        self.level_means_, self.stacks_, held_out = zip(*fits, strict=True)
        self._held_out = self._join(held_out)
        return self

    def predict_outputs(self, X: Any) -> Outputs:
        self._check_fitted()
        dense, codes = self.encoder_.dense(X), self.encoder_.wide_codes(X)
        outputs = []
        for means, stack in zip(self.level_means_, self.stacks_, strict=True):
            parts = [
                stack.predict(np.hstack([dense[rows], apply_level_means(codes[rows], means)]))
                for rows in blocks(len(dense), 4_096)
            ]
            outputs.append(concatenate(parts))
        return self._join(outputs)

    def held_out_outputs(self) -> Outputs:
        """Outputs for the fitted rows, in order, from members that were not fitted on the row."""
        self._check_fitted()
        if not hasattr(self, "_held_out"):
            raise ValueError("held-out outputs are not saved with the model; fit it again")
        return self._held_out

    def to_state(self) -> dict:
        self._check_fitted()
        return {
            "version": VERSION,
            "params": self.get_params(),
            "encoder": self.encoder_.to_state(),
            "classes": None if self.classes_ is None else self.classes_.tolist(),
            "level_means": list(self.level_means_),
            "stacks": [to_state(stack) for stack in self.stacks_],
        }

    @classmethod
    def from_state(cls, state: dict) -> Self:
        if state["version"] > VERSION:
            raise ValueError(newer_format("the model 'auto'", state["version"], VERSION))
        self = cls(**state["params"])
        self.encoder_ = TableEncoder.from_state(state["encoder"])
        self.classes_ = None if state["classes"] is None else _label_array(state["classes"])
        kind = RegressionStack if self.task == "regression" else ClassStack
        self.level_means_ = tuple(state["level_means"])
        self.stacks_ = tuple(kind.from_state(stack) for stack in state["stacks"])
        return self

    def _read_targets(self, y: Any) -> tuple[np.ndarray | None, list[np.ndarray]]:
        """The classes, and the (n,) target of each stack."""
        checked = check_targets(y, self.task)
        if self.task == "regression":
            return None, [checked]
        if self.task == "multilabel":
            check_limit("labels for 'auto'", checked.shape[1])
            return _label_array(list(getattr(y, "columns", range(checked.shape[1])))), list(checked.T * 1)
        codes, labels = factorize("y", checked)
        check_limit("classes", len(labels))
        return _label_array(labels), [codes]

    def _join(self, outputs: Any) -> Outputs:
        if self.task != "multilabel":
            return replace(outputs[0], classes=self.classes_)
        probabilities = np.column_stack([part.probabilities[:, 1] for part in outputs])
        return Outputs(probabilities=probabilities, classes=self.classes_, multilabel=True)

    def _check_fitted(self) -> None:
        if not hasattr(self, "stacks_"):
            raise NotFittedError("the model 'auto' is not fitted: call fit first")


def _label_array(labels: list) -> np.ndarray:
    numeric = {type(label) for label in labels} in ({int}, {float}, {bool})
    return np.array(labels) if numeric else np.fromiter(labels, object)
