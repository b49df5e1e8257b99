"""The first part of `bqcp demo`: a simulator through the four steps, with its solves counted."""

from pathlib import Path

import click
import numpy as np
from scipy import integrate, optimize, stats

import bqcp
from bqcp.cli.messages import note
from bqcp.cli.output import write_fields
from bqcp.cli.saved import output_folder

_PRIOR_MEAN, _PRIOR_STD = np.log([1.0, 2.0, 4.0, 10.0]), 0.4
_NOISE, _DRAWS = 0.15, 256
_FITTED, _LABELLED, _HELD_OUT, _TRIALS = 6, 400, 300, 12


def concentration(theta: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """A drug's level in the blood, from one ODE solve for each row of (dose, hours)."""
    absorption, fastest_clearance, half_saturation, volume = np.exp(theta)

    def rates(levels: np.ndarray, hours: float) -> tuple[float, float]:
        gut, blood = levels
        return -absorption * gut, absorption * gut - fastest_clearance * blood / (half_saturation + blood)

    return np.array([integrate.odeint(rates, [dose / volume, 0], [0, hours])[1, 1] for dose, hours in rows])


def show_simulator(out: Path) -> None:
    rng = np.random.default_rng(0)
    X = rng.uniform([50, 0.5], [200, 10], (_FITTED + _LABELLED + _HELD_OUT, 2))
    # The true errors have heavier tails than the model's normal ones.
    y = concentration(_PRIOR_MEAN + [0.2, -0.1, 0.3, 0.1], X) + _NOISE * rng.standard_t(4, len(X))
    fitted, labelled, held_out = np.split(np.arange(len(X)), [_FITTED, _FITTED + _LABELLED])

    draws = _laplace_draws(X[fitted], y[fitted], rng)
    posterior = bqcp.Posterior(concentration, lambda level, theta: stats.norm(level, _NOISE), draws)
    predictor = bqcp.tune(posterior, X[labelled], y[labelled], risk="posterior", budget=_TRIALS)
    sets, report = predictor.predict_set(X[held_out]), predictor.report
    assert report is not None and report.cost is not None
    with output_folder(out):
        predictor.save(out)

    cost = report.cost
    write_fields(
        {
            "surrogate": f"a GP emulates a row at {_DRAWS} draws from {cost['solves_per_row']:.1f} solves",
            "quadrature": "size and risk are integrated over the posterior, with no further solve",
            "search": f"{report.evaluations} trials try the score's knobs and thresholds",
            "correction": f"{report.calibration_rows} rows that no earlier step saw set the final threshold",
            "solves": f"{cost['solves']:,}, where every draw would take {_DRAWS * _LABELLED:,}",
        }
    )
    click.echo(f"\n{report}\n")
    write_fields(
        {
            "held-out rows": len(held_out),
            "held-out coverage": f"{sets.contains(y[held_out]).mean():.3f}",
            "held-out mean size": float(sets.size.mean()),
        }
    )
    note(f"The plots are in {out / 'report.html'}")


def _laplace_draws(X: np.ndarray, y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws from the normal approximation at the posterior's mode. Any sampler's would do."""

    def residuals(theta: np.ndarray) -> np.ndarray:
        return np.concatenate([(concentration(theta, X) - y) / _NOISE, (theta - _PRIOR_MEAN) / _PRIOR_STD])

    mode = optimize.least_squares(residuals, _PRIOR_MEAN, diff_step=1e-4)
    return rng.multivariate_normal(mode.x, np.linalg.inv(mode.jac.T @ mode.jac), _DRAWS, method="cholesky")
