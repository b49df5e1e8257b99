"""A small neural network for each fold, trained by torch and kept as weight matrices."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy import special

from bqcp.models.blocks import row_slices
from bqcp.models.stack.training import MemberFit, TrainingSet

_FOLDS = 4
_WIDTH = 160  # units in each of the three hidden layers
_CLIP = 6.0  # Inputs are clipped at this many standard deviations, since a network extrapolates wildly.
_PREDICTED_ROWS = 4_096  # at a time

_BATCH_ROWS = 256
_EPOCHS = 40
_WIDE_TABLE_EPOCHS = 10  # Wide tables overfit sooner.
_WIDE_TABLE_COLUMNS = 100
_MIN_STEPS = 200
_MAX_COST = 4e8  # about steps × weights, which bounds the time
_PEAK_LEARNING_RATE = 1e-2
_WARM_UP_SHARE = 0.15
_WEIGHT_DECAY = 0.2

Layers = list[list[np.ndarray]]  # the weights and the bias of each layer


@dataclass(frozen=True, eq=False)
class Networks:
    """Multilayer perceptrons with SiLU activations."""

    layers: list[Layers]  # for each network

    def predict(self, X: np.ndarray) -> np.ndarray:
        """(n, 1) predictions, or (n, K) logits: the mean over the networks."""
        return np.mean([_forward(layers, X) for layers in self.layers], axis=0)


def _forward(layers: Layers, X: np.ndarray) -> np.ndarray:
    parts = []
    for rows in row_slices(len(X), _PREDICTED_ROWS):
        hidden = np.clip(X[rows], -_CLIP, _CLIP)
        for weights, bias in layers[:-1]:
            hidden = hidden @ weights + bias
            hidden *= special.expit(hidden)
        parts.append(hidden @ layers[-1][0] + layers[-1][1])
    return np.vstack(parts)


def fit_networks(data: TrainingSet) -> MemberFit[Networks]:
    """One network for each fold. The schedule is fixed, so held-out rows choose nothing."""
    held_out, networks = np.zeros((len(data), max(data.classes, 1))), []
    for index, (fitting, held) in enumerate(data.folds(_FOLDS)):
        networks.append(_train(data.take(fitting), np.random.default_rng([data.seed, index])))
        held_out[held] = _forward(networks[-1], data.X[held])
    return MemberFit(Networks(networks), held_out)


def _train(data: TrainingSet, rng: np.random.Generator) -> Layers:
    import torch
    from torch.nn import functional

    sizes = [data.X.shape[1], _WIDTH, _WIDTH, _WIDTH, max(data.classes, 1)]
    starts = [(rng.normal(0, left**-0.5, (left, right)), np.zeros(right)) for left, right in pairwise(sizes)]
    layers = [[torch.tensor(part, dtype=torch.float32, requires_grad=True) for part in two] for two in starts]
    X = torch.from_numpy(np.clip(data.X, -_CLIP, _CLIP).astype(np.float32))
    y = torch.from_numpy(data.y.astype(np.int64) if data.classes else data.target_matrix().astype(np.float32))
    loss = functional.cross_entropy if data.classes else functional.smooth_l1_loss
    epochs = _EPOCHS if sizes[0] < _WIDE_TABLE_COLUMNS else _WIDE_TABLE_EPOCHS
    cost_per_step = _WIDTH * (sizes[0] + 3 * _WIDTH + sizes[-1])
    steps = int(np.clip(epochs * len(data) / _BATCH_ROWS, _MIN_STEPS, _MAX_COST / cost_per_step))
    optimizer = torch.optim.AdamW(
        [part for layer in layers for part in layer], weight_decay=_WEIGHT_DECAY, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _PEAK_LEARNING_RATE, total_steps=steps, pct_start=_WARM_UP_SHARE
    )
    with torch.enable_grad():
        for batch in torch.from_numpy(rng.integers(len(data), size=(steps, _BATCH_ROWS))):
            hidden = X[batch]
            for weights, bias in layers[:-1]:
                hidden = functional.silu(torch.addmm(bias, hidden, weights))
            optimizer.zero_grad()
            loss(torch.addmm(layers[-1][1], hidden, layers[-1][0]), y[batch]).backward()
            optimizer.step()
            schedule.step()
    return [[part.detach().numpy() for part in layer] for layer in layers]
