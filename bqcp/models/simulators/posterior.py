"""An expensive Bayesian model and its posterior draws, as a model that predictors and `tune` can use."""

from collections.abc import Hashable, Sequence

from numpy.typing import ArrayLike

from bqcp.checks import check_count
from bqcp.conformal.outputs import Outputs
from bqcp.limits import check_limit
from bqcp.models.simulators.calls import Simulate, Simulator
from bqcp.models.simulators.draws import DrawsLike, PosteriorDraws
from bqcp.models.simulators.emulator import Emulator
from bqcp.models.simulators.likelihood import LikelihoodFunction, UserLikelihood
from bqcp.models.simulators.solver import SimulatorSolver
from bqcp.models.simulators.solves import EmulatedModel, check_nodes
from bqcp.quadrature.measures import Empirical, Indices
from bqcp.tables.containers import TableLike


class Posterior:
    """The posterior predictive of a model that is expensive to solve, from a few solves a row.

    Each row is solved at a few of the draws, called nodes. A Gaussian process over θ emulates the solve at
    all the others, and the likelihood is averaged over every draw. A poor emulator makes sets larger, and
    never costs coverage. A Bernoulli or Categorical likelihood makes this a classifier over 0 … K−1.

    Args:
        simulate: the expensive part, called as `simulate(theta, X)` at one θ with some of the rows, in the
            container that they came in. It returns (n,) or (n, k) numbers, and treats each row on its own.
        likelihood: the cheap part, called as `likelihood(prediction, theta)` with such numbers. It returns a
            SciPy or torch distribution of y for those n rows.
        draws: an (S, d) array or a measure, for which θ is a vector. Or a dict of arrays, a table or ArviZ
            data, for which θ is a dict. The draws are copied.
        nodes: the solves that a row gets. With "auto" it gets more while its leave-one-out error is large.
            A number gives every row that many, and "all" solves every draw.
        parameters: the names or positions in θ that `simulate` reads; by default all. Leaving out those
            that only the likelihood reads, such as a noise scale, saves solves.
        max_draws: at most this many draws are kept, chosen at random. A measure gives this many.
        seed: for that choice, and for the emulator's samples.

    Attributes:
        usage: the solves spent so far, the cost of a row, and the emulator's leave-one-out error.

    Example:
        >>> import numpy as np
        >>> from scipy import stats
        >>> import bqcp
        >>> rng = np.random.default_rng(0)
        >>> posterior = bqcp.Posterior(
        ...     simulate=lambda theta, X: np.exp(-theta["rate"] * X),
        ...     likelihood=lambda prediction, theta: stats.norm(prediction, 0.05),
        ...     draws={"rate": rng.normal(0.5, 0.05, 200)},
        ... )
        >>> X = rng.uniform(0, 5, 100)
        >>> y = np.exp(-0.5 * X) + rng.normal(0, 0.05, 100)
        >>> predictor = bqcp.ConformalRegressor(posterior).conformalize(X, y)
        >>> predictor.predict_interval(np.array([2.0])).round(1).tolist()
        [[0.3, 0.4]]
        >>> posterior.usage.solves_per_row
        4.0
    """

    def __init__(
        self,
        simulate: Simulate,
        likelihood: LikelihoodFunction,
        draws: DrawsLike,
        *,
        nodes: int | str = "auto",
        parameters: Sequence[Hashable] | None = None,
        max_draws: int = 256,
        seed: int = 0,
    ) -> None:
        for name, function in (
            ("simulate(theta, X)", simulate),
            ("likelihood(prediction, theta)", likelihood),
        ):
            if not callable(function):
                raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        check_limit("nodes", check_count("max_draws", max_draws))
        seed = check_count("seed", seed, minimum=0)
        kept = PosteriorDraws(draws, max_draws, seed)
        simulator, emulator = (
            Simulator(simulate, kept),
            Emulator(kept.table[:, kept.columns(parameters)], seed),
        )
        model = EmulatedModel(kept.table, emulator, UserLikelihood(likelihood, simulator), check_nodes(nodes))
        self.solver, self.usage = SimulatorSolver(simulator, model, seed), simulator.usage

    def __repr__(self) -> str:
        simulate, model = self.solver.simulator.simulate, self.solver.model
        name = getattr(simulate, "__name__", type(simulate).__name__)
        return f"Posterior({name}, {len(model.draws)} draws, nodes={model.nodes!r})"

    def predict_outputs(self, X: TableLike) -> Outputs:
        """The posterior predictive distribution of each row. Nothing is cached, so each call solves anew.

        Args:
            X: n rows, in any container that `simulate` takes.

        Returns:
            Outputs with a `density` and (n,) `prediction` and `scale`, or with (n, K) `probabilities`.
            Their `solves` have each row's number of nodes, `counts`, and its leave-one-out error, `errors`.

        Example:
            >>> import numpy as np, scipy.stats, bqcp
            >>> posterior = bqcp.Posterior(np.multiply, lambda mean, _: scipy.stats.norm(mean), [1.5, 2.5])
            >>> outputs = posterior.predict_outputs([1.0, 3.0])
            >>> outputs.prediction.tolist(), outputs.solves.counts.tolist()
            ([2.0, 6.0], [2, 2])
        """
        return self.solver.outputs(X)

    def theta_measure(self) -> Empirical | Indices:
        """The posterior over θ, with the variables of a dict flattened in their order.

        Returns:
            An `Empirical` measure over the kept draws, or `Indices(1)` if there is only one.

        Example:
            >>> import numpy as np, scipy.stats, bqcp
            >>> posterior = bqcp.Posterior(np.multiply, lambda mean, _: scipy.stats.norm(mean), [1.5, 2.5])
            >>> posterior.theta_measure()
            <Empirical measure: dimension 1, 2 points>
        """
        return self.solver.model.theta_measure()

    def outputs_at(self, theta: ArrayLike, X: TableLike) -> Outputs:
        """The distribution p(y | x, θ) of each row at one draw, for one solve a row.

        Args:
            theta: one of the points of `theta_measure()`.
            X: n rows, as for `predict_outputs`.

        Returns:
            Outputs as from `predict_outputs`, without `solves`.

        Example:
            >>> import numpy as np, scipy.stats, bqcp
            >>> posterior = bqcp.Posterior(np.multiply, lambda mean, _: scipy.stats.norm(mean), [1.5, 2.5])
            >>> posterior.outputs_at([1.5], [2.0]).prediction.tolist()
            [3.0]
        """
        return self.solver.outputs_at(self.solver.model.position(theta), X)
