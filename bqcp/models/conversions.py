"""Bring a model's outputs into the form that a score or a predictor needs."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from bqcp.conformal.density import NormalMixture
from bqcp.conformal.outputs import Outputs

# A normal density needs a positive scale that rounding does not lose beside its mean.
_MIN_RELATIVE_SCALE, _MIN_SCALE = 1e-12, 1e-100


def complete_outputs(outputs: Outputs, *, confidence: float = 0.9, score: str | None = None) -> Outputs:
    """Derive what the named score needs and the model did not give, taking errors to be normal."""
    if outputs.prediction is None and outputs.lower is not None and outputs.upper is not None:
        outputs = replace(outputs, prediction=outputs.lower / 2 + outputs.upper / 2)
    centre, scale = outputs.prediction, outputs.scale
    if centre is None or scale is None:
        return outputs
    if score == "quantile" and outputs.lower is None:
        half_width = special.ndtri((1 + confidence) / 2) * np.maximum(scale, 0)
        return replace(outputs, lower=centre - half_width, upper=centre + half_width)
    if score == "density" and outputs.density is None:
        scale = np.maximum(scale, np.maximum(_MIN_RELATIVE_SCALE * np.abs(centre), _MIN_SCALE))
        density = NormalMixture(np.ones((len(centre), 1)), centre[:, None], scale[:, None])
        return replace(outputs, density=density)
    return outputs


def with_classes(outputs: Outputs, classes: ArrayLike) -> Outputs:
    """Probabilities in the order of `classes`, matched by name, with 0 for a class the model never saw."""
    classes = np.asarray(classes)
    known, wanted = outputs.labels.tolist(), classes.tolist()
    if outputs.probabilities is None:  # these are the names of several real targets
        return replace(outputs, classes=classes)
    if known == wanted or (outputs.multilabel and known == list(range(len(wanted)))):
        return replace(outputs, classes=classes)
    position = {label: index for index, label in enumerate(wanted)}
    if extra := [label for label in known if label not in position]:
        raise ValueError(f"the model gives the class {extra[0]!r}, which is not among {wanted[:20]}")
    probabilities = np.zeros((len(outputs), len(wanted)))
    probabilities[:, [position[label] for label in known]] = outputs.probabilities
    return replace(outputs, probabilities=probabilities, classes=classes)
