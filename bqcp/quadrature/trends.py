"""Kernels whose functions integrate to zero: control variates, with a prior on their coefficients.

Each has one hyperparameter however many coordinates there are, and so stays of use where a stationary
kernel finds all nodes equally far apart.
"""

import torch
from torch import Tensor

from bqcp.quadrature.laws import Independent, Law


def trends(law: Law, a: Tensor, b: Tensor) -> Tensor:
    """(n, d), (m, d) -> (T, n, m), each of about unit variance.

    They span the planes, the squared norm, the squares, all quadratics and, under independent
    coordinates, sums of rough functions of one coordinate each.
    """
    d, moment = law.dimension, law.moment
    inner = a @ b.T
    if moment is None:
        squares_a, squares_b = a.square() - 1, b.square() - 1
        quadratic = inner.square() - squares_a.sum(1)[:, None] - squares_b.sum(1) - d
    else:
        squares_a, squares_b = a.square() - moment.diagonal(), b.square() - moment.diagonal()
        form_a, form_b = (a @ moment * a).sum(1), (b @ moment * b).sum(1)
        quadratic = inner.square() - form_a[:, None] - form_b + moment.square().sum()
    norm = torch.outer(squares_a.sum(1), squares_b.sum(1))
    parts = [inner / d, norm / (2 * d), squares_a @ squares_b.T / (2 * d), quadratic / (d * (d + 1))]
    if isinstance(law, Independent):  # Brownian motion in each coordinate's rank, less its mean.
        s, t = law.cdf(a), law.cdf(b)
        own = (s * (s - 1)).sum(1)[:, None] + (t * (t - 1)).sum(1)
        parts.append(2 + 3 * (own - torch.cdist(s, t, p=1)) / d)
    return torch.stack(parts)
