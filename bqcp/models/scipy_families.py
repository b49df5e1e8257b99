"""Take a SciPy distribution apart into a family and plain tables, as `families` does for torch's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from bqcp.models.families import Family, UnsupportedModel

# SciPy's newer classes, by name: the classic distribution and the attributes that hold its arguments.
_NEWER_CLASSES = {
    "Normal": (stats.norm, ("mu", "sigma")),
    "StandardNormal": (stats.norm, ()),
    "Binomial": (stats.binom, ("n", "p")),
}
_OPEN_END = 1e100


@dataclass(frozen=True)
class ScipyFamily:
    """A classic SciPy distribution. Its parameters are its shapes, `loc`, and `scale` if it is continuous."""

    kind: type
    names: tuple[str, ...]
    generator: stats.rv_continuous | stats.rv_discrete = field(compare=False)

    @property
    def is_normal(self) -> bool:
        return self.kind is type(stats.norm)

    @property
    def is_discrete(self) -> bool:
        return isinstance(self.generator, stats.rv_discrete)

    def log_prob(self, parameters: Sequence[Tensor], y: Tensor) -> Tensor:
        function = self.generator.logpmf if self.is_discrete else self.generator.logpdf
        with np.errstate(all="ignore"):
            logs = function(y.numpy(), *_arrays(parameters))
        return torch.from_numpy(np.where(np.isnan(logs), -np.inf, logs))

    def sample(self, parameters: Sequence[Tensor], seed: int) -> Tensor:
        arrays = _arrays(parameters)
        if self.is_discrete:  # NumPy's samplers refuse a number of trials that is a float.
            arrays = [a.astype(np.int64) if (a == np.round(a)).all() else a for a in arrays]
        values = self.generator.rvs(*arrays, size=arrays[0].shape, random_state=np.random.default_rng(seed))
        return torch.from_numpy(values.astype(float))

    def quantiles(self, parameters: Sequence[Tensor], z: Tensor) -> Tensor:
        *shapes, loc, scale = _arrays(parameters)
        # SciPy's quantiles are slow, and the shapes are mostly the same for all rows.
        shapes = [shape[:1] if (shape == shape[:1]).all() else shape for shape in shapes]
        return torch.from_numpy(loc + scale * self.generator.ppf(special.ndtr(z.numpy()), *shapes))

    def moments(self, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        with np.errstate(all="ignore"):
            mean, variance = self.generator.stats(*_arrays(parameters), moments="mv")
        return torch.from_numpy(mean), torch.from_numpy(np.sqrt(variance))


def decompose_scipy(distribution: Any, rows: int) -> tuple[Family | None, list[np.ndarray]]:
    """The family and tables of a likelihood over some rows, laid out as by `families.decompose`.

    A row whose parameters are out of range gets NaN.
    """
    name = type(distribution).__name__
    if name == "multinomial_frozen" and np.all(distribution.n == 1):
        return None, [_logits(distribution.p, rows)]
    if name in _NEWER_CLASSES and type(distribution).__module__.startswith("scipy."):
        generator, attributes = _NEWER_CLASSES[name]
        distribution = generator(*(getattr(distribution, attribute) for attribute in attributes))
    generator = getattr(distribution, "dist", None)
    if not isinstance(generator, stats.rv_continuous | stats.rv_discrete):
        raise UnsupportedModel(
            "likelihood must return a distribution over one number a row, such as scipy.stats.norm(mean, sd) "
            f"or torch.distributions.Normal(mean, sd); got {name}"
        )
    defaults = {"loc": 0.0} | ({"scale": 1.0} if isinstance(generator, stats.rv_continuous) else {})
    names = (*(generator.shapes or "").replace(",", " ").split(), *defaults)
    given = defaults | dict(zip(names, distribution.args, strict=False)) | distribution.kwds
    columns = [_column(given[key], key, rows) for key in names]
    if generator.name.startswith("trunc"):  # One end may be infinite, but tables hold only finite numbers.
        columns[: generator.numargs] = np.clip(columns[: generator.numargs], -_OPEN_END, _OPEN_END)
    is_valid = ~np.isnan(generator.support(*columns)[0])
    columns = [np.where(is_valid, column, np.nan) for column in columns]
    if type(generator) is type(stats.bernoulli):
        return None, [_logits(np.hstack([1 - columns[0], columns[0]]), rows)]
    return ScipyFamily(type(generator), names, generator), [np.ones((rows, 1)), *columns]


def _column(values: Any, name: str, rows: int) -> np.ndarray:
    array = np.asarray(values, dtype=float)
    if array.shape not in ((), (1,), (rows,), (rows, 1)):
        raise UnsupportedModel(
            f"the likelihood's {name} has shape {array.shape} for {rows} rows, but needs one number a row"
        )
    return np.broadcast_to(array.reshape(-1, 1), (rows, 1))


def _logits(probabilities: np.ndarray, rows: int) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(np.broadcast_to(probabilities, (rows, probabilities.shape[-1])))


def _arrays(parameters: Sequence[Tensor]) -> list[np.ndarray]:
    return [parameter.numpy() for parameter in parameters]
