"""Log likelihoods whose evidence under a standard normal prior is known, drawn afresh for each seed."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import norm, special_ortho_group
from sklearn.datasets import load_diabetes

from experiments.quadrature_problems import Problem


def _bell(centre: np.ndarray, sd: float) -> Problem:
    truth = norm.logpdf(centre, 0, np.hypot(1, sd)).sum()
    return Problem(lambda t: norm.logpdf(t, centre, sd).sum(1), truth, len(centre), True)


def gaussian(d: int, rng: np.random.Generator, sd: float = 0.3) -> Problem:
    return _bell(rng.normal(0, 0.5, d), sd)


def curved(d: int, rng: np.random.Generator) -> Problem:
    """A ridge along a parabola, in a random plane. The other directions are Gaussian."""
    turn, centre = special_ortho_group.rvs(d, random_state=rng), rng.normal(0, 0.5, d)
    bend = rng.uniform(0.5, 1)

    def f(t):
        u = t @ turn
        ridge = norm.logpdf(u[:, 0], centre[0], 0.7) + norm.logpdf(u[:, 1], bend * u[:, 0] ** 2 - 0.5, 0.2)
        return ridge + norm.logpdf(u[:, 2:], centre[2:], 0.3).sum(1)

    grid, step = np.linspace(-8, 8, 4_001, retstep=True)
    along = norm.logpdf(grid) + norm.logpdf(grid, centre[0], 0.7)
    truth = logsumexp(along + norm.logpdf(bend * grid**2 - 0.5, 0, np.hypot(1, 0.2))) + np.log(step)
    return Problem(f, truth + norm.logpdf(centre[2:], 0, np.hypot(1, 0.3)).sum(), d, True)


def two_modes(d: int, rng: np.random.Generator) -> Problem:
    """Bells of unequal widths and weights, whose centres are 2.4 apart in a random direction."""
    middle, direction, share = rng.normal(0, 0.3, d), rng.normal(size=d), rng.uniform(0.3, 0.7)
    offset = 1.2 * direction / np.linalg.norm(direction)
    a, b, logs = _bell(middle + offset, 0.3), _bell(middle - offset, 0.35), np.log([share, 1 - share])
    truth = np.logaddexp(logs[0] + a.truth, logs[1] + b.truth)
    return Problem(lambda t: np.logaddexp(logs[0] + a.f(t), logs[1] + b.f(t)), truth, d, True)


def regression(d: int, rng: np.random.Generator) -> Problem:
    """The diabetes data's 442 rows, on d − 1 of its columns. The last coordinate is the log noise scale.

    Given the noise, the coefficients integrate in closed form. The noise is integrated on a fine grid.
    """
    X, y = load_diabetes(return_X_y=True)
    X = X[:, rng.permutation(X.shape[1])[: d - 1]]
    X, y = (X - X.mean(0)) / X.std(0), (y - y.mean()) / y.std()
    axes, singular, _ = np.linalg.svd(X, full_matrices=False)
    along = axes.T @ y
    grid, step = np.linspace(-1.5, 1.5, 3_001, retstep=True)
    variances = np.exp(2 * grid)
    inside = norm.logpdf(along, 0, np.sqrt(variances[:, None] + singular**2)).sum(1)
    outside = -0.5 * ((y @ y - along @ along) / variances + (len(y) - d + 1) * np.log(2 * np.pi * variances))
    truth = logsumexp(inside + outside + norm.logpdf(grid)) + np.log(step)
    return Problem(lambda t: norm.logpdf(y, t[:, :-1] @ X.T, np.exp(t[:, -1:])).sum(1), truth, d, True)


LIKELIHOODS = {"Gaussian": gaussian, "curved": curved, "two modes": two_modes, "regression": regression}
