"""A small neural network for each fold, trained by torch and kept as weight matrices."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import special

from bqcp.models.stack.rows import Rows, blocks

_WIDTH = 160
_CLIP = 6.0  # standard deviations; a network extrapolates wildly


@dataclass(frozen=True, eq=False)
class Networks:
    layers: list  # for each network, the [weights, bias] of each layer

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) logits: the mean over the networks."""
        return np.mean([_forward(layers, X) for layers in self.layers], axis=0)


def _forward(layers: list, X: np.ndarray) -> np.ndarray:
    parts = []
    for rows in blocks(len(X), 4_096):
        hidden = np.clip(X[rows], -_CLIP, _CLIP)
        for weights, bias in layers[:-1]:
            hidden = hidden @ weights + bias
            hidden *= special.expit(hidden)
        parts.append(hidden @ layers[-1][0] + layers[-1][1])
    return np.vstack(parts)


def fit_networks(rows: Rows) -> tuple[Networks, np.ndarray]:
    """The networks and their held-out outputs. The schedule is fixed, so held-out rows choose nothing."""
    held_out, networks = np.zeros((len(rows), max(rows.classes, 1))), []
    for index, (fitting, held) in enumerate(rows.splits(4)):
        networks.append(_train(rows.take(fitting), np.random.default_rng([rows.seed, index])))
        held_out[held] = _forward(networks[-1], rows.X[held])
    return Networks(networks), held_out


def _train(rows: Rows, rng: np.random.Generator) -> list:
    import torch
    from torch.nn import functional

    sizes = [rows.X.shape[1], _WIDTH, _WIDTH, _WIDTH, max(rows.classes, 1)]
    starts = [(rng.normal(0, left**-0.5, (left, right)), np.zeros(right)) for left, right in pairwise(sizes)]
    layers = [[torch.tensor(part, dtype=torch.float32, requires_grad=True) for part in two] for two in starts]
    X = torch.from_numpy(np.clip(rows.X, -_CLIP, _CLIP).astype(np.float32))
    y = torch.from_numpy(rows.y.astype(np.int64) if rows.classes else rows.targets().astype(np.float32))
    loss = functional.cross_entropy if rows.classes else functional.smooth_l1_loss
    passes = 40 if sizes[0] < 100 else 10
    steps = int(np.clip(passes * len(rows) / 256, 200, 4e8 / (_WIDTH * (sizes[0] + 3 * _WIDTH + sizes[-1]))))
    optimizer = torch.optim.AdamW([part for layer in layers for part in layer], weight_decay=0.2, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps, pct_start=0.15)
    with torch.enable_grad():
        for batch in torch.from_numpy(rng.integers(len(rows), size=(steps, 256))):
            hidden = X[batch]
            for weights, bias in layers[:-1]:
                hidden = functional.silu(torch.addmm(bias, hidden, weights))
            optimizer.zero_grad()
            loss(torch.addmm(layers[-1][1], hidden, layers[-1][0]), y[batch]).backward()
            optimizer.step()
            schedule.step()
    return [[part.detach().numpy() for part in layer] for layer in layers]
