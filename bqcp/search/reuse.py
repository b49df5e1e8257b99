"""The trials of an earlier study, checked and put in a new study's terms."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from bqcp.limits import check_limit
from bqcp.search.problem import Problem
from bqcp.search.space import Codes
from bqcp.search.threads import single_threaded
from bqcp.search.trials import Trial, TrialResult, check_result


class EarlierTrial(NamedTuple):
    codes: Codes
    node: np.ndarray
    result: TrialResult


def convert_trials(problem: Problem, trials: Sequence[Trial]) -> list[EarlierTrial]:
    """The successful trials. Failed ones are left out, since their cause may have been mended."""
    done = [trial for trial in trials if trial.state == "done"]
    check_limit("trials", len(done))
    converted = []
    for trial in done:
        codes = problem.space.encode(trial.params, f"trial {trial.number} in start")
        try:
            result = check_result(trial.size, trial.risk, problem.max_risk)
            converted.append(EarlierTrial(codes, _node_of(problem, trial), result))
        except ValueError as error:
            raise ValueError(f"trial {trial.number} in start does not fit this study: {error}") from error
    return converted


@single_threaded()
def _node_of(problem: Problem, trial: Trial) -> np.ndarray:
    measure = problem.measure
    centre = measure.whitening.centre
    theta = torch.tensor(np.ravel(trial.theta)).to(centre)
    if len(theta) != len(centre):
        raise ValueError(f"its theta has {len(theta)} coordinates, and the measure has {len(centre)}")
    node = measure.nodes_at(theta[None]).cpu()
    if measure.count is not None and not measure.mass(node).item():
        raise ValueError("its theta is not one of the measure's points")
    return node[0].numpy()
