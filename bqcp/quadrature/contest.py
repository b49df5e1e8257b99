"""Which kernel families explain an integrand well enough to be averaged over."""

import math

from torch import Tensor

from bqcp.quadrature.evidence import Fit
from bqcp.quadrature.families import axis_families, direction_families
from bqcp.quadrature.laws import Law


def _race(fits: list[Fit]) -> list[Fit]:
    """Climb by turns, and give up on those that lag far behind and are not gaining."""
    for steps, lag in ((2, 40), (2, 15), (3, 8), (20, 6)):
        for fit in fits:
            fit.climb(steps)
        best = max(fit.log_evidence for fit in fits)
        fits = [fit for fit in fits if fit.log_evidence + fit.promise >= best - lag]
    return sorted(fits, key=lambda fit: -fit.log_evidence)


def _forecast_error(fit: Fit, start: int) -> float:
    """The mean squared error of the values from `start` on, each predicted from those before it."""
    if fit.height == -math.inf:
        return math.inf
    return float((fit.solved.residuals * fit.solved.factor.diagonal())[start:].square().mean())


def contest(law: Law, nodes: Tensor, values: Tensor, fixed: Tensor, noisy: bool, kernel: str) -> list[Fit]:
    """The leading families, each at its mode, for values (n,) at nodes (n, d) and fixed kernels (T, n, n).

    A direction has d free numbers, enough to fit chance, which Laplace's method does not fully charge for.
    So directions are sought without the last quarter of the nodes, and must halve the error there.
    """
    first, *others = axis_families(law, nodes, values, kernel)
    lead = Fit(first, nodes, values, fixed, noisy, None)
    lead.climb(12)
    fits = _race([lead] + [Fit(f, nodes, values, fixed, noisy, lead.parameters[lead.own :]) for f in others])

    seen = 3 * len(values) // 4
    part = nodes[:seen], values[:seen], fixed[:, :seen, :seen].contiguous(), noisy, None
    rivals = [Fit(f, *part) for f in direction_families(law, nodes[:seen], values[:seen], kernel)]
    if not rivals:
        return fits
    extended = [rival.extended(nodes, values, fixed) for rival in _race(rivals)]
    bar = _forecast_error(fits[0], seen) / 4
    return _race(fits + [fit for fit in extended if _forecast_error(fit, seen) < bar])
