"""Class probabilities as a weighted product of the members' opinions."""

from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import special

from bqcp.conformal.outputs import Outputs
from bqcp.models.stack.members import fit_members, members_from_state
from bqcp.models.stack.pooling import pool_logits
from bqcp.models.stack.rows import Rows, blocks

_POOLED_CELLS = 1_500_000  # rows × classes that the weights are fitted on


@dataclass(frozen=True, eq=False)
class ClassStack:
    members: dict[str, Any]
    weights: dict[str, np.ndarray]  # for each member and for "prior", one weight a term
    log_prior: np.ndarray  # (K,)

    def predict(self, X: np.ndarray) -> Outputs:
        outputs = {name: member.predict(X) for name, member in self.members.items()}
        return Outputs(probabilities=self._combine(outputs, len(X)))

    def _combine(self, outputs: dict[str, np.ndarray], count: int) -> np.ndarray:
        logits = np.tile(self.weights["prior"] * self.log_prior, (count, 1))
        for name in self.members:
            logits += np.tensordot(self.weights[name], _terms(name, outputs[name]), 1)
        return special.softmax(logits, axis=1)

    @classmethod
    def from_state(cls, state: dict) -> Self:
        return cls(members_from_state(state["members"]), state["weights"], state["log_prior"])


def _terms(name: str, output: np.ndarray) -> np.ndarray:
    """(terms, n, K). Logs are floored, so that no member alone can rule a class out."""
    classes = output.shape[1]
    if name == "forest":
        return np.stack([np.log(output + 0.1 / classes), output])
    if name == "kernel":
        return np.stack([output, np.log(np.logaddexp(0, 20 * output) / 20 + 0.1 / classes)])
    return np.log(special.softmax(output, axis=1) + 0.01 / classes)[None]


def fit_classes(rows: Rows, executor: Executor | None) -> tuple[ClassStack, Outputs]:
    """The stack and its held-out outputs."""
    counts = np.bincount(rows.y, minlength=rows.classes)
    log_prior = np.log((counts + 0.5) / (counts + 0.5).sum())
    members, held_out = fit_members(rows, executor) if counts.max() < len(rows) else ({}, {})
    weights = {"prior": np.ones(1)}
    if members:
        used = rows.sample(_POOLED_CELLS // rows.classes)
        terms = {name: _terms(name, output[used]) for name, output in held_out.items()}
        terms["prior"] = np.broadcast_to(log_prior, (1, len(used), rows.classes))
        pooled = pool_logits(np.concatenate(list(terms.values())), rows.y[used])
        ends = np.cumsum([len(part) for part in terms.values()])
        weights = dict(zip(terms, np.split(pooled, ends[:-1]), strict=True))
    stack = ClassStack({name: members[name] for name in members if weights[name].any()}, weights, log_prior)
    parts = [
        stack._combine({name: output[part] for name, output in held_out.items()}, len(rows.y[part]))
        for part in blocks(len(rows), 4_096)
    ]
    return stack, Outputs(probabilities=np.vstack(parts))
