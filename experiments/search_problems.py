"""Search problems whose answers are known, shared by the search experiments and tests."""

from functools import cache

import numpy as np
from scipy import optimize
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist
from scipy.special import ndtr
from scipy.stats import norm, qmc

import bqcp

ALPHA = 0.1
X = (np.arange(64) + 0.5) / 64
BAND_SPACE = {
    "lam": bqcp.Real(0.5, 5),
    "gamma": bqcp.Real(0, 2.5),
    "beta": bqcp.Real(0.05, 1),
    "c": bqcp.Real(-1, 2),
}


def band_risks(thetas: np.ndarray, params: dict) -> np.ndarray:
    """The exact miscoverage of c·x ± λ·w(x) under each θ, (n, 3) -> (n,)."""
    width = (params["beta"] + X) ** params["gamma"]
    half = params["lam"] * width / width.mean()
    offset = params["c"] * X - 0.15 * thetas[:, :1] - (1 + 0.4 * thetas[:, 1:2]) * X
    scale = np.exp(0.25 * thetas[:, 2:3]) * (0.15 + 2 * X**2)
    return (ndtr((offset - half) / scale) + ndtr((-offset - half) / scale)).mean(axis=1)


def band(theta: np.ndarray, params: dict) -> tuple[float, float]:
    """One call: the size and the risk at one θ."""
    return 2 * params["lam"], float(band_risks(theta[None], params)[0])


def band_true_risk(params: dict) -> float:
    """θ₀ and θ₁ integrate in closed form, and θ₂ by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(24)
    width = (params["beta"] + X) ** params["gamma"]
    half, offset = params["lam"] * width / width.mean(), (params["c"] - 1) * X
    scale = np.sqrt(0.15**2 + (0.4 * X) ** 2 + (np.exp(0.25 * nodes[:, None]) * (0.15 + 2 * X**2)) ** 2)
    risks = (ndtr((offset - half) / scale) + ndtr((-offset - half) / scale)).mean(axis=1)
    return float(risks @ weights / weights.sum())


def band_corrected_size(params: dict) -> float:
    """The size once λ is moved to a true risk of exactly α."""
    return 2 * optimize.brentq(lambda lam: band_true_risk({**params, "lam": lam}) - ALPHA, 1e-3, 1e4)


@cache
def band_optimum() -> float:
    def size(shape: np.ndarray) -> float:
        return band_corrected_size({"gamma": shape[0], "beta": shape[1], "c": 1.0})

    return float(optimize.minimize(size, [1.5, 0.5], bounds=[(0, 2.5), (0.05, 1)]).fun)


def band_regret(params: dict) -> float:
    return band_corrected_size(params) / band_optimum() - 1


def normal_draws(count: int, dimensions: int, seed: int) -> np.ndarray:
    """Scrambled Sobol draws from N(0, I); `count` is a power of two."""
    return norm.ppf(qmc.Sobol(dimensions, rng=seed).random(count))


def hidden_band(dimensions: int, seed: int):
    """The same problem, with its three θ as unknown orthonormal directions among many."""
    basis = np.linalg.qr(np.random.default_rng(seed).normal(size=(dimensions, 3)))[0]
    return lambda theta, params: band(theta @ basis, params)


class FoldProblem:
    """Tune a GP regressor's lengthscales, noise and score exponent on a simulated table; θ is a fold.

    An evaluation fits on four folds and returns the mean 90% conformal width on the fifth. `true_size`
    fits on all five and measures the width on many fresh rows.
    """

    def __init__(self, seed: int, rows: int = 300) -> None:
        rng = np.random.default_rng(seed)
        features = 4 + seed % 5
        x = rng.normal(size=(rows + 1500, features))
        relevance = np.exp(rng.uniform(-3, 0.3, features))
        relevance[0] = 1
        waves = rng.normal(size=(features, 40)) * relevance[:, None]
        signal = np.cos(x @ waves + rng.uniform(0, 2 * np.pi, 40)) @ rng.normal(size=40)
        y = signal / signal.std() + rng.uniform(0.05, 0.4) * rng.standard_t(6, len(x))
        self.x, self.y, self.rows = x, (y - y.mean()) / y.std(), rows
        self.space = {f"length{column}": bqcp.Real(0.1, 30, log=True) for column in range(features)}
        self.space |= {"noise": bqcp.Real(1e-4, 1, log=True), "power": bqcp.Real(0, 1.5)}
        self.start = dict.fromkeys(self.space, 1.0) | {"noise": 0.1}

    def __call__(self, fold: int, params: dict) -> float:
        held = np.arange(self.rows) % 5 == fold
        return self._width(np.flatnonzero(~held), np.flatnonzero(held), params)

    def true_size(self, params: dict) -> float:
        return self._width(np.arange(self.rows), np.arange(self.rows, len(self.y)), params)

    def _width(self, fit: np.ndarray, held: np.ndarray, params: dict) -> float:
        x = self.x / [params[f"length{column}"] for column in range(self.x.shape[1])]
        factor = cholesky(
            np.exp(-cdist(x[fit], x[fit], "sqeuclidean") / 2) + params["noise"] * np.eye(len(fit)), lower=True
        )
        cross = solve_triangular(factor, np.exp(-cdist(x[fit], x[held], "sqeuclidean") / 2), lower=True)
        error = np.abs(self.y[held] - solve_triangular(factor, self.y[fit], lower=True) @ cross)
        scale = np.sqrt(1 + params["noise"] - (cross**2).sum(axis=0)) ** params["power"]
        return float(2 * np.quantile(error / scale, 0.9) * scale.mean())
