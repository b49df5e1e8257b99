"""The built-in conditional density: normal components whose weights, means and scales depend on x."""

import numpy as np
import torch

from bqcp.checks import check_count
from bqcp.conformal.blocks import row_blocks
from bqcp.conformal.outputs import Outputs, concatenate
from bqcp.limits import check_limit
from bqcp.models.base import BayesianModel, check_prior_scale
from bqcp.models.mixture_network import fit_ensemble, network
from bqcp.quadrature.measures import Indices
from bqcp.tables.containers import TableLike


class MixtureModel(BayesianModel):
    """Five small mixture density networks, each a posterior mode given four fifths of the rows.

    The ensemble stands for the posterior: θ is a member, and the predictive is their average. A smaller
    `prior_scale` gives a density that changes more slowly with x.
    """

    TASKS = ("regression",)

    def __init__(
        self,
        task: str = "regression",
        *,
        components: int = 4,
        hidden: int = 32,
        prior_scale: float = 1.0,
        seed: int = 0,
    ) -> None:
        self.task = task
        self.components = components
        self.hidden = hidden
        self.prior_scale = prior_scale
        self.seed = seed

    def fit_posterior(self, rows: np.ndarray, targets: np.ndarray) -> Outputs:
        components, hidden = check_count("components", self.components), check_count("hidden", self.hidden)
        check_limit("components", components)
        check_limit("hidden units", hidden)
        prior_scale = check_prior_scale(self.prior_scale)
        self.posterior_, folds = fit_ensemble(rows, targets, components, hidden, prior_scale, self.seed)
        parts = [self._outputs(rows[fold], [member]) for member, fold in enumerate(folds)]
        return concatenate(parts)[np.argsort(np.concatenate(folds))]

    def predict_outputs(self, X: TableLike) -> Outputs:
        return self._outputs(self.encode(X), list(range(len(self.posterior_["trend"]))))

    def theta_measure(self) -> Indices:
        """θ is a member of the ensemble."""
        return Indices(len(self.posterior_["trend"]))

    def outputs_at(self, theta: int, X: TableLike) -> Outputs:
        """One member's density."""
        rows, members = self.encode(X), len(self.posterior_["trend"])
        if check_count("theta", theta, minimum=0) >= members:
            raise ValueError(f"theta must be a member from 0 to {members - 1}, got {theta}")
        return self._outputs(rows, [theta])

    def _outputs(self, rows: np.ndarray, members: list[int]) -> Outputs:
        """The average of these members' densities."""
        weights = {name: torch.from_numpy(values[members]) for name, values in self.posterior_.items()}
        tables = np.empty((3, len(rows), len(members) * weights["output"].shape[2] // 3))
        for block in row_blocks(len(rows), weights["hidden"].shape[1]):
            logits, means, scales = network(weights, torch.from_numpy(rows[block]))
            parts = torch.stack([logits.softmax(dim=2), means, scales])
            tables[:, block] = parts.transpose(1, 2).flatten(2).numpy()
        return self.mixture_outputs(*tables)
