"""Predictions of the stacks that format version 1 of the model "auto" stored. Nothing here is fitted.

Those stacks had a kernel ridge member, a GP member that also gave a standard deviation, and more terms in
the logits. They must go on giving the same sets.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from bqcp.conformal.outputs import Outputs
from bqcp.models.gp import GPModel
from bqcp.models.stack.classification import logit_terms
from bqcp.models.stack.forest import Forest
from bqcp.models.stack.gp import GPMember
from bqcp.models.stack.members import MEMBER_TYPES
from bqcp.models.stack.regression import RegressionStack
from bqcp.models.stack.shape import DensityShape
from bqcp.models.stack.training import Member
from bqcp.models.stack.warp import PowerWarp


@dataclass(frozen=True, eq=False)
class ClassificationStackV1:
    members: dict[str, Member]
    weights: dict[str, np.ndarray]  # for each member and for "prior", one weight for each of its terms
    log_prior: np.ndarray  # (K,)

    def predict(self, X: np.ndarray) -> Outputs:
        logits = np.tile(self.weights["prior"] * self.log_prior, (len(X), 1))
        for name, member in self.members.items():
            logits += np.tensordot(self.weights[name], _logit_terms(name, member.predict(X)), 1)
        return Outputs(probabilities=special.softmax(logits, axis=1))


@dataclass(frozen=True, eq=False)
class _GPWithStd:
    columns: np.ndarray
    model: GPModel

    def predict(self, X: np.ndarray) -> np.ndarray:
        outputs = self.model.predict_outputs(X[:, self.columns])
        return np.column_stack([np.asarray(outputs.prediction), np.asarray(outputs.scale)])


def stack_from_state(state: dict, task: str) -> RegressionStack | ClassificationStackV1:
    """The stack that version 1 stored as `state`."""
    members = {name: _member(name, fields) for name, fields in state["members"].items()}
    if task != "regression":
        return ClassificationStackV1(members, state["weights"], state["log_prior"])
    old = state["shape"]
    shape = DensityShape(
        old["errors"], old["bins"], old["forest"] and Forest(**old["forest"]), old["share"], old["pays"]
    )
    warp, error_forest = PowerWarp(**state["warp"]), Forest(**state["misses"])
    return RegressionStack(members, state["weights"], 1.0, warp, error_forest, state["signal_weights"], shape)


def _member(name: str, fields: dict) -> Member:
    if name == "gp":
        return _GPWithStd(fields["columns"], GPModel.from_state(fields["model"]["model"]))
    if name == "kernel":  # Kernel ridge regression is the mean of a GP, here with a Matérn 3/2 kernel.
        width = len(fields["stretch"])
        kernel = {
            "lengthscales": np.full(width, np.sqrt(3)),
            "variance": 1.0,
            "noise": 0.0,
            "smoothness": 1.5,
        }
        return GPMember(
            np.arange(width), fields["stretch"], kernel, fields["centres"], fields["weights"], fields["mean"]
        )
    return MEMBER_TYPES[name](**fields)


def _logit_terms(name: str, outputs: np.ndarray) -> np.ndarray:
    """(terms, n, K) from a member's outputs (n, K). The forest's probabilities were a term of their own."""
    terms = logit_terms("isotropic_gp" if name == "kernel" else name, outputs)
    return np.vstack([terms, outputs[None]]) if name == "forest" else terms
