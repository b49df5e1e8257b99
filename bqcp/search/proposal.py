"""The next trial: params by acquisition on the integrated surrogate, and then θ by variance reduction."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bqcp.search.acquisition import choose_params
from bqcp.search.design import design_node, design_params, exhausted_params, is_in_design, remaining_params
from bqcp.search.fidelity import cheap_design_params, choose_fidelity, is_promotion_due
from bqcp.search.node_selection import choose_node
from bqcp.search.problem import Problem
from bqcp.search.space import Codes
from bqcp.search.surrogate import StudySurrogate
from bqcp.search.threads import single_threaded
from bqcp.search.trials import StoredFit, TrialRecord


class Proposal(NamedTuple):
    """A trial's params and node, with the hyperparameters that chose it if a surrogate did."""

    codes: Codes
    node: np.ndarray
    fit: dict[str, StoredFit] | None


@single_threaded()
def propose(problem: Problem, records: list[TrialRecord], fit: Mapping[str, StoredFit]) -> Proposal | None:
    """The next trial, or None if every (θ, params) pair has been tried. It depends on the arguments alone."""
    is_promoting = is_promotion_due(problem.space, records)
    cheap = cheap_design_params(problem, records)
    if cheap is not None and not is_promoting:
        return Proposal(cheap, records[0].node, None)
    if is_in_design(problem, records) and not is_promoting:
        codes = design_params(problem, records)
        return None if codes is None else Proposal(codes, design_node(problem, records, codes), None)

    surrogate = StudySurrogate(problem, records, fit, final=False)
    codes, incumbent = choose_params(surrogate, exhausted_params(problem, records), len(records))
    if is_promoting and all(record.codes != incumbent for record in records):
        return Proposal(incumbent, choose_node(surrogate, records, incumbent, incumbent), surrogate.fits)
    if cheap is not None:
        return Proposal(cheap, records[0].node, surrogate.fits)
    if codes is None:
        codes = remaining_params(problem, records)
    if codes is None:
        return None
    codes = choose_fidelity(problem, surrogate.size.gp, records, codes)
    return Proposal(codes, choose_node(surrogate, records, codes, incumbent), surrogate.fits)
