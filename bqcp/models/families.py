"""Take a torch distribution apart into a recipe and plain tensors, so that it can outlive a model's pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch import distributions as td
from torch.distributions.transforms import _InverseTransform

_ARGUMENTS = {td.AffineTransform: ("loc", "scale"), td.PowerTransform: ("exponent",)}
_PLAIN = (td.ExpTransform, td.SigmoidTransform, td.SoftplusTransform, td.TanhTransform)


class Refusal(ValueError):
    """A fault in the model or the draws, whose message needs no further context."""


@dataclass(frozen=True)
class Family:
    """A base distribution pushed through transforms. Its parameters are the base's, then each transform's."""

    base: Any  # a class
    names: tuple[str, ...]
    steps: tuple[tuple[type, bool], ...] = ()  # each transform's class, and whether it is inverted

    @property
    def is_normal(self) -> bool:
        return (
            issubclass(self.base, td.Normal) and self.base.log_prob is td.Normal.log_prob and not self.steps
        )

    def log_prob(self, parameters: Sequence[Tensor], y: Tensor) -> Tensor:
        """Log densities in the broadcast shape; -inf outside the support."""
        base, transforms = self._build(parameters)
        inside, stretch = torch.tensor(True), 0.0
        for transform in reversed(transforms):
            inside = inside & transform.codomain.check(y)
            x = transform.inv(y)
            y, stretch = x, stretch + transform.log_abs_det_jacobian(x, y)
        logs = base.log_prob(y) - stretch
        return logs.masked_fill_(~(inside & base.support.check(y)) | logs.isnan(), -torch.inf)

    def sample(self, parameters: Sequence[Tensor]) -> Tensor:
        base, transforms = self._build(parameters)
        return td.ComposeTransform(transforms)(base.sample())

    def points(self, parameters: Sequence[Tensor], z: Tensor) -> Tensor:
        """About where the distribution has the mass that a standard normal has at z; monotone in z."""
        base, transforms = self._build(parameters)
        try:
            points = base.icdf(torch.special.ndtr(z))
        except NotImplementedError:
            points = _rough_quantiles(base, z)
        return td.ComposeTransform(transforms)(points)

    def _build(self, parameters: Sequence[Tensor]) -> tuple[Any, list[Any]]:
        values = iter(parameters)
        base = self.base(**{name: next(values) for name in self.names}, validate_args=False)
        transforms = [kind(*(next(values) for _ in _ARGUMENTS.get(kind, ()))) for kind, _ in self.steps]
        return base, [
            t.inv if inverted else t for t, (_, inverted) in zip(transforms, self.steps, strict=True)
        ]


def unwrap(distribution: Any) -> Any:
    """The distribution beneath `to_event`, `mask` and `expand`."""
    while isinstance(distribution, td.Independent | dist.MaskedDistribution | ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def take_apart(distribution: Any, rows: int) -> tuple[Family | None, list[Tensor]]:
    """For classes, None and one (rows, K) table of logits. Otherwise (rows, C) weights, then parameters."""
    shape = distribution.batch_shape + distribution.event_shape
    if [size for size in shape if size != 1] not in ([], [rows]):
        raise Refusal(
            f"the observed site has shape {tuple(shape)} for {rows} rows, but needs one number a row; a mean "
            "of shape (rows, 1) inside a plate over rows needs .squeeze(-1) or .to_event(1)"
        )
    inner = unwrap(distribution)
    if isinstance(inner, td.Bernoulli):
        logits = inner.logits.reshape(-1, 1)
        return None, [torch.cat([torch.zeros_like(logits), logits], dim=1).expand(rows, 2)]
    if isinstance(inner, td.Categorical):
        return None, [inner.logits.reshape(-1, inner.logits.shape[-1]).expand(rows, -1)]
    if inner.support.is_discrete:
        raise Refusal(
            f"the observed site is a {type(inner).__name__}, but must be continuous, Bernoulli or "
            "Categorical; for counts up to K, observe Categorical(logits=counts.log_prob(k)) over k = 0 … K"
        )

    weights, steps, extras = torch.ones(1, 1), [], []  # type: Tensor, list[tuple[type, bool]], list[Tensor]
    while True:
        if isinstance(inner, td.MixtureSameFamily) and weights.shape[1] == 1:
            probabilities = inner.mixture_distribution.probs
            weights = probabilities.reshape(-1, probabilities.shape[-1])
            inner = unwrap(inner.component_distribution)
        elif type(inner).log_prob is td.TransformedDistribution.log_prob:
            for transform, inverted in reversed(list(_flatten(inner.transforms))):
                steps.insert(0, (type(transform), inverted))
                names = _ARGUMENTS.get(type(transform), ())
                extras[:0] = [_table(getattr(transform, name), inner, weights) for name in names]
            inner = unwrap(inner.base_dist)
        else:
            break
    names = tuple(name for name in inner.arg_constraints if name != "probs")
    if not names or inner.event_shape:
        raise Refusal(
            f"a {type(inner).__name__} likelihood is not supported: it must treat each row on its own, "
            "and be built from the parameters in its arg_constraints"
        )
    tables = [weights, *(_table(getattr(inner, name), inner, weights) for name in names), *extras]
    return Family(type(inner), names, tuple(steps)), [t.expand(rows, weights.shape[1]) for t in tables]


def _table(value: Tensor | float, owner: Any, weights: Tensor) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    return tensor.expand(owner.batch_shape + owner.event_shape).reshape(-1, weights.shape[1])


def _flatten(transforms: Sequence[Any]) -> Iterator[tuple[Any, bool]]:
    for transform in transforms:
        if isinstance(transform, td.ComposeTransform):
            yield from _flatten(transform.parts)
            continue
        inverted = isinstance(transform, _InverseTransform)
        forward = transform.inv if inverted else transform
        if type(forward) is dist.transforms.SoftplusTransform:
            forward = td.SoftplusTransform()
        if type(forward) not in (*_ARGUMENTS, *_PLAIN):
            known = ", ".join(kind.__name__ for kind in (*_ARGUMENTS, *_PLAIN))
            raise Refusal(f"the likelihood uses a {type(forward).__name__}; supported are {known}")
        yield forward, inverted


def _rough_quantiles(base: Any, z: Tensor) -> Tensor:
    """From the location and scale, or else from the moments carried to an unbounded coordinate."""
    if base.support is td.constraints.real and {"loc", "scale"} <= set(base.arg_constraints):
        return base.loc + base.scale * z
    onto = td.biject_to(base.support)
    centre = onto.inv(base.mean).nan_to_num(0.0, 0.0, 0.0)
    width = base.stddev / onto.log_abs_det_jacobian(centre, onto(centre)).exp()
    return onto(centre + width.nan_to_num(1.0, 1.0) * z)
