"""What the built-in Bayesian models share: checked tables, scaled targets and a versioned state."""

from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from bqcp.checks import check_count, check_option
from bqcp.conformal.density import NormalMixture
from bqcp.conformal.outputs import Outputs
from bqcp.conformal.targets import check_targets
from bqcp.limits import check_limit
from bqcp.models.encoding import TableEncoder

STATE_VERSION = 1


class BayesianModel(BaseEstimator):
    """A subclass fits `posterior_`, a dict of arrays, to encoded rows and standardised targets."""

    _tasks: ClassVar[tuple[str, ...]] = ("regression", "classification")
    task: str
    seed: int
    posterior_: dict[str, Any]

    @property
    def default_score(self) -> str:
        return "density" if self.task == "regression" else "lac"

    def fit(self, X: Any, y: Any) -> Self:
        check_option(f"the task of {type(self).__name__}", self.task, self._tasks)
        check_count("seed", self.seed, minimum=0)
        targets = check_targets(y, self.task)
        encoder = TableEncoder().fit(X)
        rows = encoder.dense(X)
        if len(rows) != len(targets):
            raise ValueError(f"X has {len(rows):,} rows but y has {len(targets):,}")
        if len(rows) < 2:
            raise ValueError(f"{type(self).__name__} needs at least 2 rows to fit, got {len(rows)}")
        if self.task == "regression":
            self._centre, self._spread = _centre_and_spread(targets)
            targets = (targets - self._centre) / self._spread
        else:
            self.classes_, targets = np.unique(targets, return_inverse=True)
            check_limit("classes", len(self.classes_))
        self._held_out = self._fit(rows, targets)
        self.encoder_ = encoder
        return self

    def _fit(self, rows: np.ndarray, targets: np.ndarray) -> Outputs | None:
        """Sets `posterior_`. Returns held-out outputs for the rows, if the model has them."""
        raise NotImplementedError

    def predict_outputs(self, X: Any) -> Outputs:
        raise NotImplementedError

    def held_out_outputs(self) -> Outputs:
        """Outputs for the rows given to `fit`, in order, each from a posterior that left that row out."""
        check_is_fitted(self, "encoder_")
        if self._held_out is None:
            raise ValueError("held-out outputs are not saved with a model; fit it again to get them")
        return self._held_out

    def to_state(self) -> dict:
        check_is_fitted(self, "encoder_")
        params = {name: np.asarray(value).tolist() for name, value in self.get_params().items()}
        state = {"version": STATE_VERSION, "params": params, "encoder": self.encoder_.to_state()}
        if self.task == "regression":
            state["target"] = [self._centre, self._spread]
        else:
            state["classes"] = self.classes_.tolist() if self.classes_.dtype == object else self.classes_
        return state | {"posterior": self.posterior_}

    @classmethod
    def from_state(cls, state: dict) -> Self:
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"this {cls.__name__} was saved in format {state['version']}, and this bqcp reads format "
                f"{STATE_VERSION}; upgrade bqcp"
            )
        model = cls(**state["params"])
        model.encoder_ = TableEncoder.from_state(state["encoder"])
        if model.task == "regression":
            model._centre, model._spread = state["target"]
        else:
            classes = state["classes"]
            model.classes_ = np.array(classes, dtype=object) if isinstance(classes, list) else classes
        model.posterior_, model._held_out = state["posterior"], None
        return model

    def _rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "encoder_")
        return self.encoder_.dense(X)

    def _normal(self, mean: np.ndarray, variance: np.ndarray) -> Outputs:
        """One normal a row, from (n,) standardised moments."""
        return self._mixture(np.ones((1, 1)), mean[:, None], np.sqrt(variance)[:, None])

    def _mixture(self, weights: np.ndarray, means: np.ndarray, scales: np.ndarray) -> Outputs:
        """From (n, M) standardised components, in the target's units."""
        density = NormalMixture(weights, self._centre + self._spread * means, self._spread * scales)
        return Outputs(prediction=density.mean(), scale=density.std(), density=density)


def is_regression(model: BayesianModel) -> bool:
    return model.task == "regression"


def check_theta(theta: Any, size: int) -> np.ndarray:
    vector = np.asarray(theta, dtype=float)
    if vector.shape != (size,):
        raise ValueError(f"theta must have shape ({size},), as in theta_measure(), got {vector.shape}")
    return vector


def _centre_and_spread(targets: np.ndarray) -> tuple[float, float]:
    unit = float(np.abs(targets).max()) or 1.0  # keeps squares finite, and above zero
    scaled = targets / unit
    return float(scaled.mean()) * unit, float(scaled.std()) * unit or 1.0
