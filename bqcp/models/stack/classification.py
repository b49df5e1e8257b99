"""The stack for classes, whose logits are a weighted sum of the members' scores.

The weights are few, so the stack can be judged on the held-out outputs that fitted them.
"""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import optimize, special

from bqcp.conformal.outputs import Outputs
from bqcp.models.stack.members import Linear, fit_members, members_from_state
from bqcp.models.stack.training import Member, TrainingSet

_MAX_POOLED_CELLS = 1_500_000  # The weights are fitted on at most this many rows × classes.
_LOGIT_PENALTY = 1  # The rows that a ridge penalty is worth. It keeps weights finite on separable classes.
_MIN_LOGIT_SHARE = 0.01  # A member with less of the weight is dropped, and so is neither saved nor run.
# These amounts of probability are spread over the classes, so that no member alone can rule one out.
_SHARE_FLOOR = 0.1
_LOGIT_FLOOR = 0.01
_SOFTPLUS_SHARPNESS = 20


@dataclass(frozen=True, eq=False)
class ClassificationStack:
    """The members that earned a weight, and those weights."""

    members: dict[str, Member]
    weights: dict[str, np.ndarray]  # for each member, one weight for each of its `logit_terms`

    def predict(self, X: np.ndarray) -> Outputs:
        """The class probabilities of encoded rows (n, d)."""
        return self.combine({name: member.predict(X) for name, member in self.members.items()})

    def combine(self, outputs: dict[str, np.ndarray]) -> Outputs:
        """The class probabilities, given each member's outputs (n, K)."""
        logits = sum(
            np.tensordot(self.weights[name], logit_terms(name, outputs[name]), 1) for name in outputs
        )
        return Outputs(probabilities=special.softmax(logits, axis=1))

    @classmethod
    def from_state(cls, state: dict) -> Self:
        return cls(members_from_state(state["members"]), state["weights"])


def logit_terms(name: str, outputs: np.ndarray) -> np.ndarray:
    """A member's outputs (n, K) -> the (terms, n, K) that are weighted and added to the logits."""
    classes = outputs.shape[1]
    if name.endswith("_gp"):  # A GP estimates class indicators, and its estimates can be negative.
        positive_part = np.logaddexp(0, _SOFTPLUS_SHARPNESS * outputs) / _SOFTPLUS_SHARPNESS
        return np.stack([outputs, np.log(positive_part + _SHARE_FLOOR / classes)])
    if name == "forest":
        return np.log(outputs + _SHARE_FLOOR / classes)[None]
    if name in ("linear", "boosting", "networks"):
        return np.log(special.softmax(outputs, axis=1) + _LOGIT_FLOOR / classes)[None]
    return outputs[None]


def fit_classification(data: TrainingSet, executor: Executor | None) -> tuple[ClassificationStack, Outputs]:
    """The stack and its held-out outputs."""
    if np.ptp(data.y) == 0:  # With a single class there is nothing to learn but its frequency.
        constant = Linear(np.zeros((data.X.shape[1], data.classes)), data.log_class_frequencies())
        stack = ClassificationStack({"linear": constant}, {"linear": np.ones(1)})
        return stack, stack.predict(data.X)

    fits = fit_members(data, executor)
    pooled = data.sample(_MAX_POOLED_CELLS // data.classes)
    terms = [logit_terms(name, fit.held_out[pooled]) for name, fit in fits.items()]
    starts = np.cumsum([len(part) for part in terms[:-1]])
    found = dict(zip(fits, np.split(pool_logits(np.vstack(terms), data.y[pooled]), starts), strict=True))
    # If no member does better than chance, one stays at weight 0, which makes all classes equally likely.
    weights = {name: part for name, part in found.items() if part.any()} or {"forest": np.zeros(1)}
    stack = ClassificationStack({name: fits[name].member for name in weights}, weights)
    return stack, stack.combine({name: fits[name].held_out for name in weights})


def pool_logits(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Scores (m, n, K) -> weights (m,), none negative, whose weighted sum has the least log loss."""
    scores = scores - scores.mean(axis=2, keepdims=True)
    spreads = scores.std(axis=(1, 2)) + 1e-9
    scores /= spreads[:, None, None]
    truth, flat = scores[:, np.arange(len(y)), y].mean(axis=1), scores.reshape(len(scores), -1)
    penalty = _LOGIT_PENALTY / len(y)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = (weights @ flat).reshape(len(y), -1)
        totals = special.logsumexp(logits, axis=1, keepdims=True)
        gradient = flat @ np.exp(logits - totals).ravel() / len(y) - truth
        value = totals.mean() - weights @ truth
        return value + penalty * weights @ weights, gradient + 2 * penalty * weights

    start = np.full(len(scores), 1 / len(scores))
    weights = optimize.minimize(loss, start, jac=True, bounds=[(0, None)] * len(scores)).x
    return np.where(weights > _MIN_LOGIT_SHARE * weights.sum(), weights, 0) / spreads
