"""What a model says about some rows: all that scores and sets know of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from bqcp.conformal.density import NormalMixture


class Surface(Protocol):
    """A function of a real target for each of n rows: all that is needed to find its level sets."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray | slice) -> Self: ...

    def log_prob(self, y: np.ndarray) -> np.ndarray:
        """(n, m) targets -> (n, m) log densities, -inf outside the support."""

    def knots(self) -> np.ndarray:
        """(n, m) sorted points that resolve every mode, however narrow, and every dip between modes."""


class Density(Surface, Protocol):
    """A predictive density of a real target for each of n rows."""

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(n, count) simulated targets."""


_BY_ROW = ("prediction", "scale", "lower", "upper", "density", "probabilities", "solves")


@dataclass(frozen=True, eq=False)
class Outputs:
    """A model's outputs for n rows, as a score of your own receives them. What is not given is None.

    Example:
        >>> import numpy as np
        >>> outputs = Outputs(prediction=np.array([1.0, 2.0, 3.0]))
        >>> outputs[1:].prediction.tolist(), outputs.scale
        ([2.0, 3.0], None)
    """

    prediction: np.ndarray | None = None  # (n,)
    scale: np.ndarray | None = None  # (n,)
    lower: np.ndarray | None = None  # (n,) a low quantile
    upper: np.ndarray | None = None  # (n,) a high quantile
    density: Density | None = None
    probabilities: np.ndarray | None = None  # (n, K)
    classes: np.ndarray | None = None  # (K,) the label of each column
    multilabel: bool = False  # each column is its own yes or no, so rows need not sum to 1
    solves: Any = None  # of an emulated model: the `RowSolves` that these outputs came from, a layer above

    def __len__(self) -> int:
        return len(next(iter(given_fields(self).values())))

    def __getitem__(self, rows: np.ndarray | slice) -> "Outputs":
        return replace(self, **{name: values[rows] for name, values in given_fields(self).items()})

    @property
    def labels(self) -> np.ndarray:
        """(K,) the classes, which are 0 to K - 1 unless named."""
        if self.classes is not None:
            return self.classes
        return np.arange(0 if self.probabilities is None else self.probabilities.shape[1])

    def to_state(self) -> dict[str, Any]:
        """Plain arrays. Raises TypeError for a density that is not a NormalMixture."""
        state = given_fields(self) | {"multilabel": self.multilabel}
        state.pop("solves", None)
        if isinstance(self.density, NormalMixture):
            state["density"] = [self.density.weights, self.density.means, self.density.scales]
        elif self.density is not None:
            raise TypeError(f"a {type(self.density).__name__} cannot be stored as plain arrays")
        if self.classes is not None:
            classes = np.asarray(self.classes)
            state["classes"] = classes.tolist() if classes.dtype == object else classes
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        fields = dict(state)
        if "density" in fields:
            fields["density"] = NormalMixture.restore(*fields["density"])
        if isinstance(fields.get("classes"), list):
            fields["classes"] = np.array(fields["classes"], dtype=object)
        return cls(**fields)


def given_fields(outputs: Outputs) -> dict[str, Any]:
    """The fields that the model gave and that have one entry a row, by name."""
    return {name: getattr(outputs, name) for name in _BY_ROW if getattr(outputs, name) is not None}


def concatenate(parts: Sequence[Outputs]) -> Outputs:
    """The rows of several outputs of one kind. A density must have a `concatenate` class method."""
    joined: dict[str, Any] = {}
    for name, first in given_fields(parts[0]).items():
        join = type(first).concatenate if name in ("density", "solves") else np.concatenate
        joined[name] = join([getattr(part, name) for part in parts])
    return replace(parts[0], **joined)
