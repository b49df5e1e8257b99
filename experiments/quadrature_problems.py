"""Integrands whose integrals are known, drawn afresh for each seed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import qmc

from bqcp.quadrature.measures import Gaussian, MeasureLike, Uniform


@dataclass(frozen=True)
class Problem:
    """f, (n, d) -> (n,), under the standard Gaussian or on the unit cube."""

    f: Callable[[np.ndarray], np.ndarray]
    truth: float
    dimension: int
    gaussian: bool
    noisy: bool = False

    @property
    def measure(self) -> MeasureLike:
        zeros = np.zeros(self.dimension)
        return Gaussian(zeros, 1.0) if self.gaussian else Uniform(zeros, 1.0)

    def sobol(self, count: int, seed: int) -> np.ndarray:
        """The scrambling is the one that `integrate` starts from, so that comparisons are paired."""
        unit = qmc.Sobol(self.dimension, rng=seed).random(count) + 2.0**-31
        return ndtri(unit) if self.gaussian else unit

    def random(self, count: int, seed: int) -> np.ndarray:
        unit = np.random.default_rng([seed, 1]).random((count, self.dimension))
        return ndtri(unit) if self.gaussian else unit


def miscoverage(d: int, rng: np.random.Generator) -> Problem:
    """How often [−1.7, 1.7] misses y ~ N(x·θ, 1), over 32 fixed x."""
    x = rng.normal(size=(32, d)) / np.sqrt(4 * d)
    truth = np.mean(2 * ndtr(-1.7 / np.sqrt(1 + (x**2).sum(1))))
    return Problem(lambda t: (ndtr(t @ x.T - 1.7) + ndtr(-t @ x.T - 1.7)).mean(1), truth, d, True)


def _genz(d: int, rng: np.random.Generator, difficulty: float) -> tuple[np.ndarray, np.ndarray]:
    rates = rng.uniform(0.2, 1, d)
    return rates * difficulty / rates.sum(), rng.uniform(0.15, 0.85, d)


def oscillatory(d: int, rng: np.random.Generator) -> Problem:
    a, u = _genz(d, rng, 9.0)
    truth = np.cos(2 * np.pi * u[0] + a.sum() / 2) * np.prod(np.sinc(a / (2 * np.pi)))
    return Problem(lambda t: np.cos(2 * np.pi * u[0] + t @ a), truth, d, False)


def gaussian_peak(d: int, rng: np.random.Generator) -> Problem:
    a, u = _genz(d, rng, 7.03)
    truth = np.prod(np.sqrt(np.pi) / a * (ndtr(np.sqrt(2) * a * (1 - u)) - ndtr(-np.sqrt(2) * a * u)))
    return Problem(lambda t: np.exp(-(((t - u) * a) ** 2).sum(1)), truth, d, False)


def product_peak(d: int, rng: np.random.Generator) -> Problem:
    a, u = _genz(d, rng, 7.25 * np.sqrt(d))
    truth = np.prod((np.arctan(a * (1 - u)) + np.arctan(a * u)) / a)
    return Problem(lambda t: np.prod(1 / (1 + (a * (t - u)) ** 2), axis=1), truth, d, False)


def corner_peak(d: int, rng: np.random.Generator) -> Problem:
    a, _ = _genz(d, rng, 1.85)
    # (1+x)^-(d+1) is the Laplace transform of s^d e^-s / d!
    s, weights = np.polynomial.laguerre.laggauss(100)
    truth = weights @ np.prod(-np.expm1(-s[:, None] * a) / (a * np.arange(1, d + 1)), axis=1)
    return Problem(lambda t: (1 + t @ a) ** -(d + 1.0), truth, d, False)


def kink(d: int, rng: np.random.Generator) -> Problem:
    a, u = _genz(d, rng, 4.0 * np.sqrt(d))
    truth = np.prod((2 - np.exp(-a * u) - np.exp(-a * (1 - u))) / a)
    return Problem(lambda t: np.exp(-np.abs(t - u) @ a), truth, d, False)


def cut_exponential(d: int, rng: np.random.Generator) -> Problem:
    a, _ = _genz(d, rng, 2.0)
    ends = np.where(np.arange(d) < 2, rng.uniform(0.35, 0.9, d), 1.0)
    truth = np.prod(np.expm1(a * ends) / a)
    return Problem(lambda t: np.exp(t @ a) * (t <= ends).all(1), truth, d, False)


def sparse_peak(d: int, rng: np.random.Generator) -> Problem:
    """A peak in two of the coordinates. The others have no effect."""
    peak, columns = gaussian_peak(2, rng), rng.permutation(d)[:2]
    return Problem(lambda t: peak.f(t[:, columns]), peak.truth, d, False)


def bell(d: int, rng: np.random.Generator) -> Problem:
    a = rng.uniform(0.7, 2.5) / d
    return Problem(lambda t: np.exp(-a / 2 * (t**2).sum(1)), (1 + a) ** (-d / 2), d, True)


def even_wave(d: int, rng: np.random.Generator) -> Problem:
    w, a = _plane(d, rng)[0], rng.uniform(0.7, 2.5)
    return Problem(lambda t: np.cos(a * t @ w), np.exp(-a * a / 2), d, True)


def _plane(d: int, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    normal = rng.normal(size=d)
    return normal / np.linalg.norm(normal), rng.uniform(-1, 1)


def hinge(d: int, rng: np.random.Generator) -> Problem:
    w, b = _plane(d, rng)
    truth = np.exp(-b * b / 2) / np.sqrt(2 * np.pi) - b * ndtr(-b)
    return Problem(lambda t: np.maximum(t @ w - b, 0), truth, d, True)


def step(d: int, rng: np.random.Generator) -> Problem:
    w, b = _plane(d, rng)
    return Problem(lambda t: (t @ w > b) * 1.0, ndtr(-b), d, True)


def coin(d: int, rng: np.random.Generator) -> Problem:
    """A 0 or a 1, with a probability that depends on θ."""
    w, b = _plane(d, rng)
    return Problem(
        lambda t: (rng.random(len(t)) < ndtr(t @ w + b)) * 1.0, ndtr(b / np.sqrt(2)), d, True, True
    )


def noisy_wave(d: int, rng: np.random.Generator) -> Problem:
    w, b = _plane(d, rng)
    truth = np.sin(b) * np.exp(-0.5)
    return Problem(lambda t: np.sin(t @ w + b) + rng.normal(0, 0.2, len(t)), truth, d, True, True)


FAMILIES = {
    "smooth": [miscoverage, oscillatory],
    "peaked": [gaussian_peak, product_peak, corner_peak],
    "symmetric": [bell, even_wave],
    "kinked": [kink, hinge],
    "discontinuous": [cut_exponential, step],
    "noisy": [coin, noisy_wave],
}


def draw(make: Callable[[int, np.random.Generator], Problem], dimension: int, seed: int) -> Problem:
    return make(dimension, np.random.default_rng([seed, dimension]))
